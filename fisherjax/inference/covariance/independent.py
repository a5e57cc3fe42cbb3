"""The covariances for independent rows, which `cov` names by strings."""

from dataclasses import replace

from fisherjax.core.runtime.arrays import Array, nan_unless, on_host
from fisherjax.core.verify.joint.contributions import require_whole_parts
from fisherjax.errors import InferenceError
from fisherjax.inference.covariance.base import Covariance, Sandwich
from fisherjax.inference.fitting.objective import expansion
from fisherjax.inference.fitting.task import Task
from fisherjax.information.expectation.choice import expectation_of
from fisherjax.information.observed import information


class Observed(Covariance):
    def suited_to(self, task: Task) -> Covariance:
        return self if task.sampling is None else Robust().suited_to(task)

    def sandwich(self, task: Task, theta: Array) -> Sandwich:
        return Sandwich("observed information")


class Expected(Covariance):
    uses_hessian, traces_model = False, True

    def suited_to(self, task: Task) -> Covariance:
        _require_no_sampling(task, "expected")
        return self

    def sandwich(self, task: Task, theta: Array) -> Sandwich:
        bread = _with_prior(task, theta, expected_at(task, theta))
        return Sandwich("expected information", bread=bread)


class Empirical(Covariance):
    uses_hessian = False

    def suited_to(self, task: Task) -> Covariance:
        _require_no_sampling(task, "empirical")
        return super().suited_to(task)

    def sandwich(self, task: Task, theta: Array) -> Sandwich:
        bread = _with_prior(task, theta, information(task.at(theta), 1))
        return Sandwich("empirical information (outer products of scores)", bread=bread)


class Robust(Covariance):
    """White's HC0: the meat is Σ w s sᵀ, in which a sampling weight counts twice."""

    def sandwich(self, task: Task, theta: Array) -> Sandwich:
        problem, label = task.at(theta), "sandwich (HC0)"
        is_whole, weights = require_whole_parts(problem), problem.rows.weights
        if task.sampling is not None:
            problem = problem.with_weights(weights * task.sampling.reshape(weights.shape))
            label += ", with sampling weights"
        return Sandwich(label, nan_unless(is_whole, on_host(information(problem, 1))))


type Cov = str | Covariance

_BY_NAME = {
    "observed": Observed(),
    "expected": Expected(),
    "empirical": Empirical(),
    "sandwich": Robust(),
}


def as_covariance(cov: Cov) -> Covariance:
    if isinstance(cov, Covariance):
        return cov
    if isinstance(cov, str) and cov in _BY_NAME:
        return _BY_NAME[cov]
    raise InferenceError(
        f"cov must be {', '.join(map(repr, _BY_NAME))}, fj.cluster(ids) or fj.hac(lags), but got "
        f"{cov!r}."
    )


def expected_at(task: Task, theta: Array) -> Array:
    """Returns the exact expected information of the task's rows."""
    given = replace(task.given, theta=theta, data=task.given.data.without_responses())
    if are_alike := not given.data.leaves:
        given = replace(given, n=1, weights=None, feed=None)
    if not (expectation := expectation_of(task.model, given)).is_exact:
        raise InferenceError(
            "This needs a model whose expected information is exact: "
            "fj.Model(loglik, support), fj.gaussian, or a scalar distribution."
        )
    matrix = expectation.total().matrix
    return matrix * task.count if are_alike else matrix


def _with_prior(task: Task, theta: Array, bread: Array) -> Array:
    return bread if task.prior is None else bread + expansion(task.prior, 2)(theta).matrix


def _require_no_sampling(task: Task, name: str) -> None:
    if task.sampling is not None:
        raise InferenceError(
            f"With sampling weights, cov={name!r} would depend on their scale. Use 'sandwich', "
            "fj.cluster or fj.hac. If the weights count repeated rows, pass them as weights."
        )
