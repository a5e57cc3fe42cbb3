"""A model, a covariance and a check can each be added as docs/architecture.md says."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import close

import fisherjax as fj
from fisherjax.core.engine.passes import Flags
from fisherjax.core.engine.problem import Problem
from fisherjax.core.engine.rows import Rows
from fisherjax.core.inputs.parameters import ravel
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.verify import checks
from fisherjax.inference.covariance.base import Covariance, Sandwich
from fisherjax.information.observed import information

Y = np.array([1.0, 0, 0, 1, 1, 1, 0, 1])


@dataclass(frozen=True)
class Coin(fj.Model):
    """`loglik` gives the log-odds."""

    def terms(self, params, y):
        return y * self.loglik(params) - jnp.logaddexp(0, self.loglik(params))

    def support_at(self, params):
        return fj.support.binary


COIN = Coin(lambda odds: odds)


def test_a_new_kind_of_model_fits_and_forecasts():
    close(fj.fit(COIN, 0.0, Y).params, np.log(5 / 3))
    close(fj.expected(COIN, 0.0).matrix, [[0.25]])


class Corrected(Covariance):
    def sandwich(self, task, theta):
        return Sandwich("HC1", information(task.at(theta), 1) * task.count / (task.count - 1))


def test_a_new_covariance():
    result = fj.fit(COIN, 0.0, Y, cov=Corrected())
    close(result.covariance(), [[8 / 7 / (8 * 5 / 8 * 3 / 8)]])
    assert "Covariance: HC1" in str(result)


def refuse(evidence, verdict):
    return verdict.refusing(fj.DerivativeError("A new check failed."))


def test_a_new_check_serves_every_caller(monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", (*checks.CHECKS, refuse))
    for call in fj.scores, fj.observed, fj.fit, lambda *a: fj.expected(*a[:2]):
        with pytest.raises(fj.DerivativeError, match="A new check"):
            call(COIN, 0.0, Y)
    assert np.isnan(jax.jit(lambda odds: fj.observed(COIN, odds, Y).matrix)(0.0))


@pytest.fixture
def product():
    """The problem of theta · y, built without a trace."""
    theta, y, value = Var((1,), Y.dtype), Var((1,), Y.dtype), Var((), Y.dtype)
    program = Program((theta, y), (Op("summary", None, (theta, y), (value,)),), (value,))
    vector, layout = ravel(np.ones(1), Y.dtype)
    likelihood = Likelihood(program, theta, (y,), (), (0,), (y,))
    return Problem(likelihood, layout, vector, [], Rows([Y[:, None]], None, 8), joint=False)


def test_a_verdict_follows_the_flags_and_the_labels(product):
    matrix = np.array([[4.0]])
    verdict = checks.verify(product, 2, Flags(), matrix)
    assert verdict.ok and verdict.information == 0.5 and verdict.enforce(matrix) is matrix
    assert not checks.verify(product, 2, Flags(irregular=np.True_), matrix).ok
    assert not checks.verify(replace(product, has_valid_labels=np.False_), 2, Flags(), matrix).ok


def test_the_first_failure_ends_the_checks(product, monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", (refuse, lambda *_: pytest.fail("It went on.")))
    with pytest.raises(fj.DerivativeError, match="A new check"):
        checks.verify(product, 1, Flags()).enforce(Y)
