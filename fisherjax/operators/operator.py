"""The information of a model with too many parameters for a matrix."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fisherjax.core.inputs.keys import split_key
from fisherjax.core.inputs.parameters import Layout, laid_out, split
from fisherjax.core.runtime.arrays import Array, Flag, PyTree, inside_jit, is_traced, nan_unless
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.precision import full_products
from fisherjax.core.runtime.settings import lenient_methods
from fisherjax.errors import MatrixError, ParameterError, listing
from fisherjax.operators.diagonal import diagonal
from fisherjax.operators.form import Form
from fisherjax.operators.lanczos import leading
from fisherjax.operators.product import Chunks, Linearised, product

type _State = tuple[jax.Array, jax.Array, jax.Array]

_STATIC = {"static": True}
_TOLERANCE, SINGLE_TOLERANCE = 1e-10, 1e-5  # of a solve's residual, in float64 and in float32
_CONFIRMED = 0.6  # a solve stands if its error is within the tolerance to this power
_ROUNDS = 3  # one solve, and up to two for its error


@lenient_methods
@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Operator:
    """An information matrix, summed over rows, that is applied and never formed.

    It comes from `fj.operator`, and is an immutable pytree. Vectors are pytrees like `params`.
    """

    _at: Chunks
    _kept: Linearised | None
    _ok: Flag
    _form: Form = field(metadata=_STATIC)
    _layout: Layout = field(metadata=_STATIC)
    kind: str = field(metadata=_STATIC)

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, int]:
        """Of the matrix that it stands for."""
        return (self._at.theta.size,) * 2

    def __repr__(self) -> str:
        return f"Operator of the {self.kind} information in {self.shape[0]:,} parameters"

    def __matmul__(self, v: PyTree) -> PyTree:
        """The product with a pytree like `params`."""
        leaves, layout = self._read(v)
        return layout.holding(_apply(self, leaves))

    def diagonal(self, key: jax.Array | None = None, draws: int = 100) -> PyTree:
        """It is exact. With a `key`, it is Hutchinson's unbiased estimate from `draws` products.

        The exact one takes a few products' time for dense layers. For the observed information it
        takes one product for each of their units, and for each parameter outside them.
        """
        return self._layout.unravel(self._diagonal(key, draws))

    def trace(self, key: jax.Array | None = None, draws: int = 100) -> jax.Array:
        """The sum of `diagonal`."""
        return self._diagonal(key, draws).sum()

    def solve(
        self,
        v: PyTree,
        damping: Any = 0.0,
        *,
        tolerance: float | None = None,
        max_steps: int = 2000,
    ) -> PyTree:
        """(F + damping I)⁻¹ v, by conjugate gradients on a unit diagonal.

        Args:
            v: A pytree like `params`.
            damping: Like F, it is on the scale of a sum over the rows.
            tolerance: Of the relative residual: 1e-10 by default, or 1e-5 in float32.
            max_steps: Products.

        Raises:
            MatrixError: If a second solve, for the error, does not confirm it to about
                `tolerance ** 0.6`. Under `jit`, the result is NaN.
        """
        if not is_traced(damping) and not (np.ndim(damping) == 0 and 0 <= damping < np.inf):
            raise ParameterError(f"damping must be one number of 0 or more, but got {damping!r}.")
        (leaves, layout), dtype = self._read(v), self._at.theta.dtype
        tolerance = tolerance or (_TOLERANCE if dtype == np.float64 else SINGLE_TOLERANCE)
        # The squared scores give the units of a Hessian, at less cost than its own diagonal.
        sizes = diagonal(self._form, False, self._at)
        found, residual, error = solved(self, leaves, damping, sizes, tolerance, max_steps, _ROUNDS)
        ok = (residual <= tolerance**_CONFIRMED) & (error <= tolerance**_CONFIRMED)
        if is_traced(ok):
            found = [nan_unless(ok, leaf) for leaf in found]
        elif not ok:
            raise MatrixError(
                "The solve did not converge: its relative error is about "
                f"{np.maximum(residual, error):.0e}. The matrix may be singular, indefinite or "
                "badly conditioned, or v not finite. Raise damping, which is on the scale of a sum "
                "over the rows, or max_steps, or use float64."
            )
        return layout.holding(found)

    def eigh(self, k: int) -> tuple[jax.Array, PyTree]:
        """The `k` largest eigenvalues, largest first, and unit eigenvectors on a leading axis.

        It runs ARPACK's Lanczos iteration, and so outside `jit`.
        """
        p, dtype = self.shape[0], np.dtype(self._at.theta.dtype)
        if not isinstance(k, Integral) or not 1 <= int(k) <= p:
            raise ParameterError(f"k must be a whole number from 1 to {p:,}, but got {k!r}.")
        if is_traced(self) or inside_jit():
            raise MatrixError("eigh iterates in Python. Call it outside jit, vmap and grad.")
        if not self._ok:
            raise MatrixError("This operator failed under jit. Make it directly, to see why.")
        values, vectors = leading(lambda v: np.asarray(_flat(self, v.astype(dtype))), p, k, dtype)
        return jnp.asarray(values, dtype), self._layout.unravel(vectors.T.astype(dtype))

    def _diagonal(self, key: jax.Array | None, draws: int) -> jax.Array:
        if key is None:
            return nan_unless(self._ok, diagonal(self._form, self.kind == "observed", self._at))
        if not isinstance(draws, Integral) or int(draws) < 1:
            raise ParameterError(f"draws must be a whole number of 1 or more, but got {draws!r}.")
        return _hutchinson(self, split_key(key, 1)[0], draws)

    def _read(self, v: PyTree) -> tuple[list[Array], Layout]:
        leaves, layout = laid_out(v)
        found, wanted = _described(layout), _described(self._layout)
        if found != wanted:
            odd = [each for each in found if each not in wanted] or ["too few arrays"]
            raise ParameterError(
                f"A vector must be shaped like params: {listing(wanted)}. It has {listing(odd)}."
            )
        return leaves, layout

    def _times(self, v: jax.Array) -> jax.Array:
        is_observed = self.kind == "observed"
        found = product(self._form, is_observed, self._at, self._kept, self._form.cut(v))
        return nan_unless(self._ok, self._form.joined(found))

    def _flattened(self, leaves: list[Array]) -> jax.Array:
        return jnp.concatenate([jnp.ravel(leaf).astype(self._at.theta.dtype) for leaf in leaves])


def _described(layout: Layout) -> list[str]:
    pairs = zip(layout.labels, layout.shapes, strict=True)
    return [f"{label} {shape}" for label, shape in pairs if shape is not None]


def _like(flat: jax.Array, leaves: list[Array]) -> list[jax.Array]:
    return split(flat, [jnp.shape(leaf) for leaf in leaves])


_flat = jit()(Operator._times)


@jit()
def _apply(op: Operator, leaves: list[Array]) -> list[jax.Array]:
    return _like(op._times(op._flattened(leaves)), leaves)


@jit()
def _hutchinson(op: Operator, key: jax.Array, draws: int) -> jax.Array:
    def add(i: jax.Array, total: jax.Array) -> jax.Array:
        signs = jax.random.rademacher(jax.random.fold_in(key, i), total.shape, total.dtype)
        return total + signs * op._times(signs)

    return jax.lax.fori_loop(0, draws, add, jnp.zeros_like(op._at.theta)) / draws


@jit(6)
def solved(
    op: Operator,
    leaves: list[Array],
    damping: ArrayLike,
    sizes: ArrayLike,
    tolerance: ArrayLike,
    max_steps: int,
    rounds: int,
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """Returns the solution, the relative residual and the relative size of the last correction.

    Both are in units that make the diagonal `sizes` 1. A small residual can hide a large error, so
    each later round solves for that error.
    """
    v, dtype = op._flattened(leaves), np.dtype(op._at.theta.dtype)
    damping, tolerance = jnp.asarray(damping, dtype), jnp.asarray(tolerance, dtype)
    sizes = jax.lax.stop_gradient(sizes + damping).astype(dtype)
    scale = jnp.where(sizes > 0, sizes, 1) ** -0.5

    def scaled(u: jax.Array) -> jax.Array:
        return scale * (op._times(scale * u) + damping * scale * u)

    def size(u: jax.Array) -> jax.Array:
        return jnp.maximum(jax.lax.stop_gradient(abs(u).max()), jnp.finfo(dtype).tiny)

    def refine(state: _State, _: None) -> tuple[_State, None]:
        u, residual, change = state
        is_unconfirmed = change > tolerance**_CONFIRMED
        b = jnp.where(is_unconfirmed, residual, 0)
        unit = b / size(b)  # whose squares do not underflow
        step = jax.scipy.sparse.linalg.cg(scaled, unit, tol=tolerance, maxiter=max_steps)[0]
        step = size(b) * step
        change = jnp.where(is_unconfirmed, size(step) / size(u + step), change)
        return (u + step, scale * v - scaled(u + step), jnp.where(v.any(), change, 0)), None

    with full_products(dtype):
        start = 0 * v, scale * v, jnp.ones((), dtype)
        u, residual, change = jax.lax.scan(refine, start, length=rounds)[0]
    solution = _like(nan_unless(op._ok, scale * u), leaves)
    return solution, size(residual) / size(scale * v) * v.any(), change
