"""Scores and Fisher information from any JAX log-likelihood.

Importing this package switches JAX to 64 bits, unless `JAX_ENABLE_X64` is set.
"""

from importlib import import_module
from types import ModuleType

from fisherjax import design, geometry, support
from fisherjax.batching import batch, failed
from fisherjax.core.inputs.streams import stream
from fisherjax.errors import (
    DataError,
    DerivativeError,
    DesignError,
    DivergenceWarning,
    FileError,
    FisherError,
    FitError,
    InferenceError,
    MatrixError,
    ModelError,
    ParameterError,
    PrecisionError,
    RegularityError,
    SingularWarning,
    SizeError,
)
from fisherjax.inference.covariance.clusters import cluster
from fisherjax.inference.covariance.newey_west import hac
from fisherjax.inference.estimates import Derived
from fisherjax.inference.fit import fit
from fisherjax.inference.hypotheses import ChiSquared, lr_test, score_test, wald_test
from fisherjax.inference.result import Fit
from fisherjax.inference.white import information_test
from fisherjax.information.expected import expected
from fisherjax.information.observed import empirical, observed, scores
from fisherjax.matrix.fisher import Fisher, load
from fisherjax.models.distribution import from_distribution
from fisherjax.models.gaussian import gaussian
from fisherjax.models.model import Model, joint
from fisherjax.operators.building import operator
from fisherjax.operators.natural import natural_gradient
from fisherjax.operators.operator import Operator
from fisherjax.pickles import _restore as _restore
from fisherjax.validity.bias import bias
from fisherjax.validity.calibration import Calibration, calibrate
from fisherjax.validity.check import Check, check
from fisherjax.validity.linearity import Linearity, linearity

__all__ = [
    "Calibration",
    "Check",
    "ChiSquared",
    "DataError",
    "DerivativeError",
    "Derived",
    "DesignError",
    "DivergenceWarning",
    "FileError",
    "Fisher",
    "FisherError",
    "Fit",
    "FitError",
    "InferenceError",
    "Linearity",
    "MatrixError",
    "Model",
    "ModelError",
    "Operator",
    "ParameterError",
    "PrecisionError",
    "RegularityError",
    "SingularWarning",
    "SizeError",
    "batch",
    "bias",
    "calibrate",
    "check",
    "cluster",
    "design",
    "empirical",
    "expected",
    "failed",
    "fit",
    "from_distribution",
    "gaussian",
    "geometry",
    "hac",
    "information_test",
    "joint",
    "linearity",
    "load",
    "lr_test",
    "natural_gradient",
    "observed",
    "operator",
    "score_test",
    "scores",
    "stream",
    "support",
    "wald_test",
]


def __getattr__(name: str) -> ModuleType:
    if name != "plot":  # which imports Matplotlib, and so only on first use
        raise AttributeError(f"module 'fisherjax' has no attribute {name!r}")
    return import_module("fisherjax.plot")
