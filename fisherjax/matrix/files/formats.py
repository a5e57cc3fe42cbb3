"""Saving and loading, in the format that a file's suffix names."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fisherjax.core.runtime.arrays import is_traced
from fisherjax.matrix.files import cosmology, native, spreadsheet
from fisherjax.matrix.files.text import refusal, write_texts
from fisherjax.matrix.record import Record

_FORMATS: dict[str, tuple[Callable[[Path], Record], Callable[[Record, Path], dict[Path, str]]]] = {
    ".json": (native.read, native.texts),
    ".txt": (cosmology.read_fisher, cosmology.fisher_texts),
    ".dat": (cosmology.read_fisher, cosmology.fisher_texts),
    ".covmat": (cosmology.read_covariance, cosmology.covariance_texts),
    ".csv": (spreadsheet.read, spreadsheet.texts),
}


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        message = (
            "The suffix must be .json, .txt, .dat or .csv for a Fisher matrix, or .covmat for a "
            "covariance."
        )
        raise refusal(path, None, message)
    return path.suffix.lower()


def load(path: str | os.PathLike[str]) -> Record:
    path = Path(path).expanduser()
    return _FORMATS[_suffix(path)][0](path)


def save(F: Record, path: str | os.PathLike[str]) -> None:
    path = Path(path).expanduser()
    suffix = _suffix(path)
    if is_traced((F.matrix, F.at)):
        raise refusal(path, None, "Save a matrix outside jit, vmap and grad.")
    if F.matrix.ndim > 2 and suffix != ".json":
        raise refusal(path, None, "This format holds one matrix. Save a batch as .json.")
    if F.matrix.ndim == 2 and not np.isfinite(np.asarray(F.matrix)).all():
        raise refusal(path, None, "The matrix is not finite: the call that made it has failed.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}. Create it first.")
    write_texts(_FORMATS[suffix][1](F, path))
