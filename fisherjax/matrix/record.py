"""What a `Fisher` holds, and its arithmetic. The file formats read and write this."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from fisherjax.core.inputs.parameters import require_distinct
from fisherjax.core.linalg.inverse import Doubt, Inverse, invert
from fisherjax.core.linalg.onset import onset_at_zero, onset_of_entries
from fisherjax.core.runtime.arrays import (
    Array,
    PyTree,
    frozen,
    is_traced,
    namespace,
    nan_unless,
    on_host,
)
from fisherjax.core.runtime.precision import working_dtype
from fisherjax.errors import MatrixError, ParameterError, listing
from fisherjax.matrix.defects import directions, require_covariance
from fisherjax.matrix.entries import symmetric
from fisherjax.matrix.fiducial import Fiducial, fiducial, merge, reordered, sources
from fisherjax.matrix.table import simulation_note, singular_note, table


class Record(NamedTuple):
    matrix: Any
    at: Fiducial
    rounding: float  # of the coarsest numbers that went into the matrix, which decides its rank
    mc_error: Any = None
    doubt: Any = None  # a `Doubt`, which every `Fisher` has

    def inverse(self) -> Inverse:
        """Returns the inverse, even if singular. It refuses a matrix that has no covariance."""
        inverse = invert(self.matrix, self.rounding, self.doubt)
        require_covariance(self.at.names, inverse)
        return inverse


def recorded(
    matrix: Any,
    names: Sequence[str],
    params: PyTree = None,
    labels: Mapping[str, str] | None = None,
    dtype: DTypeLike | None = None,
) -> Record:
    """Returns the record of the user's own matrix, checked."""
    working = working_dtype(dtype)
    listed = isinstance(names, Iterable) and not isinstance(names, str | Set)
    if not (listed and all(isinstance(name, str) for name in names)):
        raise ParameterError(f"names must be a list of strings, but got {names!r}.")
    names = tuple(map(str, names))
    require_distinct(names)
    matrix, rounding = symmetric(matrix, names, working)
    at = fiducial(params, names, working, matrix.shape[:-2])
    doubt = Doubt.none(matrix)._replace(onset=onset_of_entries(matrix))
    return Record(matrix, at.labelled(labels), rounding, None, doubt)


def from_covariance(covariance: Record) -> Record:
    inverse = invert(covariance.matrix, covariance.rounding)
    ok = ~(inverse.indefinite | inverse.undetermined.any(axis=-1))
    if not is_traced(ok) and not ok.all():
        raise MatrixError(
            "The covariance is not positive definite. Drop parameters that have no variance or "
            "are combinations of others, and check that it was printed with enough digits."
        )
    matrix = nan_unless(ok[..., None, None], inverse.generalised)
    return covariance._replace(matrix=matrix, doubt=None)


def added(a: Record, b: Record) -> Record:
    """Returns the sum, aligned by name over the union."""
    _require_one_batch(a.matrix.shape[:-2], b.matrix.shape[:-2])
    at, agree = merge(a.at, b.at)
    from_a, from_b = (sources(term.at.names, at.names) for term in (a, b))

    def total(left: Array, right: Array) -> Array:
        return nan_unless(agree[..., None, None], _spread(left, from_a) + _spread(right, from_b))

    def joined(left: Array, right: Array) -> Array:
        return reordered(left, from_a) + reordered(right, from_b)

    error = None
    if a.mc_error is not None or b.mc_error is not None:
        error = total(*(0 * r.matrix if r.mc_error is None else r.mc_error for r in (a, b)))
    doubt = jax.tree.map(joined, a.doubt, b.doubt)
    return Record(total(a.matrix, b.matrix), at, max(a.rounding, b.rounding), error, doubt)


def multiplied(record: Record, n: Any) -> Record:
    xp = namespace(n)
    n = xp.asarray(n, record.matrix.dtype)
    if xp is np and not np.all((n >= 0) & (n < np.inf)):
        raise MatrixError(f"A Fisher matrix takes a finite multiple of 0 or more, but got {n}.")
    _require_one_batch(record.matrix.shape[:-2], n.shape)
    n = nan_unless(n >= 0, n)[..., None]
    floor, onset = map(on_host, record.doubt)
    doubt = Doubt(xp.where(n > 0, frozen(n), 0) * floor, onset + onset_at_zero(n, n.dtype))
    n = n[..., None]
    error = None if record.mc_error is None else n * on_host(record.mc_error)
    return record._replace(matrix=n * on_host(record.matrix), mc_error=error, doubt=doubt)


def described(record: Record) -> str:
    """Returns a table of one matrix's values and errors, with whatever is wrong with it."""
    at, columns = record.at, {}
    if not at.missing.issuperset(at.names):
        missing = [name in at.missing for name in at.names]
        columns["value"] = np.where(missing, np.nan, at.of(at.names))
    try:
        inverse = record.inverse()
    except MatrixError as error:
        return f"{table(at.names, columns)}\n{error}"
    notes = [singular_note(directions(at.names, inverse))] if inverse.undetermined.any() else []
    if record.mc_error is not None:
        notes.append(simulation_note(np.asarray(record.matrix), np.asarray(record.mc_error)))
    return "\n".join([table(at.names, columns | {"stderr": inverse.stderr()}), *notes])


def _require_one_batch(*shapes: tuple[int, ...]) -> None:
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise MatrixError(
            f"The batch shapes {listing(shapes)} do not broadcast. Use batches of one length."
        ) from None


def _spread(matrix: Array, index: Array) -> Array:
    if np.array_equal(index, np.arange(matrix.shape[-1])):
        return on_host(matrix)
    padded = namespace(matrix).pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, 1)] * 2)
    return padded.take(index, axis=-2).take(index, axis=-1)
