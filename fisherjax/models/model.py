"""A log-likelihood for one observation, or for a whole data set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fisherjax.core.integrate.supports import Support, require_support
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.errors import ModelError
from fisherjax.models.calling import attempt, call, one_value, signature


@dataclass(frozen=True)
class Model:
    """A log-likelihood for one observation, with what an expectation over `y` needs.

    Scores and observed and empirical information need only `loglik`, so a plain function serves as
    well there.

    Attributes:
        loglik: `loglik(params, y, x)`, or `loglik(params, y)` for data without `x`.
        support: Where `y` lives: one of `fj.support`, or a function from one row's `x` to one.
        sample: `sample(key, params, x)` draws one `y`. It serves if there is no support.
        normalized: False if `loglik` drops a term that depends on neither `y` nor `params`.
    """

    loglik: Callable[..., Any]
    support: Support | Callable[..., Support] | None = None
    sample: Callable[..., Any] | None = None
    normalized: bool = True

    is_joint: ClassVar[bool] = False  # whether `loglik` sees the whole data set

    def __post_init__(self) -> None:
        if isinstance(self.loglik, Model):
            raise ModelError("This is already a model. Use it as it is, or wrap its .loglik.")
        if not callable(self.loglik):
            raise ModelError(
                "A model is a function loglik(params, y, x), an fj.Model or an fj.joint, but got "
                f"a {type(self.loglik).__name__}. The order of arguments is model, params, y, x."
            )

    @property
    def sources(self) -> tuple[Callable[..., Any], ...]:
        """The user's own functions, which outlive a model that is built anew for each call."""
        return (self.loglik,)

    @property
    def residuals(self) -> Callable[..., jax.Array] | None:
        """If it is a sum of squares, `residuals(params, start, y, *x)` at the noise of `start`."""
        return None

    def support_at(self, params: PyTree, *x: PyTree) -> Support | None:
        if self.support is None:
            return None
        if not callable(self.support):
            return require_support(self.support)
        usage = "support(x)" if x else "support(), as there is no x"
        return require_support(attempt("support", usage, self.support, *x))

    def terms(self, params: PyTree, y: PyTree, *x: PyTree) -> jax.Array:
        """Returns what `loglik` returns: one term for each entry of an independent `y`."""
        return call(self.loglik, params, y, *x)

    def value(self, params: PyTree, y: PyTree, *x: PyTree) -> jax.Array:
        """Returns the log-likelihood of one row."""
        terms = self.terms(params, y, *x)
        if terms.size == 1 or not ((s := self.support_at(params, *x)) and s.entrywise):
            return one_value(terms)
        if terms.shape != getattr(y, "shape", None):
            raise ModelError(
                f"The log-likelihood returned shape {terms.shape}, but a row of y has shape "
                f"{jax.tree.map(jnp.shape, y)}. With support.independent, return one term for each "
                "entry. Observations go on the leading axis, so a single image is image[None]."
            )
        return terms.sum()

    def draw(self, key: jax.Array, params: PyTree, *x: PyTree) -> PyTree:
        if not callable(self.sample):
            raise ModelError(
                "An expectation needs to know where y lives. Pass "
                "fj.Model(loglik, support=fj.support.real) or another support, fj.gaussian(mean, "
                "sigma), or for a vector y or an fj.joint, a function sample(key, params, x)."
            )
        usage = signature("sample", "key, params", x)
        return attempt("sampler", usage, self.sample, key, params, *x)


class Joint(Model):
    """A model whose `loglik` sees the whole data set."""

    is_joint = True


type ModelLike = Model | Callable[..., Any]


def joint(fn: Callable[..., Any], sample: Callable[..., Any] | None = None) -> Joint:
    """A model whose observations are not independent: a time series, Cox, a Gaussian process.

    Args:
        fn: `fn(params, y, x)` sees the whole data set. If it returns a vector of contributions,
            these count as the observations. If it returns their total, there is observed
            information, but no scores, empirical information or weights.
        sample: `sample(key, params, x)` draws one whole data set.
    """
    return Joint(fn, sample=sample)


def as_model(model: ModelLike) -> Model:
    return model if isinstance(model, Model) else Model(model)
