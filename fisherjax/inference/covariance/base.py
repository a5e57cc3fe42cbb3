"""What a covariance is: A⁻¹ for a bread A, or A⁻¹ B A⁻¹ if it also has a meat B."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import jax

from fisherjax.core.runtime.arrays import Array
from fisherjax.inference.fitting.task import Task


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sandwich:
    """The (p, p) parts of a covariance, and its label for the summary."""

    label: str = field(metadata={"static": True})
    meat: Array | None = None
    bread: Array | None = None  # None stands for the observed information


class Covariance(ABC):
    """A value of `cov`."""

    uses_hessian: ClassVar[bool] = True
    traces_model: ClassVar[bool] = False  # again, so that it must not have changed since the fit
    allows_dependence: ClassVar[bool] = False  # between the rows

    def suited_to(self, task: Task) -> "Covariance":
        """Returns the covariance to use for `task`, or raises if this one would not be valid."""
        task.problem.require_observations("robust and empirical covariances")
        return self

    @abstractmethod
    def sandwich(self, task: Task, theta: Array) -> Sandwich:
        """Returns its parts at `theta`."""
