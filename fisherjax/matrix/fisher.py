"""A Fisher matrix with named parameters."""

from collections.abc import Iterable, Sequence, Set
from numbers import Real
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.arrays import Array, PyTree, is_traced, nan_unless
from fisherjax.errors import MatrixError, ParameterError, listing
from fisherjax.matrix.defects import directions, require_covariance, warn_if_singular
from fisherjax.matrix.entries import symmetric
from fisherjax.matrix.fiducial import Fiducial, fiducial, merge, sources
from fisherjax.matrix.inverse import Inverse, invert
from fisherjax.matrix.table import simulation_note, singular_note, table
from fisherjax.parameters import Layout, Subset, require_distinct
from fisherjax.precision import working_dtype

Children = tuple[jax.Array, Fiducial, jax.Array | None]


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
    _mc_error: jax.Array | None
    _rounding: float  # of the coarsest numbers that went into the matrix, which decides its rank
    __pandas_priority__ = 5000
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
        listed = isinstance(names, Iterable) and not isinstance(names, str | Set)
        if not (listed and all(isinstance(name, str) for name in names)):
            raise ParameterError(f"names must be a list of strings, but got {names!r}.")
        names = tuple(map(str, names))
        require_distinct(names)
        matrix, rounding = symmetric(matrix, names, working)
        return _new(matrix, fiducial(params, names, working, matrix.shape[:-2]), rounding)

    def tree_flatten(self) -> tuple[Children, float]:
        return (self._matrix, self._at, self._mc_error), self._rounding

    @classmethod
    def tree_unflatten(cls, rounding: float, children: Children) -> "Fisher":
        fisher = object.__new__(cls)
        matrix, at, mc_error = children
        vars(fisher).update(_matrix=matrix, _at=at, _mc_error=mc_error, _rounding=rounding)
        return fisher

    def __reduce__(self) -> tuple[Any, ...]:
        return Fisher.tree_unflatten, self.tree_flatten()[::-1]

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

    @property
    def mc_error(self) -> jax.Array | None:
        """The standard error of each entry of `matrix` if it was simulated, and otherwise None.

        The errors of a sum are added, which bounds them even if both terms used one key.
        """
        return self._mc_error

    def covariance(self) -> jax.Array:
        """The inverse: the Cramér–Rao bound.

        A parameter that the data cannot determine has variance `inf` and covariances NaN. The other
        entries are right, and a direct call warns.

        Raises:
            MatrixError: If the matrix is indefinite. Under `jit` or `vmap` the result is NaN.
        """
        return jax.device_put(self._inverse().covariance())

    def stderr(self) -> PyTree:
        """The square roots of the diagonal of `covariance`, shaped like `params`."""
        return self._at.shaped(self._inverse().stderr())

    def correlation(self) -> jax.Array:
        """`covariance` scaled to a unit diagonal, with NaN for undetermined parameters."""
        return jax.device_put(self._inverse().correlation())

    def degeneracies(self) -> list[Any]:
        """The directions along which the parameters can move without the data noticing.

        Each is a dict from names to steps: `{"a": 1, "b": -1}` says that only a + b is known. The
        list is empty at full rank. A batch gives one list for each matrix, or None if it is NaN.
        """
        if is_traced(self._matrix):
            raise MatrixError(
                "degeneracies() returns a list whose length depends on the values. Call it outside "
                "jit, vmap and grad; inside them, stderr() is inf for undetermined parameters."
            )
        inverse = invert(self._matrix, self._rounding)
        require_covariance(self._at.names, inverse)
        return directions(self._at.names, inverse)

    def _inverse(self) -> Inverse:
        inverse = invert(self._matrix, self._rounding)
        require_covariance(self._at.names, inverse)
        warn_if_singular(self._at.names, inverse)
        return inverse

    def __add__(self, other: "Fisher | int") -> "Fisher":
        """The information of two independent experiments, aligned by name over the union."""
        if isinstance(other, int) and other == 0:  # how `sum` starts
            return self
        if isinstance(other, np.ndarray | jax.Array):
            raise MatrixError(
                "Sums are aligned by name. Wrap the array in fj.Fisher(matrix, names)."
            )
        if not isinstance(other, Fisher):
            return NotImplemented
        _require_one_batch(self._matrix.shape[:-2], other._matrix.shape[:-2])
        at, agree = merge(self._at, other._at)
        own, others = (sources(f._at.names, at.names) for f in (self, other))
        total = _aligned_sum(self._matrix, own, other._matrix, others, agree)
        error = None
        if self._mc_error is not None or other._mc_error is not None:
            a, b = (0 * f._matrix if f._mc_error is None else f._mc_error for f in (self, other))
            error = _aligned_sum(a, own, b, others, agree)
        return _new(total, at, max(self._rounding, other._rounding), error)

    __radd__ = __add__

    def __mul__(self, n: Any) -> "Fisher":
        """The information of `n` such experiments. An array of `n` runs over the batch axes."""
        real_array = isinstance(n, np.ndarray | jax.Array) and not jnp.iscomplexobj(n)
        if not (real_array or isinstance(n, Real)):
            return NotImplemented
        factor: Any = n if is_traced(n) else np.asarray(n, float)
        if not is_traced(n) and not np.all((factor >= 0) & (factor < np.inf)):
            raise MatrixError(f"A Fisher matrix takes a finite multiple of 0 or more, but got {n}.")
        _require_one_batch(self._matrix.shape[:-2], factor.shape)
        error = None if self._mc_error is None else _multiple(self._mc_error, factor)
        return _new(_multiple(self._matrix, factor), self._at, self._rounding, error)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        names = self._at.names
        title = f"Fisher matrix of {len(names):,} parameter{'s' * (len(names) > 1)}"
        if not isinstance(self._matrix, jax.Array | np.ndarray) or is_traced(self):
            return f"{title}: {listing(names)}"
        if self._matrix.ndim != 2:
            return f"{title}, in a batch of shape {self._matrix.shape[:-2]}: {listing(names)}"
        inverse = invert(self._matrix, self._rounding)
        columns = {}
        if len(self._at.missing) < len(names):
            missing = [name in self._at.missing for name in names]
            columns["value"] = np.where(missing, np.nan, self._at.values)
        try:
            require_covariance(names, inverse)
        except MatrixError as error:
            return "\n".join([title, table(names, columns), str(error)])
        notes = [singular_note(directions(names, inverse))] if inverse.undetermined.any() else []
        if self._mc_error is not None:
            notes.append(simulation_note(np.asarray(self._matrix), np.asarray(self._mc_error)))
        return "\n".join([title, table(names, columns | {"stderr": inverse.stderr()}), *notes])


def evaluated_at(
    matrix: Array, theta: Array, layout: Layout | Subset, mc_error: jax.Array | None = None
) -> Fisher:
    """The `Fisher` of a matrix that is known to be symmetric."""
    at = Fiducial(theta, layout.names)
    whole = layout.whole if isinstance(layout, Subset) else layout
    if len(whole.names) == len(at.names):
        at = Fiducial(theta, at.names, layout=whole.untraced(), order=at.names)
    return _new(jax.device_put(matrix), at, float(np.finfo(matrix.dtype).eps), mc_error)


def _new(
    matrix: jax.Array, at: Fiducial, rounding: float, mc_error: jax.Array | None = None
) -> Fisher:
    """All leaves get the same batch axes, so that `vmap` and indexing see one batch."""
    xp = jnp if is_traced(at) else np
    values = jax.device_put(xp.broadcast_to(at.values, matrix.shape[:-1]))
    return Fisher.tree_unflatten(rounding, (matrix, jax.tree.map(lambda _: values, at), mc_error))


def _require_one_batch(*shapes: tuple[int, ...]) -> None:
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise MatrixError(
            f"The batch shapes {listing(shapes)} do not broadcast. Use batches of one length."
        ) from None


@jax.jit
def _aligned_sum(a: Array, from_a: Array, b: Array, from_b: Array, agree: Array) -> jax.Array:
    def spread(matrix: Array, index: Array) -> jax.Array:
        return jnp.asarray(matrix).at[..., index[:, None], index].get(mode="fill", fill_value=0)

    return nan_unless(agree[..., None, None], spread(a, from_a) + spread(b, from_b))


@jax.jit
def _multiple(matrix: jax.Array, n: Any) -> jax.Array:
    n = jnp.asarray(n, matrix.dtype)[..., None, None]
    return nan_unless(n >= 0, n * matrix)
