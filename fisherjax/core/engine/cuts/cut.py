"""A log-likelihood cut at its taps: shared work before them, and a small function after them."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.taps import Predictor, find_taps, rearranged, total_work
from fisherjax.core.runtime.arrays import Array
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Op, Program, Var, split_like, total_size

type Values = Sequence[Array]


class Shared(NamedTuple):
    """What is computed once and serves every row."""

    theta: jax.Array
    consts: Values
    held: list[jax.Array]  # values without a derivative
    tapped: list[jax.Array]
    slots: list[jax.Array]  # for each entry of `tapped`, its row in the assembled matrix

    @property
    def rest(self) -> Values:
        """The values of `Cut.rest`, up to the row."""
        return [self.theta, *self.consts, *self.held]


class DesignMatrix(NamedTuple):
    """The derivatives of the predictors in the shared values. Rows are on the first axis."""

    dense: list[list[jax.Array]]  # for each predictor and coefficient: (rows, entries, size)
    sparse: jax.Array | None  # (rows, all entries, look-ups)
    slots: jax.Array | None  # (rows, look-ups)


class Cut:
    """`loglik(theta, row) = after(predictors(before(theta), row), direct(theta), row)`."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        program, theta = likelihood.program, likelihood.theta
        self.predictors, self.direct = find_taps(likelihood)
        self.etas = tuple(p.eta for p in self.predictors)
        self.lookups = tuple(op for p in self.predictors for op in p.lookups)
        coefficients = (var for p in self.predictors for var in (*p.coefficients, *p.tables))
        self.tapped = tuple(dict.fromkeys([*coefficients, *self.direct]))
        row_ops = [op for op in program.ops if op.outputs[0] in likelihood.per_row]
        computed = (var for op in row_ops for var in op.inputs if var in program.producer)
        changing = likelihood.active | likelihood.per_row
        self.held = tuple(dict.fromkeys(var for var in computed if var not in changing))
        # If the taps only rearrange theta, blocks go straight to their place: no chain rule.
        self.chained = not rearranged(likelihood, grow=True).issuperset(self.tapped)
        self.size = total_size(self.tapped) if self.chained else theta.size
        before = partial(program.part, (theta, *likelihood.consts))
        self._before = likelihood.reversible(guard(before(self.tapped), [theta]))
        self._held = likelihood.reversible(before(self.held))
        self.rest = (theta, *likelihood.consts, *self.held, *likelihood.data)
        varying = (*self.etas, *self.direct)
        after = program.part((*varying, *self.rest), program.outputs)
        self._after = guard(after, varying, (*self.etas, *likelihood.data))
        self.width = 1 + total_work(op for op in after.ops if op.outputs[0] in likelihood.per_row)

    def before(self, theta: jax.Array, consts: Values) -> jax.Array:
        """Returns the tapped values, as one vector."""
        return jnp.concatenate([value.ravel() for value in self._before(theta, *consts)])

    def share(self, theta: jax.Array, consts: Values) -> Shared:
        held = self._held(theta, *consts)
        if self.chained:
            slots = jnp.arange(self.size)
        else:
            # Each entry carries its number along as a tangent. Padding gets none, and is dropped.
            numbers = jnp.arange(1, theta.size + 1, dtype=theta.dtype)
            moved = jax.jvp(lambda t: self.before(t, consts), (theta,), (numbers,))[1]
            slots = self._slots(moved)
        tapped = self._before(theta, *consts)
        return Shared(theta, consts, held, tapped, split_like(slots, self.tapped))

    def _slots(self, numbers: jax.Array) -> jax.Array:
        return jnp.where(numbers > 0, numbers - 1, self.size + 1).astype(int)

    def direct_values(self, shared: Shared) -> list[jax.Array]:
        return self._select(shared.tapped, self.direct)

    def _select(self, values: list[jax.Array], variables: Sequence[Var]) -> list[jax.Array]:
        return [values[self.tapped.index(var)] for var in variables]

    def dense_slots(self, shared: Shared) -> jax.Array:
        """Returns where the coefficients of each predictor, and then the direct values, belong."""
        slots = []
        for predictor in self.predictors:
            found = self._select(shared.slots, predictor.coefficients)
            slots += [found[0].T] if _is_transposed(predictor) else found
        slots += self._select(shared.slots, self.direct)
        return jnp.concatenate([jnp.zeros(0, int), *(s.ravel() for s in slots)])

    def after(self, etas: Values, direct: Values, shared: Shared, row: Values) -> jax.Array:
        return self._after(*etas, *direct, *shared.rest, *row)[0]

    def evaluate(
        self, whole: Program, shared: Shared, known: dict[Var, jax.Array], row: Values
    ) -> jax.Array:
        """Returns the result of `whole`, a test of the inputs, with no work before the taps."""
        part = whole.part((*known, *self.tapped, *self.rest), whole.outputs)
        values = *known.values(), *shared.tapped, *shared.rest, *row
        return part(*jax.lax.stop_gradient(values))[0]

    def linear(self, shared: Shared, row: Values) -> tuple[list[jax.Array], DesignMatrix]:
        """Returns one row's predictors, and their design."""
        program = self.likelihood.program
        rest = (*shared.rest, *row)

        def compute(variables: Sequence[Var], source: Program = program) -> list[jax.Array]:
            return source.part((*self.tapped, *self.rest), variables)(*shared.tapped, *rest)

        dense, sparse, etas = [], [], compute(self.etas)
        for i, predictor in enumerate(self.predictors):
            if predictor.product is not None:
                x = next(v for v in predictor.product.inputs if v not in predictor.coefficients)
                dense.append([compute([x])[0][None]])
                continue
            terms = (*predictor.coefficients, *(op.outputs[0] for op in predictor.lookups))
            eta = program.part((*terms, *self.rest), [predictor.eta])
            slopes = jax.jacrev(lambda values, eta=eta: eta(*values, *rest)[0])(compute(terms))
            if any(op.name in ("log", "div", "pow") for op in eta.ops):
                slopes = list(map(_finite, slopes))
                # Nor may such a multiplier spoil a derivative of the result.
                guarded = guard(program, [self.likelihood.theta], self.likelihood.data)
                etas[i] = compute([predictor.eta], guarded)[0]
            slopes = [slope.reshape(predictor.eta.size, -1) for slope in slopes]
            dense.append(slopes[: len(predictor.coefficients)])
            sparse.append((predictor.eta, slopes[len(predictor.coefficients) :]))
        if not self.lookups:
            return etas, DesignMatrix(dense, None, None)
        starts = dict(zip(self.etas, np.cumsum([0, *(v.size for v in self.etas)]), strict=False))
        entries = total_size(self.etas)
        columns = [
            jnp.pad(slope, ((starts[eta], entries - starts[eta] - eta.size), (0, 0)))
            for eta, slopes in sparse
            for slope in slopes
        ]
        slots = [self._look_up(op, shared, compute(op.inputs[1:])) for op in self.lookups]
        return etas, DesignMatrix(dense, jnp.hstack(columns), jnp.concatenate(slots))

    def _look_up(self, op: Op, shared: Shared, indices: Sequence[jax.Array]) -> jax.Array:
        """Returns the slots of the entries that `op` reads. A filled one has no tangent or slot."""
        (table,), (slots,) = (self._select(v, op.inputs[:1]) for v in (shared.tapped, shared.slots))
        numbers = (slots + 1).astype(table.dtype)
        _, moved = jax.jvp(lambda t: op.run(t, *indices)[0], (table,), (numbers,))
        return self._slots(moved).ravel()


@lru_cache(maxsize=128)
def cut_of(likelihood: Likelihood) -> Cut:
    return Cut(likelihood)


def _is_transposed(predictor: Predictor) -> bool:
    """Returns whether the predictor is `B @ x`, not `x @ B`."""
    if predictor.product is None:
        return False
    contracted, _ = predictor.product.params["dimension_numbers"]
    return contracted[predictor.product.inputs.index(predictor.coefficients[0])][0] == 1


def _finite(slope: jax.Array) -> jax.Array:
    """Returns 0 for an infinite multiplier, such as log(dose) at dose 0.

    It makes η infinite, so the log-likelihood is flat in its coefficient, or else is refused.
    """
    return jnp.where(jnp.isfinite(slope), slope, 0)
