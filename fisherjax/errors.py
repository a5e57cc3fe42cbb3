"""What fisherjax raises. Every message names a cause and a remedy."""

import inspect
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_PACKAGE = Path(__file__).parent


class FisherError(Exception):
    """A result was refused. `rows` holds the positions of the rows at fault, if there are any."""

    def __init__(self, message: str, rows: ArrayLike = ()) -> None:
        super().__init__(message)
        self.rows = np.asarray(rows, dtype=int)


class DataError(FisherError):
    """The responses, covariates or weights cannot be used."""


class ParameterError(FisherError):
    """The parameters, their names or their values cannot be used."""


class ModelError(FisherError):
    """The function cannot be traced, or does not return a finite log-likelihood."""


class RegularityError(ModelError):
    """The model is not a density on its support, or has no finite expected information."""


class DerivativeError(FisherError):
    """A derivative is missing, not finite, or not the slope of the function."""


class MatrixError(FisherError):
    """The matrix is not one for which the question has an answer."""


class FitError(FisherError):
    """No maximum was found. `params` holds the last iterate, and `loglik` the value there."""

    def __init__(
        self, message: str, rows: ArrayLike = (), params: Any = None, loglik: float = np.nan
    ) -> None:
        super().__init__(message, rows)
        self.params, self.loglik = params, loglik


class InferenceError(FisherError):
    """This covariance, interval or test would not be valid for this fit."""


class DesignError(FisherError):
    """No design can meet the request, or the request does not describe one."""


class FileError(FisherError):
    """A file does not hold a matrix in its format, or the format cannot hold this matrix."""


class PrecisionError(FisherError):
    """The requested floating-point type is not available."""


class SizeError(FisherError):
    """The result would not fit in memory."""


class SingularWarning(UserWarning):
    """The data cannot determine some combination of the parameters."""


class DivergenceWarning(SingularWarning):
    """Some estimates run to infinity. The others are those at that limit."""


def warn(message: str, kind: type[Warning]) -> None:
    """Warns on behalf of the first caller outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame and _PACKAGE in Path(frame.f_code.co_filename).parents:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, kind, stacklevel=level)


def missing_extra(feature: str, package: str, extra: str) -> ImportError:
    return ImportError(
        f"{feature} needs the {extra} extra: run pip install {package}, or in a clone of "
        f'fisherjax, pip install ".[{extra}]".'
    )


def only_a_total(purpose: str) -> ModelError:
    return ModelError(
        f"This joint model returns only a total, but {purpose} need one term for each observation. "
        "Return the vector of contributions in place of its sum."
    )


def listing(items: Sequence[object] | np.ndarray, most: int = 6) -> str:
    """Returns the first few items, and a count of the rest."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def name_rows(rows: np.ndarray, noun: str = "row") -> str:
    """Returns positions as a phrase: `row 3`, or `rows 3, 8`."""
    return f"{noun}{'s' if len(rows) > 1 else ''} {listing(rows)}"


def is_own_assertion(error: Exception) -> bool:
    """Whether `error` is a failed `assert` of this package, which no handler may hide."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    # JAX drops its own frames, so one of ours may come last for an assertion of JAX's.
    return _PACKAGE in Path(last.filename).parents and (last.line or "").startswith("assert ")
