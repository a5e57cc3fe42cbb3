"""Responses that are a mean plus Gaussian noise, and what the trace of those two shows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax

from fisherjax.core.engine.problem import Problem
from fisherjax.core.runtime.arrays import PyTree
from fisherjax.information.given import Given
from fisherjax.models.gaussian import Gaussian, as_real
from fisherjax.models.noise import Correlated, Noise, Uncorrelated


class _Outputs(NamedTuple):
    mean: PyTree
    noise: list[PyTree]  # any covariance that is a function, and then what whitens the noise


@dataclass(frozen=True)
class AdditiveNoise:
    model: Gaussian
    given: Given

    def __call__(self, params: PyTree, *x: PyTree) -> tuple[jax.Array, Noise]:
        """Returns one row's mean and noise."""
        return self.model.parts(params, *x)

    @cached_property
    def problem(self) -> Problem:
        def outputs(params: PyTree, _: None, *x: PyTree) -> _Outputs:
            mean, noise = self(params, *x)
            return _Outputs(noise.unmasked(as_real(mean)), jax.tree.leaves(noise)[::-1])

        return self.given.trace_outputs(outputs, self.model.sources)

    @property
    def kind(self) -> Callable[[jax.Array], Noise]:
        return Correlated if self.model.parts.correlated else Uncorrelated

    @property
    def moves(self) -> bool:
        """Whether the parameters reach the noise."""
        traced = self.problem.likelihood
        return self.problem.outputs.noise[0] in traced.program.downstream([traced.theta])

    @property
    def is_informative(self) -> bool:
        """Whether they reach it in another way than through `stop_gradient`."""
        return self.problem.outputs.noise[0] in self.problem.likelihood.active
