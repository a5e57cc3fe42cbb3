"""A Fisher matrix with named parameters."""

import warnings
from collections.abc import Sequence
from numbers import Number
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.arrays import Array, PyTree, as_arrays, is_traced, nan_unless
from fisherjax.errors import MatrixError, ParameterError, SingularWarning, listing
from fisherjax.matrix.fiducial import Fiducial, fiducial, merge, sources
from fisherjax.matrix.inverse import Inverse, invert, null_combinations
from fisherjax.matrix.table import combination, singular_note, table
from fisherjax.parameters import Layout, require_distinct
from fisherjax.precision import working_dtype


@jax.tree_util.register_pytree_node_class
class Fisher:
    """An information matrix, summed over observations, with the names of its parameters.

    It is an immutable pytree, and its methods map over any leading batch axes.

    Args:
        matrix: Symmetric, with shape (..., p, p).
        names: One for each row. They alone fix the order.
        params: The values at which it was evaluated: in the order of `names`, or by name in a dict
            that may leave some out.
        dtype: `jnp.float32` opts in to single precision.
    """

    _matrix: jax.Array
    _at: Fiducial
    __array_ufunc__ = None  # so that NumPy leaves `np.float64(2) * F` to us

    def __new__(
        cls,
        matrix: Any,
        names: Sequence[str],
        params: PyTree = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> "Fisher":
        working = working_dtype(dtype)
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise ParameterError(f"names must be a list of strings, but got {names!r}.")
        names = tuple(map(str, names))
        require_distinct(names)
        return _new(_symmetric(matrix, names, working), fiducial(params, names, working))

    def tree_flatten(self) -> tuple[tuple[jax.Array, Fiducial], None]:
        return (self._matrix, self._at), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[jax.Array, Fiducial]) -> "Fisher":
        fisher = object.__new__(cls)
        vars(fisher).update(_matrix=children[0], _at=children[1])
        return fisher

    def __reduce__(self) -> tuple[Any, ...]:
        return Fisher.tree_unflatten, (None, (self._matrix, self._at))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Fisher is immutable. Make a new one with fj.Fisher.")

    @property
    def matrix(self) -> jax.Array:
        """The information, with rows and columns in the order of `names`."""
        return self._matrix

    @property
    def names(self) -> list[str]:
        return list(self._at.names)

    @property
    def params(self) -> PyTree:
        """Where the matrix was evaluated. After a sum over different names, a flat dict by name."""
        return self._at.params

    def covariance(self) -> jax.Array:
        """The inverse: the Cramér–Rao bound.

        A parameter that the data cannot determine has variance `inf` and covariances NaN. The other
        entries are right, and a direct call warns.

        Raises:
            MatrixError: If the matrix is indefinite. Under `jit` or `vmap` the result is NaN.
        """
        return self._summary("covariance")

    def stderr(self) -> PyTree:
        """The square roots of the diagonal of `covariance`, shaped like `params`."""
        return self._at.shaped(self._summary("stderr"))

    def correlation(self) -> jax.Array:
        """`covariance` scaled to a unit diagonal, with NaN for undetermined parameters."""
        return self._summary("correlation")

    def degeneracies(self) -> list[Any]:
        """The directions along which the parameters can move without the data noticing.

        Each is a dict from names to steps: `{"a": 1, "b": -1}` says that only a + b is known. The
        list is empty at full rank. A batch gives one list for each matrix.
        """
        if is_traced(self._matrix):
            raise MatrixError(
                "degeneracies() returns a list whose length depends on the values. Call it outside "
                "jit, vmap and grad; inside them, stderr() is inf for undetermined parameters."
            )
        inverse = jax.device_get(invert(self._matrix, "stderr")[1])
        self._require_covariance(inverse)

        def directions(item: Inverse) -> list[Any]:
            if item.finite.ndim:
                return [directions(_item(item, i)) for i in range(len(item.finite))]
            return self._directions(item)

        return directions(inverse)

    def _directions(self, inverse: Inverse) -> list[dict[str, float]]:
        return [self._terms(vector) for vector in null_combinations(inverse)]

    def _terms(self, vector: np.ndarray) -> dict[str, float]:
        return {self._at.names[i]: float(vector[i]) for i in np.flatnonzero(vector)}

    def _summary(self, kind: str) -> jax.Array:
        result, inverse = invert(self._matrix, kind)
        if not is_traced(inverse):
            self._require_covariance(inverse)
            singular = np.asarray(np.any(np.asarray(inverse.undetermined), axis=-1))
            if singular.any():
                place, item = _first(singular, inverse)
                message = place + singular_note(self._directions(item))
                warnings.warn(message, SingularWarning, stacklevel=3)
        return result

    def _require_covariance(self, inverse: Inverse) -> None:
        # In a batch, NaN marks an item that has already failed, and must not spoil the others.
        if not inverse.finite.ndim and not inverse.finite:
            raise MatrixError(
                "The matrix is not finite. If it comes from jit or vmap, the call there failed: "
                "repeat it directly to see why."
            )
        if np.asarray(inverse.indefinite).any():
            place, item = _first(np.asarray(inverse.indefinite), inverse)
            step = np.where(
                abs(item.least) > abs(item.least).max() / 10, item.least * item.scale, 0
            )
            direction = combination(self._terms(step / step[np.argmax(abs(item.least))]))
            raise MatrixError(
                f"{place}The matrix is indefinite, so it has no covariance: the information is "
                f"negative along about ({direction}). Observed information is positive only near a "
                "maximum of the log-likelihood. Evaluate it at the estimate, and check that the "
                "function is not minus the log-likelihood."
            )

    def __add__(self, other: "Fisher | int") -> "Fisher":
        """The information of two independent experiments, aligned by name over the union."""
        if isinstance(other, int) and other == 0:  # how `sum` starts
            return self
        if not isinstance(other, Fisher):
            return NotImplemented
        at, agree = merge(self._at, other._at)
        own, others = (sources(f._at.names, at.names) for f in (self, other))
        return _new(_aligned_sum(self._matrix, own, other._matrix, others, agree), at)

    __radd__ = __add__

    def __mul__(self, n: Any) -> "Fisher":
        """The information of `n` such experiments. An array of `n` runs over the batch axes."""
        if not isinstance(n, Number | np.ndarray | jax.Array) or jnp.iscomplexobj(n):
            return NotImplemented
        if not is_traced(n) and not np.all((np.asarray(n) >= 0) & (np.asarray(n) < np.inf)):
            raise MatrixError(f"A Fisher matrix takes a finite multiple of 0 or more, but got {n}.")
        return _new(_multiple(self._matrix, n), self._at)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        names = self._at.names
        title = f"Fisher matrix of {len(names):,} parameter{'s' * (len(names) > 1)}"
        if not isinstance(self._matrix, jax.Array | np.ndarray) or is_traced(self):
            return f"{title}: {listing(names)}"
        if self._matrix.ndim != 2:
            return f"{title}, in a batch of shape {self._matrix.shape[:-2]}: {listing(names)}"
        stderr, inverse = jax.device_get(invert(self._matrix, "stderr"))
        columns = {}
        if len(self._at.missing) < len(names):
            missing = [name in self._at.missing for name in names]
            columns["value"] = np.where(missing, np.nan, self._at.values)
        try:
            self._require_covariance(inverse)
        except MatrixError as error:
            return "\n".join([title, table(names, columns), str(error)])
        notes = [singular_note(self._directions(inverse))] if inverse.undetermined.any() else []
        return "\n".join([title, table(names, columns | {"stderr": stderr}), *notes])


def evaluated_at(matrix: jax.Array, theta: Array, layout: Layout) -> Fisher:
    """The `Fisher` of a matrix that is known to be symmetric."""
    return _new(matrix, Fiducial(theta, layout.names, layout=layout.untraced(), order=layout.names))


def _new(matrix: jax.Array, at: Fiducial) -> Fisher:
    """Both leaves get the same batch axes, so that `vmap` and indexing see one batch."""
    xp = jnp if is_traced(at) else np
    values = jax.device_put(xp.broadcast_to(at.values, matrix.shape[:-1]))
    return Fisher.tree_unflatten(None, (matrix, jax.tree.map(lambda _: values, at)))


def _item(inverse: Inverse, index: Any) -> Inverse:
    return Inverse(*(np.asarray(part)[index] for part in inverse))


def _first(flags: np.ndarray, inverse: Inverse) -> tuple[str, Inverse]:
    """The first flagged matrix of a batch, and a sentence that says which it is."""
    index = tuple(np.argwhere(flags)[0].tolist())
    place = f"At {list(index)} in the batch ({flags.sum():,} such in all): " if index else ""
    return place, _item(inverse, index)


def _symmetric(matrix: Any, names: tuple[str, ...], dtype: np.dtype) -> jax.Array:
    given = as_arrays(matrix)
    if isinstance(given, list | tuple) and is_traced(given):
        given = jnp.asarray(given)
    xp = jnp if is_traced(given) else np
    p = len(names)
    try:
        matrix = xp.asarray(given if is_traced(given) else matrix)
    except ValueError as error:
        raise MatrixError(f"The matrix is not a rectangular array: {error}") from error
    if matrix.shape[-2:] != (p, p) or not p or matrix.dtype.kind not in "fiu":
        raise MatrixError(
            f"{p} names need a real matrix of shape (..., {p}, {p}), with at least one name, but "
            f"got {matrix.dtype} values in shape {matrix.shape}."
        )
    matrix = matrix.astype(dtype)
    if xp is np and matrix.ndim == 2 and not np.isfinite(matrix).all():
        at_fault = [names[i] for i in np.flatnonzero(~np.isfinite(matrix).all(axis=0))]
        raise MatrixError(f"The matrix is not finite for {listing(at_fault)}. Pass finite entries.")
    scale = xp.sqrt(abs(xp.diagonal(matrix, axis1=-2, axis2=-1)))
    size = xp.maximum(scale[..., None] * scale[..., None, :], abs(matrix))
    uneven = abs(matrix - matrix.mT) > 1e-5 * size  # wide enough for a matrix that was printed
    if xp is jnp:
        return nan_unless(~uneven.any(axis=(-2, -1), keepdims=True), (matrix + matrix.mT) / 2)
    if uneven.any():
        i, j = np.argwhere(uneven)[0][-2:]
        raise MatrixError(
            f"The matrix is not symmetric: its entries for {names[i]} and {names[j]} differ. "
            "If it holds one triangle, fill in the other."
        )
    return jax.device_put((matrix + matrix.mT) / 2)


@jax.jit
def _aligned_sum(a: Array, from_a: Array, b: Array, from_b: Array, agree: Array) -> jax.Array:
    def spread(matrix: Array, index: Array) -> jax.Array:
        return jnp.asarray(matrix).at[..., index[:, None], index].get(mode="fill", fill_value=0)

    # The sum is only as precise as its coarser term, and its rank must be judged so.
    coarser = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    total = (spread(a, from_a) + spread(b, from_b)).astype(coarser)
    return nan_unless(agree[..., None, None], total)


@jax.jit
def _multiple(matrix: jax.Array, n: Any) -> jax.Array:
    n = jnp.asarray(n, matrix.dtype)[..., None, None]
    return nan_unless(n >= 0, n * matrix)
