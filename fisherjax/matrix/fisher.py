"""A Fisher matrix with named parameters."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.core.inputs.names import by_name, selected
from fisherjax.core.inputs.parameters import Layout, Subset
from fisherjax.core.linalg.inverse import Doubt, Inverse
from fisherjax.core.linalg.onset import onset_at_zero
from fisherjax.core.linalg.reduction import Reduced, marginalised, transformed
from fisherjax.core.runtime.arrays import (
    Array,
    PyTree,
    frozen,
    is_traced,
    namespace,
    nan_unless,
    on_host,
)
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.core.runtime.settings import lenient_methods
from fisherjax.errors import MatrixError, ParameterError, listing
from fisherjax.matrix import planning
from fisherjax.matrix.defects import directions, warn_if_singular
from fisherjax.matrix.delta import jacobian_at
from fisherjax.matrix.fiducial import Fiducial
from fisherjax.matrix.files import formats
from fisherjax.matrix.record import Record, added, described, from_covariance, multiplied, recorded
from fisherjax.matrix.table import data_frame

if TYPE_CHECKING:
    import pandas as pd

Children = tuple[jax.Array, Fiducial, jax.Array | None, Doubt]


@lenient_methods
@jax.tree_util.register_pytree_node_class
class Fisher:
    """An information matrix, summed over observations, with the names of its parameters.

    It is an immutable pytree, and its methods map over any leading batch axes.

    Args:
        matrix: Symmetric, with shape (..., p, p).
        names: One for each row. They alone fix the order.
        params: The values at which it was evaluated: in the order of `names`, or by name in a dict
            that may leave some out.
        labels: By name, LaTeX for plots and for `.paramnames`.
        dtype: `jnp.float32` opts in to single precision.
    """

    _matrix: jax.Array
    _at: Fiducial
    _mc_error: jax.Array | None
    _rounding: float
    _doubt: Doubt
    __pandas_priority__ = 5000
    __array_ufunc__ = None  # so that NumPy leaves `np.float64(2) * F` to us

    def __new__(
        cls,
        matrix: Any,
        names: Sequence[str],
        params: PyTree = None,
        *,
        labels: Mapping[str, str] | None = None,
        dtype: DTypeLike | None = None,
    ) -> "Fisher":
        return assembled(*recorded(matrix, names, params, labels, dtype))

    @classmethod
    def from_covariance(
        cls, covariance: Any, names: Sequence[str], params: PyTree = None, **options: Any
    ) -> "Fisher":
        """The information of a correlated prior, or of a chain. The arguments are the class's."""
        return assembled(*from_covariance(recorded(covariance, names, params, **options)))

    def tree_flatten(self) -> tuple[Children, float]:
        return (self._matrix, self._at, self._mc_error, self._doubt), self._rounding

    @classmethod
    def tree_unflatten(cls, rounding: float, children: Children) -> "Fisher":
        fisher = object.__new__(cls)
        matrix, at, mc_error, *rest = children
        (doubt,) = rest or [Doubt.none(matrix)]  # an older pickle has none
        vars(fisher).update(
            _matrix=matrix, _at=at, _mc_error=mc_error, _rounding=rounding, _doubt=doubt
        )
        return fisher

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # which is immutable

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Fisher is immutable. Make a new one with fj.Fisher.")

    @property
    def _record(self) -> Record:
        return Record(self._matrix, self._at, self._rounding, self._mc_error, self._doubt)

    def _with(self, **changes: Any) -> "Fisher":
        return assembled(*self._record._replace(**changes))

    @property
    def matrix(self) -> jax.Array:
        """The information, with rows and columns in the order of `names`."""
        return self._matrix

    @property
    def names(self) -> list[str]:
        """One for each row of `matrix`."""
        return list(self._at.names)

    @property
    def params(self) -> PyTree:
        """Where the matrix was evaluated. Once names are dropped or merged, a flat dict by name."""
        return self._at.params

    @property
    def labels(self) -> dict[str, str]:
        """LaTeX for those of `names` that have any."""
        return self._at.latex

    @property
    def mc_error(self) -> jax.Array | None:
        """The standard error of each entry of `matrix` if it was simulated, and otherwise None.

        The errors of a sum are added, which bounds them even if both terms used one key.
        """
        return self._mc_error

    def covariance(self) -> jax.Array:
        """The inverse: the Cramér–Rao bound.

        A parameter that the data cannot determine has variance `inf` and covariances NaN. The other
        entries are right, and a direct call warns.

        Raises:
            MatrixError: If the matrix is indefinite. Under `jit` or `vmap` the result is NaN.
        """
        return jax.device_put(self._inverse().covariance())

    def stderr(self) -> PyTree:
        """The square roots of the diagonal of `covariance`, shaped like `params`."""
        return self._at.shaped(self._inverse().stderr())

    def correlation(self) -> jax.Array:
        """`covariance` scaled to a unit diagonal, with NaN for undetermined parameters."""
        return jax.device_put(self._inverse().correlation())

    def degeneracies(self) -> list[Any]:
        """The directions along which the parameters can move without the data noticing.

        Each is a dict from names to steps: `{"a": 1, "b": -1}` says that only a + b is known. The
        list is empty at full rank. A batch gives one list for each matrix, or None if it is NaN.
        """
        if is_traced(self._matrix):
            raise MatrixError(
                "degeneracies() returns a list whose length depends on the values. Call it outside "
                "jit, vmap and grad; inside them, stderr() is inf for undetermined parameters."
            )
        return directions(self._at.names, self._record.inverse())

    def with_prior(self, stderr: Mapping[str, Any]) -> "Fisher":
        """With independent Gaussian priors, as standard deviations by name. `inf` adds none."""
        p, dtype = len(self._at.names), self._matrix.dtype
        sigma, _ = by_name("with_prior", stderr, self._at.names, np.full(p, np.inf, dtype))
        if not is_traced(sigma) and not (sigma > 0).all():
            raise ParameterError(
                "A prior needs a deviation above 0. To hold a parameter, use .fix."
            )
        prior = nan_unless((sigma > 0).all(), np.eye(p, dtype=dtype) * sigma**-2)
        return self._with(matrix=on_host(self._matrix) + prior)

    def marginal(self, names: str | Sequence[str]) -> "Fisher":
        """The information on these parameters, in this order, when the others are unknown."""
        if not len(index := selected(names, self._at.names)):
            raise ParameterError("marginal needs one or more names: those to keep.")
        found = marginalised(*self._on_host, tuple(index.tolist()), self._rounding)
        return self._reduced(found, self._at.keeping(index, marginalising=True))

    def fix(self, names: str | Sequence[str]) -> "Fisher":
        """The information on the other parameters, when these are known."""
        index = np.setdiff1d(np.arange(len(self._at.names)), selected(names, self._at.names))
        if not len(index):
            raise ParameterError("fix would leave no parameter. Name only those to hold.")
        matrix, error = jax.tree.map(
            lambda M: on_host(M)[..., index[:, None], index], (self._matrix, self._mc_error)
        )
        doubt = jax.tree.map(lambda v: on_host(v)[..., index], self._doubt)
        at = self._at.keeping(index, marginalising=False)
        return assembled(matrix, at, self._rounding, error, doubt)

    def transform(self, fn: Callable[[PyTree], PyTree]) -> "Fisher":
        """The information on `fn(params)`, a pytree of independent quantities.

        `fn` sees the original pytree, with the fixed values filled in. If it returns fewer numbers
        than there are parameters, the rest are marginalised.
        """
        values, J, layout = jacobian_at(fn, self._at)
        found = None
        if J.shape[-2] <= J.shape[-1]:
            found = transformed(*self._on_host, J, self._rounding)
        # In a batch or a trace, NaN marks the quantities that are not independent.
        is_direct = found and not is_traced(found) and not found.independent.ndim
        if not found or (is_direct and not found.independent):
            raise MatrixError(
                f"The quantities {listing(layout.names)} are not independent functions of the "
                f"{J.shape[-1]} parameters, so they have no Fisher matrix. Transform to fewer at a "
                "time, and leave out any that is constant."
            )
        at = Fiducial(values, layout.names, layout=layout, order=layout.names)
        return self._reduced(found, at)

    @property
    def _on_host(self) -> tuple[Array, Doubt]:
        return jax.tree.map(on_host, (self._matrix, self._doubt))

    @with_full_products
    def _reduced(self, found: Reduced, at: Fiducial) -> "Fisher":
        if not is_traced(found) and not np.isfinite(found.matrix).all():
            self._record.inverse()  # which says why
        W, error = abs(frozen(found.steps)), self._mc_error
        error = None if error is None else W.mT @ error @ W
        return assembled(found.matrix, at, self._rounding, error, found.doubt)

    def rename(self, mapping: Mapping[str, str]) -> "Fisher":
        """The same matrix, with new names for old ones."""
        return self._with(at=self._at.renamed(mapping))

    def with_labels(self, labels: Mapping[str, str]) -> "Fisher":
        """The same matrix, with LaTeX by name, for plots and for `.paramnames`."""
        return self._with(at=self._at.labelled(labels))

    def at(self, values: PyTree) -> "Fisher":
        """The same matrix, at other values: some by name, or all in the shape of `params`."""
        return self._with(at=self._at.moved(values, self._matrix.shape[:-2]))

    def figure_of_merit(self, names: str | Sequence[str] | None = None) -> jax.Array:
        """1 / sqrt(det) of the marginal covariance of `names`, or of all. It is 0 if singular."""
        F = self if names is None else self.marginal(names)
        return jax.device_put(planning.figure_of_merit(on_host(F._matrix), F._inverse()))

    def power(self, null: Mapping[str, Any] | Callable[..., Any], alpha: float = 0.05) -> jax.Array:
        """The chance that a two-sided Wald test rejects the null, if `params` is the truth.

        Args:
            null: Values by name, or a function of the parameters that is zero under the null.
            alpha: The level of the test.
        """
        return jax.device_put(planning.power(*self._noncentrality(null), alpha))

    def sample_size(
        self,
        stderr: Mapping[str, Any] | None = None,
        *,
        null: Mapping[str, Any] | Callable[..., Any] | None = None,
        power: float = 0.8,
        alpha: float = 0.05,
    ) -> jax.Array:
        """How many times this experiment it takes, unrounded, to reach one of two kinds of goal.

        Args:
            stderr: By name, errors that must all be reached.
            null: Or a null to reject, as in `Fisher.power`.
            power: The chance of rejecting it.
            alpha: The level of the test.
        """
        if (stderr is None) == (null is None) or (stderr is not None and not len(stderr)):
            raise ParameterError("Pass one goal: stderr={name: error}, or null={name: value}.")
        if null is not None:
            return jax.device_put(planning.for_power(*self._noncentrality(null), power, alpha))
        names = self._at.names
        goals, named = by_name("stderr", stderr, names, np.ones(len(names), self._matrix.dtype))
        errors = self.marginal(list(compress(names, named)))._inverse().stderr()
        return jax.device_put(planning.for_errors(errors, goals[named]))

    def _noncentrality(self, null: Mapping[str, Any] | Callable[..., Any]) -> tuple[Array, int]:
        """Returns the noncentrality of the Wald statistic, and its degrees of freedom."""
        values: Array | float = 0
        if callable(null):
            F = self.transform(null)
        else:
            names = self._at.names
            vector, named = by_name("null", null, names, np.zeros(len(names), self._matrix.dtype))
            F, values = self.marginal(list(compress(names, named))), vector[named]
        inverse = F._record.inverse()
        return planning.noncentrality(on_host(F._matrix), inverse, F._at, values), len(F._at.names)

    def to_pandas(self) -> "pd.DataFrame":
        """The matrix, with `names` on both axes."""
        if is_traced(self) or self._matrix.ndim > 2:
            raise MatrixError("A data frame holds one matrix, outside jit, vmap and grad.")
        return data_frame(np.array(self._matrix), self.names, self.names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `fj.load` reads, in the format of its suffix. Only `.json` holds all.

        An existing file is replaced in one step, or not at all.
        """
        formats.save(self._record, path)

    def _inverse(self) -> Inverse:
        warn_if_singular(self._at.names, inverse := self._record.inverse())
        return inverse

    def __add__(self, other: "Fisher | int") -> "Fisher":
        """The information of two independent experiments, aligned by name over the union."""
        if isinstance(other, int) and other == 0:  # how `sum` starts
            return self
        if isinstance(other, np.ndarray | jax.Array):
            raise MatrixError(
                "Sums are aligned by name. Wrap the array in fj.Fisher(matrix, names)."
            )
        if not isinstance(other, Fisher):
            return NotImplemented
        return assembled(*added(self._record, other._record))

    __radd__ = __add__

    def __mul__(self, n: Any) -> "Fisher":
        """The information of `n` such experiments. An array of `n` runs over the batch axes."""
        real_array = isinstance(n, np.ndarray | jax.Array) and not jnp.iscomplexobj(n)
        if not (real_array or isinstance(n, Real)):
            return NotImplemented
        return assembled(*multiplied(self._record, n))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        names = self._at.names
        title = f"Fisher matrix of {len(names):,} parameter{'s' * (len(names) > 1)}"
        if not isinstance(self._matrix, jax.Array | np.ndarray) or is_traced(self):
            return f"{title}: {listing(names)}"
        if self._matrix.ndim != 2:
            return f"{title}, in a batch of shape {self._matrix.shape[:-2]}: {listing(names)}"
        return f"{title}\n{described(self._record)}"


def load(path: str | os.PathLike[str]) -> Fisher:
    """The `Fisher` in a file of up to 256 MB.

    Args:
        path: Ending in `.json` (our own), `.txt` or `.dat` (CosmicFish or Euclid, with any
            `.paramnames` beside it), `.covmat` (a CosmoMC, Cobaya or MontePython covariance) or
            `.csv` (a labelled matrix).

    Raises:
        FileError: If the contents are not such a matrix. It names the line and the cause.
    """
    return assembled(*formats.load(path))


def require_prior(prior: object) -> Fisher:
    if not isinstance(prior, Fisher):
        raise MatrixError(
            "prior must be a Fisher matrix, such as Fisher.from_covariance(cov, names)."
        )
    return prior


def evaluated_at(
    matrix: Array,
    theta: Array,
    layout: Layout | Subset,
    mc_error: jax.Array | None = None,
    weights: Any = None,
) -> Fisher:
    """Returns the `Fisher` of a matrix that is known to be symmetric, and a sum with `weights`."""
    whole = layout.whole if isinstance(layout, Subset) else layout
    at = Fiducial(theta, whole.names, layout=whole.untraced(), order=whole.names)
    if isinstance(layout, Subset):
        at = replace(at, values=layout.filled(theta))
        at = at.keeping(np.flatnonzero(layout.free), marginalising=False)
    doubt = Doubt.none(matrix)._replace(onset=onset_at_zero(weights, matrix.dtype).sum())
    return assembled(matrix, at, float(np.finfo(matrix.dtype).eps), mc_error, doubt)


def assembled(
    matrix: Any, at: Fiducial, rounding: float, mc_error: Any = None, doubt: Doubt | None = None
) -> Fisher:
    """Returns a `Fisher` whose leaves share their batch axes, for `vmap` and indexing."""
    shape = (*matrix.shape[:-2], len(at.all_names))
    values = namespace(at.values).broadcast_to(at.values, shape)
    doubt = jax.tree.map(
        lambda v: namespace(v).broadcast_to(v, matrix.shape[:-1]).astype(matrix.dtype),
        doubt or Doubt.none(matrix),
    )
    matrix, values, mc_error, doubt = jax.device_put((matrix, values, mc_error, doubt))
    return Fisher.tree_unflatten(rounding, (matrix, replace(at, values=values), mc_error, doubt))
