"""Scores and Fisher information from any JAX log-likelihood.

Importing this package switches JAX to 64 bits, unless `JAX_ENABLE_X64` is set.
"""

from fisherjax.errors import (
    DataError,
    DerivativeError,
    FisherError,
    MatrixError,
    ModelError,
    ParameterError,
    PrecisionError,
    SingularWarning,
    SizeError,
)
from fisherjax.information.observed import empirical, observed, scores
from fisherjax.matrix.fisher import Fisher
from fisherjax.models.model import Model, joint

__all__ = [
    "DataError",
    "DerivativeError",
    "Fisher",
    "FisherError",
    "MatrixError",
    "Model",
    "ModelError",
    "ParameterError",
    "PrecisionError",
    "SingularWarning",
    "SizeError",
    "empirical",
    "joint",
    "observed",
    "scores",
]
