"""What follows from values and their covariance: errors, Wald intervals and a table."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.inputs.parameters import Layout
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, namespace
from fisherjax.core.runtime.settings import lenient_methods
from fisherjax.errors import InferenceError
from fisherjax.inference.factored import Factored
from fisherjax.inference.summary import Summary, summarise
from fisherjax.matrix.table import data_frame
from fisherjax.models.calling import attempt

if TYPE_CHECKING:
    import pandas as pd


type Transform = Callable[[Any], Any] | None


def quantile(level: float) -> float:
    """Returns how many standard errors a two-sided interval reaches."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InferenceError(f"level must lie between 0 and 1, as 0.95 does, but got {level!r}.")
    return -NormalDist().inv_cdf((1 - level) / 2)


def wald(values: Array, stderr: Array, level: float) -> Array:
    reach = quantile(level) * stderr
    return namespace((values, reach)).stack([values - reach, values + reach], axis=-1)


def mapped(ends: Array, transform: Transform) -> jax.Array:
    """Returns the ends of intervals under a monotone function, with the lower one first."""
    if transform is None:
        return jax.device_put(ends)
    ends = jnp.asarray(
        attempt("transform", "transform(array of ends)", transform, jnp.asarray(ends))
    )
    return jnp.where(ends[..., :1] > ends[..., 1:], ends[..., ::-1], ends)


@lenient_methods
class Estimates(ABC):
    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def _report(self) -> tuple[Array, Array, Sequence[str], Sequence[str]]:
        """Returns the values, their errors or NaN, and the lines above and below their table."""

    def summary(self, level: float = 0.95, transform: Transform = None) -> Summary:
        """A table to print, or to show in a notebook, with Wald tests against 0 and intervals.

        A monotone `transform`, such as `jnp.exp` for hazard ratios, maps the estimates and the
        ends. The tests stay those of the parameters, and the errors are left out.
        """
        columns, heading, notes = self._columns(level, transform)
        ends = {"lower": f"{50 * (1 - level):.4g}%", "upper": f"{50 * (1 + level):.6g}%"}
        columns = {ends.get(name, name): column for name, column in columns.items()}
        for name in ("z", "pvalue"):
            columns[name] = np.array([float(f"{v:.3g}") for v in columns[name]])
        return summarise(heading, self.names, columns, notes)

    def to_pandas(self, level: float = 0.95, transform: Transform = None) -> "pd.DataFrame":
        """The columns of `summary`: estimate, stderr, z, pvalue, lower and upper, by name."""
        return data_frame(self._columns(level, transform)[0], self.names)

    def _columns(
        self, level: float, transform: Transform
    ) -> tuple[dict[str, np.ndarray], Sequence[str], Sequence[str]]:
        if not self._is_single:
            raise InferenceError(
                "A table shows one result, outside jit, vmap and grad. Take an item of a batch "
                "with jax.tree.map(lambda leaf: leaf[i], results)."
            )
        values, stderr, heading, notes = self._report()
        values, stderr = np.asarray(values), np.asarray(stderr)
        z = values / np.where((stderr > 0) & (stderr < np.inf), stderr, np.nan)
        pvalue = np.array([math.erfc(abs(v) / math.sqrt(2)) for v in z])
        lower, upper = np.asarray(mapped(wald(values, stderr, level), transform)).T
        columns = {"estimate": values, "stderr": stderr, "z": z, "pvalue": pvalue}
        if transform is not None:
            columns["estimate"] = np.asarray(mapped(np.stack([values] * 2, -1), transform))[:, 0]
            del columns["stderr"]
            notes = [*notes, "Estimates and intervals are transformed. Tests are of 0 before that."]
        return columns | {"lower": lower, "upper": upper}, heading, notes

    @property
    def _is_single(self) -> bool:
        leaves = jax.tree.leaves(self)
        return not is_traced(leaves) and np.ndim(leaves[0]) == 1

    def __repr__(self) -> str:
        if self._is_single:
            return str(self.summary())
        return f"{type(self).__name__} of {len(self.names):,} quantities, traced or in a batch"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # which is immutable

    def _repr_html_(self) -> str | None:
        return self.summary().html if self._is_single else None


@lenient_methods
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Derived(Estimates):
    """Functions of an estimate, with their covariance by the delta method."""

    _values: Array
    _covariance: Factored
    _layout: Layout = field(metadata={"static": True})
    _label: str = field(metadata={"static": True})

    def __setstate__(self, state: dict[str, Any]) -> None:
        covariance = state["_covariance"]
        if not isinstance(covariance, Factored):  # an older pickle holds the matrix
            covariance = Factored.from_matrix(covariance)
        vars(self).update(state, _covariance=covariance)

    @property
    def names(self) -> list[str]:
        """Of the entries of the function's result: the order of every vector and matrix."""
        return list(self._layout.names)

    @property
    def params(self) -> PyTree:
        """The function's result at the estimate."""
        return self._layout.unravel(self._values)

    def covariance(self) -> jax.Array:
        """In the order of `names`. It is singular if the quantities depend on each other."""
        return jax.device_put(self._covariance.matrix())

    def stderr(self) -> PyTree:
        """Shaped like `params`. It is `inf` for a quantity that the data cannot determine."""
        return self._layout.unravel(self._covariance.stderr())

    def confint(
        self,
        level: float = 0.95,
        method: str = "wald",
        transform: Transform = None,
    ) -> jax.Array:
        """Wald intervals: a row for each of `names`. `transform` maps their ends."""
        if method != "wald":
            raise InferenceError("To profile a derived quantity, make it a parameter of the model.")
        return mapped(wald(self._values, self._covariance.stderr(), level), transform)

    def _report(self) -> tuple[Array, Array, Sequence[str], Sequence[str]]:
        heading = [f"Delta method. Covariance: {self._label}"]
        return self._values, self._covariance.stderr(), heading, []
