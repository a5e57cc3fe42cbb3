"""From a model and its rows to an `Operator`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.problem import Problem
from fisherjax.core.inputs.parameters import Layout, laid_out
from fisherjax.core.inputs.streams import Stream
from fisherjax.core.runtime.arrays import PyTree, Scalar, is_traced, namespace
from fisherjax.core.runtime.control import equal_groups
from fisherjax.core.runtime.devices import shards_of
from fisherjax.core.runtime.settings import lenient
from fisherjax.core.tracing.program import total_size
from fisherjax.core.verify.checks import verify
from fisherjax.core.verify.refusals import not_finite
from fisherjax.errors import DataError, ModelError, ParameterError
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.expectation.job import SeamPass
from fisherjax.information.given import bind_given, gather
from fisherjax.models.model import ModelLike, as_model
from fisherjax.operators.form import Form, form_of
from fisherjax.operators.operator import Operator
from fisherjax.operators.product import Chunks, prepare

_KEPT = 1 << 27  # values that the rows of one chunk compute, of which a linearisation keeps some
_CHECKED = 32  # rows
KINDS = ("expected", "observed", "empirical")


@lenient
def operator(
    model: ModelLike,
    params: PyTree,
    x: PyTree,
    *,
    y: PyTree = None,
    kind: str = "expected",
    weights: Any = None,
) -> Operator:
    """The information as a linear map, for a model with too many parameters for a matrix.

    It works in the floating-point type of `params`, and under `jit`.

    Args:
        model: As for `fj.expected`, which must be exact, or for `fj.observed`.
        params: A pytree, such as the parameters of a Flax model or an Equinox module.
        x: The covariates, or None.
        y: The responses. The expected information does not use them.
        kind: `"expected"`, `"observed"` or `"empirical"`.
        weights: How many times each row counts.

    Raises:
        FisherError: As the dense functions do. Under `jit`, every result of the operator is NaN.
    """
    return build(model, params, x, y, kind, weights, confirm=True)[0]


def build(
    model: ModelLike, params: PyTree, x: PyTree, y: PyTree, kind: str, weights: Any, confirm: bool
) -> tuple[Operator, Scalar]:
    """Returns the operator and the total weight. With `confirm`, it goes through `verify`."""
    problem, form = _bind(model, params, x, y, kind, weights)
    order, at = 1 + (kind == "observed"), _chunks(problem, form)
    kept, flags = prepare(form, order == 2, at)
    direct, problem = not is_traced(flags), problem.constant()
    if direct and flags.failed:
        raise not_finite(problem, order, np.zeros(problem.theta.size, bool))
    if direct and form.job:
        form.job.require_regular(problem, flags)
    ok = ~flags.refused
    if confirm:  # a wrong rule shows in a few rows, and all would take many products
        verdict = verify(problem, order, flags, most_rows=_CHECKED)
        if verdict.error:
            raise verdict.error
        ok = verdict.ok
    assert isinstance(problem.layout, Layout)
    return Operator(at, kept, ok, form, problem.layout.untraced(), kind), problem.total_weight


def _bind(
    model: ModelLike, params: PyTree, x: PyTree, y: PyTree, kind: str, weights: Any
) -> tuple[Problem, Form]:
    if kind not in KINDS:
        raise ParameterError(f"kind must be 'expected', 'observed' or 'empirical', not {kind!r}.")
    if kind != "expected" and y is None:
        raise DataError(f"The {kind} information needs the responses. Pass y.")
    if isinstance(x, Stream) or isinstance(y, Stream):
        raise DataError("An operator keeps its rows, so it takes no stream. Pass a sample of them.")
    model, dtype = as_model(model), jnp.result_type(float, *laid_out(params)[0])
    given = gather(
        model,
        params,
        None if kind == "expected" else y,
        x,
        weights,
        jnp.promote_types(dtype, jnp.float32),
    )
    if kind != "expected":
        problem = bind_given(model, given, weights)
        if kind == "empirical":
            problem.require_observations("outer products of scores")
        return problem, form_of(problem.likelihood, None)
    if not (expectation := expectation_of(model, given)).is_exact:
        raise ModelError(
            "An expected operator needs fj.gaussian or a support, as in fj.Model(loglik, "
            "fj.support.integers(0, classes - 1)). Otherwise draw y from the model, and pass "
            "kind='empirical'."
        )
    problem, job = expectation.body, expectation.per_row
    assert isinstance(job, SeamPass)
    return problem, form_of(problem.likelihood, replace(job, traced_weights=False))


def _chunks(problem: Problem, form: Form) -> Chunks:
    """Returns the rows in chunks. A real row replaces padding, and those of weight 0."""
    (data, weights), n, body = problem.rows.columns, problem.rows.n, form.body
    if shards := shards_of(data):  # XLA divides the work over automatic axes, but not explicit ones
        data = [shards.spread(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in data]
    work = sum(
        op.work + total_size(op.outputs) for op in body.program.ops if op.outputs[0] in body.per_row
    )
    work += form.job.middle_size if form.job else 0
    (count, size), xp = equal_groups(n, _KEPT // max(work, 1)), namespace(weights)
    shape, index = () if form.job else body.value.shape, np.arange(count * size)
    if weights is not None or count * size > n:
        weights = np.ones(n) if weights is None else weights
        weights = xp.pad(weights, [(0, count * size - n)] + [(0, 0)] * len(shape))
        if not problem.joint:
            index = xp.where(weights == 0, weights.argmax(), index)
            data = [(jnp.asarray(leaf) if is_traced(index) else leaf)[index] for leaf in data]
    weights = np.ones((n, *shape)) if weights is None else weights
    rows = jax.tree.map(
        lambda v: v.reshape(count, size, *v.shape[1:]), (data, weights.astype(problem.theta.dtype))
    )
    return jax.device_put(Chunks(problem.theta, problem.consts, *rows))
