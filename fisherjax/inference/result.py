"""The result of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import jax
import numpy as np

from fisherjax.core.inputs.names import selected
from fisherjax.core.inputs.parameters import Layout, Subset
from fisherjax.core.linalg.inverse import Doubt, Inverse, diagonal, invert
from fisherjax.core.linalg.onset import nan_along, onset_at_zero
from fisherjax.core.runtime.arrays import Array, PyTree, is_traced, namespace, nan_unless
from fisherjax.core.runtime.precision import with_full_products
from fisherjax.core.runtime.settings import lenient_methods
from fisherjax.errors import FisherError, InferenceError, MatrixError, listing
from fisherjax.inference.covariance.base import Covariance
from fisherjax.inference.covariance.independent import Cov, as_covariance
from fisherjax.inference.dependence import has_lost_slope, is_centred, slopes_inside
from fisherjax.inference.estimates import Derived, Estimates, Transform, mapped, wald
from fisherjax.inference.factored import Factored
from fisherjax.inference.fitting.divergence import divergence_note, without_directions
from fisherjax.inference.fitting.solution import Solution
from fisherjax.inference.numbers import Numbers  # where a pickle of 0.2.0 looks for it too
from fisherjax.inference.profile import profile_intervals
from fisherjax.matrix.defects import directions, require_covariance, warn_if_singular
from fisherjax.matrix.delta import linearise
from fisherjax.matrix.fisher import Fisher, evaluated_at
from fisherjax.matrix.table import singular_note

_OBSERVED = as_covariance("observed")


@dataclass(frozen=True)
class About:
    layout: Layout
    free: tuple[bool, ...]
    has_prior: bool
    sampled: bool  # whether there are sampling weights
    label: str = ""
    dependent: bool = False  # whether the covariance allows for dependent rows


@lenient_methods
@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimates):
    """An estimate and its covariance, from `fj.fit`.

    It is an immutable pytree, and its methods map over leading batch axes. What crosses `jit` or
    `vmap`, or is pickled, keeps its numbers, but not the model and the data that `with_cov`,
    profile intervals, and the score and information tests need.
    """

    _numbers: Numbers
    _about: About
    _solution: Solution | None = None
    _cov: Covariance = _OBSERVED

    def tree_flatten(self) -> tuple[tuple[Numbers], About]:
        return (self._numbers,), self._about

    @classmethod
    def tree_unflatten(cls, about: About, children: tuple[Numbers]) -> "Fit":
        return cls(*children, about)

    @property
    def params(self) -> PyTree:
        """The estimate, shaped like the start, with the fixed values in their places."""
        return self._about.layout.unravel(self._numbers.values)

    @property
    def names(self) -> list[str]:
        """Of the parameters that are not fixed: the order of every vector and matrix."""
        return list(compress(self._about.layout.names, self._about.free))

    @property
    def loglik(self) -> jax.Array:
        """At the estimate, without the prior."""
        return jax.device_put(self._numbers.loglik)

    @property
    def nobs(self) -> jax.Array:
        """The number of observations, with their frequency weights."""
        return jax.device_put(self._numbers.count)

    @property
    def aic(self) -> jax.Array:
        """It counts the rank, so a redundant parameter is free. NaN with sampling weights."""
        return jax.device_put(self._criteria()[0])

    @property
    def bic(self) -> jax.Array:
        """As `aic`, with log `nobs` for each parameter. NaN for a single row."""
        return jax.device_put(self._criteria()[1])

    @property
    def converged(self) -> Any:
        """False where a fit under a transformation failed. A direct call raises instead."""
        converged = self._numbers.converged
        return bool(converged) if self._is_single else converged

    @property
    def at_bound(self) -> list[Any]:
        """The names of the estimates that lie on a bound. A batch gives a list for each fit."""
        return self._named("at_bound", self._numbers.on_bound)

    @property
    def diverged(self) -> list[Any]:
        """The names of the estimates that run to infinity. `params` holds their last iterates."""
        return self._named("diverged", self._numbers.diverged)

    @property
    @with_full_products
    def fisher(self) -> Fisher:
        """The inverse of `covariance()`, so that planning from it respects clusters and priors."""
        numbers, about = self._numbers, self._about
        inside, matrix = self._require_interior("A Fisher matrix"), numbers.bread
        inverse = self._inverse(warn=False)
        if numbers.meat is not None:
            matrix, meat = (
                self._numbers.without_held(matrix, 1),
                invert(self._numbers.without_held(numbers.meat, 1)),
            )
            enough = meat.rank >= inverse.rank
            if self._is_single and (meat.indefinite or not enough):
                raise MatrixError(
                    f"This covariance ({about.label}) is singular or indefinite, so it is the "
                    "inverse of no Fisher matrix. That takes more groups than parameters."
                )
            matrix = nan_unless(enough[..., None, None], matrix @ meat.generalised @ matrix)
        if numbers.directions is not None:
            matrix = without_directions(self._numbers.without_held(matrix, 0), numbers.directions)
        matrix = nan_unless(
            inside[..., None, None], nan_along(inverse.rise, (matrix + matrix.mT) / 2)
        )
        return evaluated_at(matrix, self._theta, Subset(about.layout, self._free, numbers.values))

    def covariance(self) -> jax.Array:
        """In the order of `names`, and of the kind that `cov` chose.

        A parameter that diverges, or that the data cannot determine, has variance `inf`. One on a
        bound has NaN, and the others are as if it were fixed there. So has a cluster's own effect,
        under clustering.
        """
        return jax.device_put(self._covariance().matrix())

    def stderr(self) -> PyTree:
        """The square roots of the diagonal of `covariance`, shaped like `params`: 0 if fixed."""
        stderr = self._covariance().stderr()
        xp, index = namespace(stderr), np.cumsum(self._free) * self._free
        padded = xp.concatenate([xp.zeros((*stderr.shape[:-1], 1), stderr.dtype), stderr], axis=-1)
        return self._about.layout.unravel(padded[..., index])

    def confint(
        self,
        level: float = 0.95,
        method: str = "wald",
        transform: Transform = None,
        *,
        names: str | Sequence[str] | None = None,
        progress: bool | None = None,
    ) -> jax.Array:
        """Confidence intervals: a row with the lower and the upper end for each parameter.

        Args:
            level: Their coverage.
            method: `"wald"`, or `"profile"` to invert the likelihood-ratio test. A profile interval
                stops at a bound, and is infinite on a side where the likelihood stays high.
            transform: A monotone function of the ends, such as `jnp.exp` for hazard ratios.
            names: Only these parameters, in this order.
            progress: As in `fj.fit`.
        """
        index = selected(self.names if names is None else names, self.names)
        if method == "profile":
            self._require_likelihood("A profile interval")
            solution = self._solved("A profile interval")
            return mapped(profile_intervals(solution, index, level, progress), transform)
        if method != "wald":
            raise InferenceError(f"method must be 'wald' or 'profile', but got {method!r}.")
        remedy = " Use method='profile', or ask for the others with names=."
        self._require_interior(
            "A Wald interval", np.isin(np.arange(len(self.names)), index), remedy
        )
        ends = wald(self._theta, self._covariance().stderr(), level)
        return mapped(ends[..., index, :], transform)

    def derived(self, fn: Callable[..., Any]) -> Derived:
        """The pytree `fn(params)`, with errors by the delta method. They may be dependent."""
        values, J, layout, depends = self._linearised(fn)
        self._require_interior("The delta method", depends.any(axis=-2))
        return Derived(values, self._covariance(J, depends=depends), layout, self._about.label)

    def with_cov(self, cov: Cov) -> "Fit":
        """The same estimate with another covariance: any `cov` that `fj.fit` takes."""
        cov = as_covariance(cov)
        solution = self._solved("with_cov", model_too=cov.traces_model)
        return with_covariance(self._numbers, self._about, solution, cov.suited_to(solution.task))

    @property
    def _free(self) -> np.ndarray:
        return np.array(self._about.free)

    @property
    def _theta(self) -> Array:
        values = self._numbers.values
        return namespace(values).asarray(values)[..., np.flatnonzero(self._free)]

    def _named(self, member: str, flags: Array) -> list[Any]:
        if is_traced(flags):
            raise InferenceError(
                f"{member} is a list of names: read it outside jit, vmap and grad."
            )

        def listed(flags: np.ndarray) -> list[Any]:
            return list(compress(self.names, flags) if flags.ndim == 1 else map(listed, flags))

        return listed(np.asarray(flags))

    def _linearised(self, fn: Callable[..., PyTree]) -> tuple[Array, Array, Layout, Array]:
        """Returns the values of `fn`, its Jacobian and layout, and on what each value depends."""
        numbers, layout = self._numbers, self._about.layout
        values, J, own = linearise(fn, layout, self._free, numbers.values)
        extreme = numbers.on_bound | numbers.diverged
        is_known = (diagonal(numbers.curvature) > 0) & ~extreme
        centred = is_known & is_centred(self._theta, numbers.curvature)
        if not is_traced((extreme, centred)) and not (extreme | centred).any():
            return values, J, own, J != 0
        inside = slopes_inside(
            fn, layout, self._free, numbers.values, extreme | centred, numbers.bounds
        )
        level = centred & has_lost_slope(J, inside)
        if self._is_single and not is_traced(level) and level.any():
            raise InferenceError(
                f"The delta method is not valid here: the estimate of "
                f"{listing([*compress(self.names, level)])} is 0, where this function has no slope "
                "in it, as a variance has none in its deviation. Use a profile interval."
            )
        J = nan_unless(~level.any(axis=-1)[..., None, None], J)
        return values, J, own, (J != 0) | ((inside != 0) & extreme[..., None, :])

    @property
    def _local(self) -> Array:
        return self._numbers.local(self._about.dependent)

    def _criteria(self) -> tuple[Array, Array]:
        """Returns AIC and BIC."""
        rank, count = self._numbers.rank, self._numbers.count
        deviance = nan_unless(not self._about.sampled, -2 * self._numbers.loglik)
        bic = namespace(count).log(count) * rank + deviance
        return 2 * rank + deviance, nan_unless(count != 1, bic)

    def _inverse(self, warn: bool = True) -> Inverse:
        """Returns the inverse of the bread."""
        if self._solution and self._solution.refusal and self._cov.uses_hessian:
            raise self._solution.refusal
        bread, onset = self._numbers.without_held(self._numbers.bread, 1), self._numbers.onset
        doubt = Doubt.none(bread)._replace(onset=onset[..., None]) if is_traced(onset) else None
        inverse = invert(bread, None, doubt)
        require_covariance(self.names, inverse)
        if warn:
            warn_if_singular(self.names, inverse)
        return inverse

    def _covariance(
        self, J: Array | None = None, depends: Array | None = None, inverse: Inverse | None = None
    ) -> Factored:
        """Returns that of the free parameters, or of functions of them with the Jacobian `J`."""
        inverse = inverse or self._inverse(warn=J is None)
        V, negative = self._numbers.covariance(inverse, self._local, J, depends)
        if self._is_single and not is_traced(V) and negative.any():
            raise MatrixError(
                f"This covariance ({self._about.label}) gives a variance of 0 or less. Usual "
                "causes are a parameter for each cluster or for a single row, and clustering in "
                "several ways with few groups. Use another cov."
            )
        return V

    def _solved(self, purpose: str, model_too: bool = False) -> Solution:
        if self._solution is None:
            raise InferenceError(
                f"{purpose} needs the model and the data, and a result that has crossed jit or "
                "vmap, or was pickled, holds only numbers. Call it where the fit is made."
            )
        self._solution.require_unchanged(model_too)
        return self._solution

    def _require_interior(self, purpose: str, among: Array | bool = True, remedy: str = "") -> Any:
        """Whether none of these estimates is on a bound. For one direct result, it must be so."""
        held = self._numbers.on_bound & among
        if self._is_single and not is_traced(held) and held.any():
            raise InferenceError(
                f"{purpose} is not valid here: the estimate of "
                f"{listing([*compress(self.names, held)])} is on a bound, where it is not normally "
                f"distributed.{remedy} To treat it as known, pass it in fixed."
            )
        return ~held.any(axis=-1)

    def _require_likelihood(self, purpose: str) -> None:
        """Refuses a robust covariance, which differences of the log-likelihood would ignore."""
        if self._numbers.meat is not None:
            trust = (
                "" if self._about.sampled else " If the model is right, use .with_cov('observed')."
            )
            raise InferenceError(
                f"{purpose} takes the rows as independent draws from the model, and would ignore "
                f"this fit's robust covariance: {self._about.label}. Use Wald intervals, and Wald "
                f"or score tests.{trust}"
            )

    def _report(self) -> tuple[Array, Array, Sequence[str], Sequence[str]]:
        about, numbers, p = self._about, self._numbers, len(self.names)
        kind = "Maximum a posteriori" if about.has_prior else "Maximum-likelihood"
        figures = zip(("AIC", "BIC"), self._criteria(), strict=True)
        criteria = "".join(f", {name} {v:.8g}" for name, v in figures if not np.isnan(float(v)))
        heading = [
            f"{kind} fit of {p:,} parameter{'s' * (p != 1)} to {numbers.count:,.12g} observations",
            f"Log-likelihood {numbers.loglik:.8g}{criteria}",
            f"Covariance: {about.label}{', with the prior' * about.has_prior}",
        ]
        notes = list(self._solution.notes) if self._solution else []
        fixed = zip(about.layout.names, np.asarray(numbers.values), about.free, strict=True)
        if held := [f"{name} = {value:.6g}" for name, value, free in fixed if not free]:
            notes.append(f"Fixed: {listing(held, 20)}.")
        if self.at_bound:
            notes.append(
                f"On a bound: {listing(self.at_bound, 20)}. The other errors take it as fixed."
            )
        if self.diverged:
            notes.append(divergence_note(self.names, self._numbers.diverged))
        if local := [*compress(self.names, self._local)]:
            notes.append(f"No clustered error for {listing(local)}: each rests on one cluster.")
        try:
            stderr = self._covariance(inverse=(inverse := self._inverse(warn=False))).stderr()
            if inverse.undetermined.any():
                notes.append(singular_note(directions(self.names, inverse)))
        except FisherError as error:
            stderr = np.full(p, np.nan)
            notes.append(f"No standard errors. {error}")
        return np.where(self._numbers.diverged, np.nan, self._theta), stderr, heading, notes


def with_covariance(numbers: Numbers, about: About, solution: Solution, cov: Covariance) -> Fit:
    """Returns the fit with the bread and the meat of `cov`."""
    parts, p = cov.sandwich(solution.task, solution.beside), sum(about.free)

    def reported(matrix: Array) -> Array:
        return nan_unless(solution.ok, namespace(matrix).asarray(matrix)[:p, :p])

    bread = reported(solution.observed if parts.bread is None else parts.bread)
    meat = None if parts.meat is None else reported(parts.meat)
    onset = onset_at_zero(solution.task.problem.rows.weights, bread.dtype).sum()
    about = replace(about, label=parts.label, dependent=cov.allows_dependence)
    return Fit(numbers._replace(bread=bread, meat=meat, onset=onset), about, solution, cov)
