"""Scores and Fisher information from any JAX log-likelihood.

Importing this package switches JAX to 64 bits, unless `JAX_ENABLE_X64` is set.
"""

from fisherjax import support
from fisherjax.errors import (
    DataError,
    DerivativeError,
    FisherError,
    MatrixError,
    ModelError,
    ParameterError,
    PrecisionError,
    RegularityError,
    SingularWarning,
    SizeError,
)
from fisherjax.information.expected import expected
from fisherjax.information.observed import empirical, observed, scores
from fisherjax.matrix.fisher import Fisher
from fisherjax.models.distribution import from_distribution
from fisherjax.models.gaussian import gaussian
from fisherjax.models.model import Model, joint
from fisherjax.validity.check import Check, check

__all__ = [
    "Check",
    "DataError",
    "DerivativeError",
    "Fisher",
    "FisherError",
    "MatrixError",
    "Model",
    "ModelError",
    "ParameterError",
    "PrecisionError",
    "RegularityError",
    "SingularWarning",
    "SizeError",
    "check",
    "empirical",
    "expected",
    "from_distribution",
    "gaussian",
    "joint",
    "observed",
    "scores",
    "support",
]
