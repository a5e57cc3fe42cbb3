"""Losses of a Fisher matrix. They map over batch axes, and work under `jit`, `vmap` and `grad`.

Where the matrix does not determine what a loss is about, the loss is `inf`, or 0 for `E`, and its
derivative is NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fisherjax.core.inputs.data import read, read_weights
from fisherjax.core.inputs.names import selected
from fisherjax.core.linalg.factorings import eigh
from fisherjax.core.linalg.inverse import Inverse, diagonal, log_determinant
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, namespace, nan_unless, on_host
from fisherjax.core.runtime.compiling import jit_if_traced
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.core.runtime.settings import lenient, lenient_methods
from fisherjax.core.tracing.booleans import seen_types
from fisherjax.errors import DesignError
from fisherjax.matrix.delta import jacobian_at, undetermined
from fisherjax.matrix.fisher import Fisher
from fisherjax.models.calling import attempt

type Criterion = Callable[[Fisher], ArrayLike]


@lenient
def D(F: Fisher) -> jax.Array:
    """-log det F: the volume of the confidence ellipsoid."""
    inverse = _inverse(F)
    return _or_limit(inverse.undetermined, np.inf, -log_determinant(on_host(F.matrix), inverse))


@lenient
def A(F: Fisher) -> jax.Array:
    """trace F⁻¹: the sum of the variances."""
    inverse = _inverse(F)
    return _or_limit(inverse.undetermined, np.inf, diagonal(inverse.generalised).sum(axis=-1))


@lenient
def E(F: Fisher) -> jax.Array:
    """Minus the least eigenvalue of F. Where that is repeated, the gradient is a subgradient."""
    inverse = _inverse(F)
    return _or_limit(inverse.undetermined, 0, -_least_eigenvalue(inverse))


@jit_if_traced()
def _least_eigenvalue(inverse: Inverse) -> Array:
    xp, ok = namespace(inverse), (inverse.finite & ~inverse.indefinite)[..., None, None]
    # As the largest of the covariance, it keeps its digits whatever the units.
    largest = eigh(xp.where(ok, inverse.generalised, 0))[0].max(axis=-1)
    return 1 / xp.where(largest > 0, largest, 1) + 0 * inverse.pseudo[..., 0, 0]


@lenient
def T(F: Fisher) -> jax.Array:
    """-trace F. Its optimum is often a single point, which determines little."""
    return jax.device_put(-diagonal(on_host(_fisher(F).matrix)).sum(axis=-1))


@lenient_methods
@dataclass(frozen=True)
class Marginal:
    """-log det of the information on `names`, when the other parameters are unknown."""

    names: str | Sequence[str]

    def __call__(self, F: Fisher) -> jax.Array:
        return D(_fisher(F).marginal(self.names))

    def jacobian(self, F: Fisher) -> Array:
        if not len(index := selected(self.names, F.names)):
            raise DesignError("Ds needs one or more names: the parameters that matter.")
        return np.eye(len(F.names))[index]


@lenient_methods
@dataclass(frozen=True)
class Variance:
    """The sum of the variances of the entries of `fn(params)`."""

    fn: Callable[[PyTree], PyTree]

    @with_full_products
    def __call__(self, F: Fisher) -> jax.Array:
        inverse, J = _inverse(F), self.jacobian(F)
        total = ((J @ inverse.generalised) * J).sum(axis=(-2, -1))
        return _or_limit(undetermined(J, inverse), np.inf, total)

    def jacobian(self, F: Fisher) -> Array:
        return jacobian_at(self.fn, F._at).jacobian


def Ds(names: str | Sequence[str]) -> Marginal:
    """The loss `D` for these parameters alone. The others are unknown, and may stay so."""
    if isinstance(names, Fisher):
        raise DesignError("Ds makes a loss from names: call it as Ds(names)(F).")
    return Marginal(names)


def c(fn: Callable[[PyTree], PyTree]) -> Variance:
    """The variance of `fn(params)` as a loss. The variances of several values are added."""
    if not callable(fn):
        raise DesignError(
            "c takes a function, such as c(lambda params: params['a'] / params['b'])."
        )
    return Variance(fn)


@lenient
def I(fn: Callable[[PyTree, PyTree], PyTree], xs: PyTree, weights: Any = None) -> Variance:  # noqa: E743
    """The mean variance of the prediction `fn(params, x)` over the rows of `xs`, as a loss.

    Args:
        fn: The prediction for one row.
        xs: Where predictions will be made, shaped like `x`.
        weights: How much each row matters. By default, all equally.
    """
    if not callable(fn):
        raise DesignError("I takes a function fn(params, x), and then the rows to predict at.")
    data = read(None, xs, weights)
    n = data.count_rows()
    weights = np.ones(n) if weights is None else read_weights(weights, n)
    roots = (weights / weights.sum()) ** 0.5

    def predictions(params: PyTree) -> PyTree:
        def one(*row: jax.Array) -> PyTree:
            return attempt("prediction", "fn(params, x)", fn, params, data.arguments(row)[1])

        types = [jax.ShapeDtypeStruct(v.shape[1:], v.dtype) for v in data.arrays]
        types = seen_types(one, types, jnp.result_type(float))
        found = jax.vmap(one)(*(v.astype(t.dtype) for v, t in zip(data.arrays, types, strict=True)))
        return jax.tree.map(lambda v: (roots * v.T).T, found)

    return Variance(predictions)


def _fisher(F: object) -> Fisher:
    if not isinstance(F, Fisher):
        raise DesignError(
            f"A criterion takes a Fisher, not a {type(F).__name__}. Pass the result of "
            "fj.expected, or wrap an array in fj.Fisher(matrix, names)."
        )
    return F


def _inverse(F: Fisher) -> Inverse:
    """Returns the inverse without the warning for a singular matrix, whose loss says so."""
    return _fisher(F)._record.inverse()


@jit_if_traced(1)
def _or_limit(unknown: Array, limit: float, loss: Array) -> jax.Array:
    """Returns `loss`, or `limit` with a NaN gradient, since one of 0 would look like an optimum."""
    unknown = unknown.any(axis=-1) & (loss == loss)  # a loss of NaN stays NaN
    select = _traced_limit if is_traced((unknown, loss)) else _limit
    return jax.device_put(select(limit, unknown, loss))


def _limit(limit: float, unknown: Array, loss: Array) -> Array:
    return namespace((unknown, loss)).where(unknown, np.asarray(limit, loss.dtype), loss)


_traced_limit = jax.custom_jvp(_limit, nondiff_argnums=(0,))


@_traced_limit.defjvp
@lenient
def _limit_jvp(limit: float, primals: Any, tangents: Any) -> Any:
    return _traced_limit(limit, *primals), nan_unless(~primals[0], tangents[1])
