"""A mean with Gaussian noise, whose expected information has a closed form."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.frames import as_arrays
from fisherjax.core.integrate.supports import Support, interval
from fisherjax.core.runtime.arrays import Array, Flag, PyTree, is_traced
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import ModelError
from fisherjax.models.calling import attempt, numbers, signature
from fisherjax.models.model import Model
from fisherjax.models.noise import Correlated, Noise, Uncorrelated

_PER_ROW = "Noise describes one row. Put per-row noise in x, and pass a function that reads it."
_SYMMETRIC = 1e-5  # the asymmetry that rounding may leave in a correlation


@dataclass(frozen=True)
class Parts:
    """The arguments of `gaussian`. A constant covariance is held as its Cholesky factor."""

    mean: Callable[..., Any]
    noise: Any
    correlated: bool

    def __call__(self, params: PyTree, *x: PyTree) -> tuple[jax.Array, Noise]:
        """Returns one row's mean, and the noise on `as_real` of it."""
        mean, noise = _evaluate("mean", self.mean, params, x), self.noise
        if callable(noise):
            noise = _evaluate("cov" if self.correlated else "sigma", noise, params, x)
        if not self.correlated:
            return mean, _uncorrelated(mean, jnp.asarray(noise))
        if not callable(self.noise):
            return mean, Correlated(_for_parts(mean, jnp.asarray(noise), math.sqrt(2)))
        cov = _for_parts(mean, _square(noise), 2)
        return mean, Correlated(_cholesky(cov), cov)


@dataclass(frozen=True)
class Gaussian(Model):
    parts: Parts = field(kw_only=True)

    @property
    def sources(self) -> tuple[Callable[..., Any], ...]:
        return tuple(filter(callable, (self.parts.mean, self.parts.noise)))

    @property
    def residuals(self) -> Callable[..., jax.Array]:
        return partial(_residuals, self.parts)

    def support_at(self, params: PyTree, *x: PyTree) -> Support:
        return interval(-math.inf, math.inf)


@lenient
def gaussian(mean: Callable[..., Any], sigma: Any = None, cov: Any = None) -> Gaussian:
    """The model y = mean + Gaussian noise.

    Noise that depends on `params` carries information of its own, unless it is computed from
    `jax.lax.stop_gradient(params)`. Complex noise is circular, with E|n|² = sigma².

    Args:
        mean: `mean(params, x)` for one row, or `mean(params)`: real or complex, of any shape.
        sigma: The standard deviations, which broadcast to the mean. `inf` masks an entry.
        cov: In place of `sigma`, the covariance matrix of a vector mean.
            Either one is a constant, or a function like `mean`.
    """
    if not callable(mean):
        raise ModelError(
            f"mean must be a function mean(params, x), not a {type(mean).__name__}. For a constant "
            "one, pass lambda *_: values."
        )
    if (sigma is None) == (cov is None):
        raise ModelError("Pass either sigma (standard deviations) or cov (a covariance matrix).")
    noise = sigma if cov is None else cov
    if not callable(noise):
        noise = _constant_sigma(sigma) if cov is None else _constant_factor(cov)
    parts = Parts(mean, noise, cov is not None)
    return Gaussian(partial(_loglik, parts), sample=partial(_sample, parts), parts=parts)


def as_real(value: jax.Array) -> jax.Array:
    """Returns a complex value as its two parts, on a new last axis."""
    return jnp.stack([value.real, value.imag], axis=-1) if jnp.iscomplexobj(value) else value


def cross_entropy(true: tuple[jax.Array, Noise], model: tuple[jax.Array, Noise]) -> jax.Array:
    """Returns -E[log p] under the `true` mean and noise, where p has those of `model`."""
    (true_mean, true_noise), (mean, noise) = true, model
    gap = as_real(true_mean - mean)
    diagonal = isinstance(noise, Uncorrelated) and isinstance(true_noise, Uncorrelated)
    basis = jnp.ones((1, gap.size)) if diagonal else jnp.eye(gap.size)
    spread = jax.vmap(lambda z: noise.whiten(true_noise.colour(z.reshape(gap.shape))))(basis)
    return (jnp.sum(noise.whiten(gap) ** 2) + jnp.sum(spread**2)) / 2 - noise.log_normaliser(
        gap.size
    )


def _loglik(parts: Parts, params: PyTree, y: PyTree, *x: PyTree) -> jax.Array:
    mean, noise = parts(params, *x)
    if not hasattr(y, "shape") or jnp.squeeze(y).shape != jnp.squeeze(mean).shape:
        raise ModelError(
            f"The mean has shape {mean.shape}, but a row of y has shape "
            f"{jax.tree.map(jnp.shape, y)}. Pass y as one array with observations on its leading "
            "axis: a single vector is y[None]."
        )
    if jnp.iscomplexobj(y) and not jnp.iscomplexobj(mean):
        raise ModelError("y is complex, but the mean is real. Return mean + 0j for complex noise.")
    residual = as_real(y.reshape(mean.shape) - mean)
    return noise.log_normaliser(residual.size) - jnp.sum(noise.whiten(residual) ** 2) / 2


def _residuals(parts: Parts, params: PyTree, start: PyTree, y: jax.Array, *x: PyTree) -> jax.Array:
    mean, noise = parts(params, *x)[0], parts(start, *x)[1]
    return noise.whiten(as_real(y.reshape(mean.shape) - mean)).ravel()


def _sample(parts: Parts, key: jax.Array, params: PyTree, *x: PyTree) -> jax.Array:
    mean, noise = parts(params, *x)
    n = noise.colour(jax.random.normal(key, as_real(mean).shape, mean.real.dtype))
    return mean + (n[..., 0] + 1j * n[..., 1] if jnp.iscomplexobj(mean) else n)


def _evaluate(
    name: str, fn: Callable[..., Any], params: PyTree, x: tuple[PyTree, ...]
) -> jax.Array:
    role = f"function for {name}"
    value = numbers(role, attempt(role, signature(name, "params", x), fn, params, *x))
    return value if jnp.issubdtype(value.dtype, jnp.inexact) else value.astype(float)


def _uncorrelated(mean: jax.Array, sigma: jax.Array) -> Uncorrelated:
    fits = all(s in (1, m) for s, m in zip(sigma.shape[::-1], mean.shape[::-1], strict=False))
    if sigma.ndim > mean.ndim or not fits:
        raise ModelError(f"sigma has shape {sigma.shape}, but the mean {mean.shape}. {_PER_ROW}")
    if jnp.iscomplexobj(sigma):
        raise ModelError("sigma is complex. For complex noise, give the real sqrt(E|n|²).")
    # Not `sigma > 0`, which would make every noise model piecewise.
    masked = jnp.where(jnp.isfinite(jnp.exp(-sigma)), 0, jnp.nan).astype(sigma.dtype)
    precision = jnp.where(jnp.isfinite(sigma), 1 / sigma, masked)
    if jnp.iscomplexobj(mean):
        return Uncorrelated(math.sqrt(2) * precision[..., None])
    return Uncorrelated(precision)


def _for_parts(mean: jax.Array, matrix: Any, share: float) -> jax.Array:
    """Returns a covariance or its factor, for `as_real(mean)`. Two parts divide it by `share`."""
    if mean.ndim > 1 or len(matrix) != mean.size:
        raise ModelError(
            f"cov has shape {matrix.shape}, but the mean {mean.shape}. It needs a vector mean with "
            f"one entry for each of its rows. {_PER_ROW} For noise that is correlated between all "
            "points, let mean(params) return them all, as jnp.zeros(n) does, and pass no x."
        )
    if not jnp.iscomplexobj(mean):
        if jnp.iscomplexobj(matrix):
            raise ModelError("cov is complex, but the mean is real. Return mean + 0j.")
        return matrix
    # With real and imaginary parts interleaved, a factor stays triangular.
    one, i = np.eye(2) / share, np.array([[0, -1], [1, 0]]) / share
    return jnp.kron(matrix.real, one) + jnp.kron(matrix.imag, i)


def _square(cov: Array) -> Array:
    if cov.ndim and (cov.ndim != 2 or cov.shape[0] != cov.shape[1]):
        raise ModelError(
            f"cov has shape {cov.shape}, but must be one square matrix. For independent noise, "
            "pass the standard deviations as sigma."
        )
    return cov if cov.ndim else cov.reshape(1, 1)


def _is_symmetric(cov: Any) -> Flag:
    scale = abs(cov.diagonal()) ** 0.5
    return (abs(cov - cov.conj().T) <= _SYMMETRIC * scale[:, None] * scale).all()


def _cholesky(cov: Array) -> jax.Array:
    """Returns the factor, or NaN unless `cov` is symmetric and positive definite."""
    symmetric = _is_symmetric(jax.lax.stop_gradient(cov))
    return jnp.linalg.cholesky(cov) + jnp.where(symmetric, 0, jnp.nan)


def _constant(name: str, value: Any) -> Array:
    xp, value = (jnp, value) if is_traced(value) else (np, as_arrays(value))
    array = xp.asarray(value)
    if array.dtype.kind not in "iufc":
        raise ModelError(
            f"{name} must be numbers or a function, but got a {type(value).__name__}. "
            "For a data frame, pass .to_numpy()."
        )
    return array.astype(jax.dtypes.canonicalize_dtype(np.result_type(array.dtype, float)))


def _constant_sigma(sigma: Any) -> Array:
    sigma = _constant("sigma", sigma)
    if not is_traced(sigma) and not (sigma.real > 0).all():
        raise ModelError("sigma must be above 0 and not missing. To mask an entry, use inf.")
    return sigma


def _constant_factor(cov: Any) -> Array:
    cov = _square(_constant("cov", cov))
    if is_traced(cov):
        return _cholesky(cov)
    if not (np.isfinite(cov).all() and _is_symmetric(cov)):
        raise ModelError(
            "cov must be finite and symmetric, or Hermitian. If it holds one triangle, fill in the "
            "other. To mask an entry, drop it from the mean and from cov."
        )
    try:
        return np.linalg.cholesky((cov + cov.conj().T) / 2)
    except np.linalg.LinAlgError:
        raise ModelError(
            "cov is not positive definite. Drop entries that are combinations of others, or add "
            "the variance of independent noise to its diagonal."
        ) from None
