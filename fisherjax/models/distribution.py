"""Models from NumPyro and Distrax distributions. Neither library is imported."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.core.integrate.supports import (
    Support,
    finite,
    independent,
    integers,
    interval,
    union,
)
from fisherjax.core.runtime.arrays import PyTree, is_traced
from fisherjax.errors import ModelError
from fisherjax.models.calling import attempt, call, signature
from fisherjax.models.model import Model

_REAL = -math.inf, math.inf
# Distrax does not say where a distribution lives. The ends, by the name of the class:
_INTERVALS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    **dict.fromkeys(("Normal", "Laplace", "Logistic", "Gumbel"), lambda _: _REAL),
    "Gamma": lambda _: (0, math.inf),
    "Beta": lambda _: (0, 1),
    "VonMises": lambda _: (-math.pi, math.pi),
    "Uniform": lambda d: (d.low, d.high),
}
_INTEGERS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "Bernoulli": lambda _: (0, 1),
    "Categorical": lambda d: (0, d.num_categories - 1),
}


@dataclass(frozen=True)
class Distribution(Model):
    make: Callable[..., Any] = field(kw_only=True)

    @property
    def sources(self) -> tuple[Callable[..., Any], ...]:
        return (self.make,)

    def support_at(self, params: PyTree, *x: PyTree) -> Support | None:
        if self.support is not None:
            return super().support_at(params, *x)
        d = _entrywise(_made(self.make, params, x))
        support = None if d.event_shape else _support_of(d)
        return independent(support) if support and d.batch_shape else support

    def terms(self, params: PyTree, y: PyTree, *x: PyTree) -> jax.Array:
        d = _entrywise(_made(self.make, params, x))
        terms = call(lambda *_: d.log_prob(y), params, y, *x)
        support = None if d.event_shape else _support_of(d)
        # An end that moves with the parameters has to show in the function, to be refused.
        for lo, hi in support.intervals if support and is_traced(support) else ():
            terms = jnp.where((y >= lo) & (y <= hi), terms, -jnp.inf)
        return terms

    def value(self, params: PyTree, y: PyTree, *x: PyTree) -> jax.Array:
        return call(self.loglik, params, y, *x)


def from_distribution(
    fn: Callable[..., Any],
    support: Support | Callable[..., Support] | None = None,
    normalized: bool = True,
) -> Distribution:
    """The model in which a row's `y` is drawn from a NumPyro or Distrax distribution.

    Its expected information is exact if the distribution is scalar, or a batch of scalars, and its
    support is known. Otherwise it is simulated.

    Args:
        fn: `fn(params, x)`, or `fn(params)`, returns the distribution of one row.
        support: In place of the distribution's own, or where that cannot be read.
        normalized: False if `log_prob` drops a constant.
    """
    if not callable(fn) or (hasattr(fn, "log_prob") and not isinstance(fn, type)):
        raise ModelError(
            "from_distribution needs a function that returns a distribution, such as "
            "lambda params, x: dist.Normal(x @ params['beta'], params['sigma'])."
        )
    return Distribution(partial(_loglik, fn), support, partial(_sample, fn), normalized, make=fn)


def _made(fn: Callable[..., Any], params: PyTree, x: tuple[PyTree, ...]) -> Any:
    d = attempt("function for the distribution", signature("fn", "params", x), fn, params, *x)
    if not all(hasattr(d, name) for name in ("log_prob", "sample", "batch_shape", "event_shape")):
        raise ModelError(
            f"The function returned a {type(d).__name__}. Return a NumPyro or Distrax "
            "distribution, or pass a log-likelihood to fj.Model."
        )
    return d


def _loglik(fn: Callable[..., Any], params: PyTree, y: PyTree, *x: PyTree) -> jax.Array:
    d = _made(fn, params, x)
    shape = (*d.batch_shape, *d.event_shape)
    if hasattr(y, "shape") and y.shape != shape and max(y.size, math.prod(shape)) > 1:
        raise ModelError(
            f"The distribution draws shape {shape}, but a row of y has shape {y.shape}. "
            "Return the distribution of one row, with observations on the leading axis of y."
        )
    return jnp.sum(d.log_prob(y))


def _sample(fn: Callable[..., Any], key: jax.Array, params: PyTree, *x: PyTree) -> PyTree:
    d = _made(fn, params, x)
    return d.sample(key) if hasattr(d, "arg_constraints") else d.sample(seed=key)


def _entrywise(d: Any) -> Any:
    """Returns the batch of distributions inside an `Independent`."""
    while type(d).__name__ == "Independent":
        d = d.base_dist if hasattr(d, "base_dist") else d.distribution
    return d


def _names(value: object) -> list[str]:
    return [kind.__name__.lstrip("_") for kind in type(value).__mro__]


def _support_of(d: Any) -> Support | None:
    if "HurdleProbs" in _names(d) and not d.support.is_discrete:
        return (base := _support_of(d.base_dist)) and union(finite([0.0]), base)
    if hasattr(d, "arg_constraints"):
        return _from_constraint(d.support)
    for name in _names(d) if type(d).__module__.startswith("distrax") else ():
        if name in _INTERVALS:
            return interval(*_INTERVALS[name](d))
        if name in _INTEGERS:
            return integers(*_INTEGERS[name](d))
        if name == "MixtureSameFamily":
            support = _support_of(d.components_distribution)
            return None if is_traced(support) else support
    return None


def _from_constraint(constraint: Any) -> Support | None:
    if "Boolean" in _names(constraint):
        return integers(0, 1)
    ends = [getattr(constraint, name, None) for name in ("lower_bound", "upper_bound")]
    if all(end is None for end in ends) and "Real" not in _names(constraint):
        return None
    lo, hi = (far if end is None else end for end, far in zip(ends, _REAL, strict=True))
    return (integers if constraint.is_discrete else interval)(lo, hi)
