"""A log-likelihood for one observation, or for a whole data set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fisherjax.errors import ModelError


@dataclass(frozen=True)
class Model:
    """A log-likelihood for one observation, with what an expectation over `y` needs.

    Scores and observed and empirical information use `loglik` alone, so a plain function serves
    as well there.

    Attributes:
        loglik: `loglik(params, y, x)`, or `loglik(params, y)` for data without `x`.
        support: Where `y` lives.
        sample: `sample(key, params, x)` draws one `y`.
        normalized: False if `loglik` drops a constant.
    """

    loglik: Callable[..., Any]
    support: Any = None
    sample: Callable[..., Any] | None = None
    normalized: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.loglik, Model):
            raise ModelError("This is already a model. Use it as it is, or wrap its .loglik.")
        if not callable(self.loglik):
            raise ModelError(
                "A model is a function loglik(params, y, x), an fj.Model or an fj.joint, but got "
                f"a {type(self.loglik).__name__}. The order of arguments is model, params, y, x."
            )


class Joint(Model):
    """A model whose `loglik` sees the whole data set."""


ModelLike: TypeAlias = Model | Callable[..., Any]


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
