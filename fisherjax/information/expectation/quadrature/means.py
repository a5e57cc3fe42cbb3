"""Expectations of other functions than the squared score, by the same integrator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.information.expectation.quadrature.integral import integral
from fisherjax.information.expectation.quadrature.integrand import bind_support
from fisherjax.information.given import gather
from fisherjax.models.model import Model


@dataclass(frozen=True)
class Tilt(Model):
    """A density whose log is moved by `params[0]`, and by `params[1]` in some way of its own."""

    owners: tuple[Callable[..., Any], ...] = ()

    @property
    def sources(self) -> tuple[Any, ...]:
        return self.owners


def mean_scores(tilt: Tilt, at: Any, x: PyTree, weights: Any) -> jax.Array:
    """Σ E[the score in `params[1]`], at `(0, at)`. It is the information between that and 1."""
    bound = bind_support(tilt, gather(tilt, (0.0, at), None, x, weights, None))
    assert bound is not None
    return integral(bound[0], replace(bound[1], centred=False), look_nearby=False)[0, 1:]
