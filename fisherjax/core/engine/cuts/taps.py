"""Find the linear predictors in a user's function, and the parameters that enter directly."""

from collections.abc import Iterable
from dataclasses import dataclass

from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import LOOKUPS, MOVES, SUMS
from fisherjax.core.tracing.program import Op, Var, total_size

_LONGEST = 32  # entries of one predictor; each costs a derivative of every other
_MOST = 24  # predictors; each pair costs a block of compiled code
_TABLE = 1024  # entries that a table may have, however few the parameters are
_COSTLY, _LARGE = 4096, 64  # work that no chunk repeats, unless its result has over so many entries


@dataclass(frozen=True)
class Predictor:
    """A value η that is linear in shared coefficients, with multipliers from the row.

    `x @ beta + alpha[g] + c` has the coefficients `beta` and `c`, and one look-up in `alpha`.
    `x @ B` has a `product`: there each entry of η takes the same `x` to its own column.
    """

    eta: Var
    coefficients: tuple[Var, ...]
    lookups: tuple[Op, ...] = ()
    product: Op | None = None

    @property
    def tables(self) -> tuple[Var, ...]:
        return tuple(op.inputs[0] for op in self.lookups)


def find_taps(likelihood: Likelihood) -> tuple[tuple[Predictor, ...], tuple[Var, ...]]:
    """Returns the predictors and the direct values, through which every derivative passes.

    With no predictors and theta itself as the direct value, this is the general path.
    """
    p = likelihood.theta.size
    predictors = [eta for eta in _predictors(likelihood) if _gains(eta, p)]
    dense = sum(total_size(eta.coefficients) for eta in predictors)
    if likelihood.value.shape or len(predictors) > _MOST or dense > 4 * p + 64:
        predictors = []
    direct = _direct(likelihood, predictors)
    entries = total_size(direct) + sum(eta.eta.size for eta in predictors)
    if entries > p or not (direct or predictors):
        predictors, direct = [], _direct(likelihood, [])
    if total_size(direct) > p or not (direct or predictors):
        direct = (likelihood.theta,)
    return tuple(predictors), direct


def _predictors(likelihood: Likelihood) -> Iterable[Predictor]:
    """Returns each tap, grown through linear operations while it has one use and gets no longer."""
    program, active, per_row = likelihood.program, likelihood.active, likelihood.per_row
    found: dict[Var, Predictor] = {}
    unscaled: dict[Var, Predictor] = {}  # a last factor costs less in W than in every column of X
    for op in program.ops:
        eta = op.outputs[0]
        varying = [var for var in op.inputs if var in active]
        if eta not in active or eta not in per_row or not _is_linear(op, varying):
            continue
        shared = tuple(var for var in varying if var not in per_row)
        if shared and op.name in LOOKUPS:
            found[eta] = Predictor(eta, (), (op,))
        elif shared and _is_matrix_product(op, shared[0]):
            found[eta] = Predictor(eta, shared, product=op)
        elif all(
            var in found
            and found[var].product is None
            and program.consumers[var] == {op}
            and var.size >= eta.size
            for var in varying
            if var in per_row
        ):
            terms = [found.pop(var) for var in dict.fromkeys(varying) if var in per_row]
            coefficients = (*(var for term in terms for var in term.coefficients), *shared)
            lookups = tuple(lookup for term in terms for lookup in term.lookups)
            found[eta] = Predictor(eta, tuple(dict.fromkeys(coefficients)), lookups)
            if len(terms) == 1 and not shared and terms[0].eta.size == eta.size:
                unscaled[eta] = unscaled.get(terms[0].eta, terms[0])
    return [unscaled.get(eta, predictor) for eta, predictor in found.items()]


def _is_linear(op: Op, varying: list[Var]) -> bool:
    if len(op.outputs) > 1 or any(var.dtype.kind != "f" for var in (*varying, *op.outputs)):
        return False
    if op.name in ("mul", "dot_general"):
        return len(varying) == 1
    if op.name in ("div", "hold") or op.name in LOOKUPS:
        return varying == [op.inputs[0]]
    return op.name in SUMS or op.name in MOVES


def _is_matrix_product(op: Op, matrix: Var) -> bool:
    """Returns whether `op` is `x @ B` or `B @ x`, for a vector x and a B with several columns."""
    if op.name != "dot_general" or sorted(len(var.shape) for var in op.inputs) != [1, 2]:
        return False
    (contracted, _), _ = op.params["dimension_numbers"]
    return len(matrix.shape) == 2 and len(contracted) == 1 and op.outputs[0].size > 1


def _gains(predictor: Predictor, p: int) -> bool:
    """Returns whether η is much shorter than what it replaces, and that is not much over p."""
    dense, table = total_size(predictor.coefficients), total_size(set(predictor.tables))
    looked_up = total_size(op.outputs[0] for op in predictor.lookups)
    return (
        2 * predictor.eta.size < dense + table + bool(predictor.product)
        and (predictor.eta.size <= _LONGEST or predictor.product is not None)
        and looked_up <= 4 * _LONGEST
        and dense <= 2 * p
        and table <= max(2 * p, _TABLE)
    )


def _direct(likelihood: Likelihood, predictors: list[Predictor]) -> tuple[Var, ...]:
    """Returns the shared values that meet the row outside `predictors`, or fewer that give them."""
    program, active, per_row = likelihood.program, likelihood.active, likelihood.per_row
    rest = program.part((*(eta.eta for eta in predictors), *program.inputs), program.outputs)
    varying = active & per_row
    uses = [var for op in rest.ops if varying.intersection(op.outputs) for var in op.inputs]
    shared = [v for v in dict.fromkeys([*uses, *rest.outputs]) if v in active and v not in per_row]

    entries = rearranged(likelihood, grow=False)
    sources: dict[Var, tuple[Var, ...]] = {}
    costly = set()
    for var in shared:
        cone = program.part((*entries, *likelihood.consts), [var]).ops
        operands = (v for op in cone if active.intersection(op.outputs) for v in op.inputs)
        found = dict.fromkeys(v for v in operands if v in entries)
        sources[var] = (var,) if var in entries else tuple(found)
        if total_work(cone) > _COSTLY:
            costly.add(var)

    def choice(raised: Iterable[Var]) -> tuple[Var, ...]:
        raised = {*raised, *(var for var in shared if var.dtype.kind == "c")}
        return tuple(dict.fromkeys(v for s in shared for v in (sources[s] if s in raised else [s])))

    # Raising the cut to theta's own entries saves the chain rule, but redoes the work in between
    # for each chunk.
    cheap = [var for var in shared if var not in costly or var.size > _LARGE]
    smaller = [var for var in cheap if total_size(sources[var]) <= var.size]
    return min(choice(cheap), choice(smaller), key=total_size)


def total_work(ops: Iterable[Op]) -> int:
    """Returns how many numbers `ops` compute, counting those inside their boxes."""
    return sum(op.work + total_size(op.outputs) for op in ops)


def rearranged(likelihood: Likelihood, *, grow: bool) -> set[Var]:
    """Returns the values whose entries are theta's. With `grow`, they may repeat or be padded."""
    found = {likelihood.theta}
    for op in likelihood.program.ops:
        varying = [var for var in op.inputs if var in likelihood.active]
        if (
            varying
            and found.issuperset(varying)
            and op.name in MOVES | LOOKUPS
            and all(v.dtype.kind == "f" and v not in likelihood.per_row for v in op.outputs)
            and (grow or total_size(op.outputs) <= total_size(varying))
        ):
            found.update(op.outputs)
    return found
