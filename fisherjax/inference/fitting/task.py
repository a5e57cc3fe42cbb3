"""The arguments of a fit, checked and bound together."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from numbers import Integral, Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.data import read, read_weights, require_one_index
from fisherjax.core.inputs.names import by_name
from fisherjax.core.inputs.parameters import Layout, Subset, ravel
from fisherjax.core.optimise.box import Box
from fisherjax.core.runtime.arrays import Array, PyTree, frozen, is_traced, namespace, nan_unless
from fisherjax.core.runtime.devices import on_cpu
from fisherjax.core.verify.one_hot import with_checked_labels
from fisherjax.errors import DerivativeError, ModelError, ParameterError, listing
from fisherjax.inference.fitting.objective import Sum, expansion
from fisherjax.inference.fitting.responses import fingerprint_of
from fisherjax.information.given import Given, bind_given, gather
from fisherjax.models.calling import attempt, numbers
from fisherjax.models.model import Model


@dataclass(frozen=True)
class Task:
    """theta holds the free parameters. If there are none, it holds one unused number."""

    model: Model
    given: Given
    weights: Array | None  # of both kinds together, or None
    sampling: Array | None  # the sampling weights alone, or None
    log_prior: Callable[..., Any] | None
    bounds: Box  # of all parameters
    max_steps: int
    inputs: dict[str, PyTree]  # as the user passed them

    @property
    def subset(self) -> Subset:
        assert isinstance(self.given.layout, Subset)
        return self.given.layout

    @cached_property
    def _bound(self) -> Problem:
        return bind_given(self.model, self.given, self.weights)

    @cached_property
    def fingerprint(self) -> Array:
        """Of the responses and the weights."""
        return fingerprint_of(self._bound)

    @cached_property
    def problem(self) -> Problem:
        problem, rows = self._bound, self._bound.rows
        if rows.is_stream:
            # The pass that counts a stream and draws its sample may as well be this one.
            _ = self.given.is_counted or self.fingerprint
            rows = rows.at_hand()
        elif not on_cpu():  # once, and not for each pass
            rows = replace(rows, data=jax.device_put(rows.data))
        return with_checked_labels(problem.on(rows))

    @cached_property
    def prior(self) -> Problem | None:
        if (log_prior := self.log_prior) is None:
            return None

        def density(params: PyTree, _: None) -> jax.Array:
            value = numbers("prior", attempt("prior", "prior(params)", log_prior, params))
            return value.sum().astype(self.given.theta.dtype)

        alone = replace(
            self.given, data=read(None, None), n=1, weights=None, joint=False, feed=None
        )
        return alone.trace(density, [log_prior])

    @property
    def problems(self) -> list[Problem]:
        return [self.problem] if self.prior is None else [self.problem, self.prior]

    @cached_property
    def no_hessian(self) -> DerivativeError | None:
        try:
            self.problem.likelihood.modes(2)
        except DerivativeError as error:
            self.problem.likelihood.modes(1)
            return error
        return None

    @property
    def order(self) -> int:
        """How many derivatives the log-likelihood has."""
        return 1 if self.no_hessian else 2

    @property
    def count(self) -> Any:
        """The number of observations, with their frequencies."""
        problem, weights = self.problem, self.problem.rows.weights
        if problem.joint and not problem.likelihood.value.shape:
            return next((leaf.shape[0] for leaf in self.given.data.leaves if leaf.shape), 1)
        if weights is None or self.sampling is None:
            return problem.total_weight
        xp, sampling = namespace(weights), self.sampling.reshape(weights.shape)
        return (weights / xp.where(sampling > 0, sampling, 1)).sum()

    @cached_property
    def box(self) -> Box:
        """Just inside the bounds, where a derivative may still be finite: at a variance of 0."""
        lo, hi = (self.free(end) for end in self.bounds)
        xp, eps = namespace((lo, hi)), np.finfo(lo.dtype).eps

        def margin(end: Array) -> Array:
            return frozen(
                xp.where(xp.isinf(end) | (lo == hi), 0, xp.maximum(eps * abs(end), eps**4))
            )

        return Box(lo + margin(lo), hi - margin(hi))

    def free(self, vector: Array) -> Array:
        return _free(self.subset, vector)

    def expansion(self, order: int, differentiable: bool = False) -> Sum:
        """Returns minus the log-likelihood and the log-prior, with `order` derivatives."""
        problems = self.problems if differentiable else map(Problem.constant, self.problems)
        traced = differentiable and is_traced(self.weights)
        return Sum([expansion(p, order, traced and p is self.problem) for p in problems])

    def at(self, theta: Array) -> Problem:
        return self.problem.at(theta)

    def released(self, theta: Array) -> "Task":
        """Returns the task with no parameter fixed, starting from `theta` of this one."""
        whole = self.subset.filled(theta)
        subset = Subset(self.subset.whole, np.ones(len(whole), bool), whole)
        return replace(self, given=replace(self.given, theta=whole, layout=subset))

    def starts(self, others: Iterable[PyTree] | None) -> Array:
        """Returns the task's start and the `others`, shaped (starts, free parameters)."""
        if isinstance(others, Mapping | Number):
            raise ParameterError("starts must be a list of further starts, each shaped like start.")
        found = [self.given.theta]
        for other in () if others is None else others:
            vector, layout = ravel(other, self.given.theta.dtype)
            if layout.names != self.subset.whole.names:
                raise ParameterError(
                    f"One of starts has the parameters {listing(layout.names)}, but start has "
                    f"{listing(self.subset.whole.names)}. Give each the shape of start."
                )
            found.append(self.free(vector))
        return frozen(namespace(found).stack(found))


def _free(subset: Subset, vector: Array) -> Array:
    if not subset.free.any():
        return np.zeros(1, vector.dtype)
    return vector if subset.free.all() else vector[np.flatnonzero(subset.free)]


def read_task(
    model: Model,
    start: PyTree,
    inputs: dict[str, PyTree],
    bounds: Mapping[str, PyTree] | None,
    fixed: Mapping[str, PyTree] | None,
    prior: Callable[..., Any] | None,
    max_steps: int,
    dtype: DTypeLike | None,
) -> Task:
    """Returns the checked task. `inputs` holds y, x, weights and sampling_weights."""
    if prior is not None and not callable(prior):
        raise ModelError("prior must be a function prior(params) that returns a log-density.")
    if not isinstance(max_steps, Integral) or max_steps < 1:
        raise ParameterError(f"max_steps must be a whole number of 1 or more, not {max_steps!r}.")
    require_one_index(inputs)
    weights, sampling = inputs["weights"], inputs["sampling_weights"]
    if sampling is not None:
        sampling = read_weights(sampling, None, "sampling_weights")
        sampling = nan_unless(sampling >= 0, sampling * 1.0)  # and a copy
        weights = sampling if weights is None else sampling * read_weights(weights, len(sampling))
    given = gather(model, start, inputs["y"], inputs["x"], weights, dtype)
    assert isinstance(given.layout, Layout)
    names = given.layout.names
    values, held = by_name("fixed", {} if fixed is None else fixed, names, given.theta)
    subset = Subset(given.layout, ~held, namespace(values).where(held, values, 0))
    given = replace(given, theta=frozen(_free(subset, given.theta)), layout=subset)
    box = _read_bounds({} if bounds is None else bounds, names, given.theta.dtype)
    outside = held & ((values < box.lo) | (values > box.hi))
    if not is_traced(outside) and outside.any():
        raise ParameterError(
            f"{listing([*compress(names, outside)])} is fixed outside its bounds. Drop one."
        )
    return Task(model, given, weights, sampling, prior, box, int(max_steps), inputs)


def _read_bounds(bounds: Mapping[str, PyTree], names: tuple[str, ...], dtype: np.dtype) -> Box:
    if not isinstance(bounds, Mapping) or not all(
        isinstance(pair, tuple | list | np.ndarray | jnp.ndarray)
        and len(pair) == 2
        and not isinstance(pair[0], tuple)  # SciPy's form, a pair for each entry, would be misread
        for pair in bounds.values()
    ):
        raise ParameterError(
            f"bounds must be a dict of pairs such as {{{names[-1]!r}: (0, None)}}, but got "
            f"{bounds!r}."
        )

    def end(i: int, far: float) -> Array:
        ends = {name: far if pair[i] is None else pair[i] for name, pair in bounds.items()}
        return by_name("A bound", ends, names, np.full(len(names), far, dtype))[0]

    box = Box(end(0, -np.inf), end(1, np.inf))
    if not is_traced(box) and (box.lo >= box.hi).any():
        empty = listing([names[i] for i in np.flatnonzero(box.lo >= box.hi)])
        raise ParameterError(
            f"The bounds of {empty} leave no room. Give the lower end first, or to hold a "
            "parameter at one value, pass it in fixed."
        )
    return box
