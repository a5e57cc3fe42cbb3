"""The expected information as a function of the parameters, compiled for many points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NoReturn

import jax
import numpy as np

from fisherjax.core.inputs.parameters import Layout, Subset, ravel
from fisherjax.core.runtime.arrays import Array, PyTree, inside_jit, is_traced
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.precision import working_dtype
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import total_size
from fisherjax.core.tracing.trace import trace
from fisherjax.errors import FisherError, ModelError, ParameterError, listing
from fisherjax.information.expected import expectation_for, expected, fisher_of
from fisherjax.models.model import ModelLike, as_model

_BLOCK, _LARGE_BLOCK, _MANY = 16, 1024, 20_000  # points in one call: for few, and for `_MANY`
_SMALL = 4096  # numbers of data, up to which points run together
_EXACT, _SIMULATED = 1e-8, 1e-3  # tolerances of integrals, by how the information is taken


@dataclass(frozen=True, eq=False)
class Field:
    """A function of theta. At a point where it would be refused, it is NaN."""

    direct: Callable[[Array], Array]
    traced: Likelihood
    consts: list[Array]
    layout: Layout | Subset
    tolerance: float = _EXACT  # to which its integrals can be taken
    fallback: Callable[[], "Field"] | None = None  # for the points at which `traced` is not finite

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        return self._map(thetas, slopes=False)[0]

    def with_slopes(self, thetas: np.ndarray) -> list[np.ndarray]:
        """Returns the values and their derivatives, which have the parameter on their last axis."""
        return self._map(thetas, slopes=True)

    def _map(self, thetas: np.ndarray, slopes: bool) -> list[np.ndarray]:
        n = len(thetas)
        size = _BLOCK if n < _MANY else _LARGE_BLOCK
        blocks = np.resize(thetas, (-(-n // size), size, thetas.shape[1]))
        found = [_evaluate(self.traced, slopes, block, self.consts) for block in blocks]
        results = [np.concatenate(parts)[:n] for parts in zip(*found, strict=True)]
        failed = ~np.isfinite(np.hstack([v.reshape(n, -1) for v in results])).all(axis=1)
        if self.fallback and failed.any():
            for old, new in zip(results, self.fallback()._map(thetas[failed], slopes), strict=True):
                old[failed] = new
        return results

    def refuse(self, theta: np.ndarray, context: str) -> NoReturn:
        """Raise what a direct call raises at this point."""
        pairs = zip(self.layout.names, theta, strict=True)
        point = listing([f"{name} = {value:.6g}" for name, value in pairs], 12)
        try:
            self.direct(theta)
        except FisherError as error:
            raise type(error)(f"{context}, at {point}: {error}", error.rows) from error
        raise ModelError(f"{context}, at {point}: the result or its derivative is not finite.")


def field(fn: Callable[[Array], Array], layout: Layout | Subset, owners: Sequence[Any]) -> Field:
    theta = jax.ShapeDtypeStruct((len(layout.names),), working_dtype(None))
    traced, consts = trace(fn, theta, [], 0, owners, origins=None)
    if is_traced(consts) or inside_jit():
        raise _traced_error()
    return Field(fn, traced, jax.device_put(consts), layout)


def metric(model: ModelLike, layout: Layout, x: PyTree, options: dict[str, Any]) -> Field:
    """Returns the information. A stage of it is traced and compiled only once a point needs it."""

    def direct(theta: Array) -> jax.Array:
        return expected(model, layout.unravel(theta), x, **options).matrix

    def stage(i: int) -> Field:
        seen = []

        def matrix(theta: Array) -> jax.Array:
            stages = expectation_for(model, layout.unravel(theta), x, **options).stages()
            seen.append((stages[i].is_exact, i + 1 < len(stages)))
            return fisher_of(stages[i]).matrix

        found, (is_exact, has_next) = field(matrix, layout, as_model(model).sources), seen[0]
        fallback = cache(partial(stage, i + 1)) if has_next else None
        tolerance = _EXACT if is_exact else _SIMULATED
        return replace(found, direct=direct, tolerance=tolerance, fallback=fallback)

    return stage(0)


def two_points(a: PyTree, b: PyTree, traced: bool = False) -> tuple[Any, Any, Layout]:
    """Returns both as vectors, and their layout. Tracers are refused unless `traced`."""
    (first, layout), (second, other) = (ravel(v, working_dtype(None)) for v in (a, b))
    if not traced and is_traced((first, second)):
        raise _traced_error()
    if layout.names != other.names:
        raise ParameterError(
            f"One point has the parameters {listing(layout.names)}, and the other "
            f"{listing(other.names)}. Give both the shape of params."
        )
    if not is_traced((first, second)) and np.isnan(np.stack([first, second])).any():
        raise ParameterError("A value of the parameters is NaN. Pass numbers.")
    return first, second, layout


def _traced_error() -> ParameterError:
    return ParameterError("This refines its result in Python. Call it outside jit, vmap and grad.")


@jit(0, 1)
def _evaluate(traced: Likelihood, slopes: bool, thetas: jax.Array, consts: list[Array]) -> Any:
    def value(theta: jax.Array) -> list[jax.Array]:
        return traced.program(theta, *consts)

    def both(theta: jax.Array) -> list[jax.Array]:
        slope, own = jax.jacfwd(lambda t: (value(t)[0],) * 2, has_aux=True)(theta)
        return [own, slope]

    alone = total_size(traced.consts) > _SMALL
    f = both if slopes else value
    return jax.lax.map(f, thetas) if alone else jax.vmap(f)(thetas)
