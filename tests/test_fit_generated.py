"""`fit` on many kinds of model and start, judged from values alone.

The oracle is SciPy's derivative-free search from our answer, and differences for the errors.
"""

import itertools
import warnings
from collections import Counter

import jax
import numpy as np
import pytest
import scipy.optimize
from fit_kinds import KINDS

import fisherjax as fj

pytestmark = pytest.mark.thorough

GAIN = 1e-3  # in the log-likelihood, that counts as an improvement
QUICK = ["broken_line", "floored_scale", "mixture", "variance_components", "poisson_identity"]
QUICK += ["gev_guarded", "negative_binomial", "egarch"]


class Oracle:
    def __init__(self, kind):
        rows = kind.loglik if kind.joint else jax.vmap(kind.loglik, (None, 0, 0))
        self.kind, self.total = kind, jax.jit(lambda p, y, x: rows(p, y, x).sum())

    def on(self, kind):
        """With another data set of the same kind."""
        self.kind, p = kind, len(kind.truth)
        self.lo, self.hi = np.array(
            [(kind.bounds or {}).get(i, (-np.inf, np.inf)) for i in range(p)]
        ).T
        return self

    def value(self, p, anywhere=False):
        kind = self.kind
        value = float(self.total(p, kind.y, kind.x))
        is_inside = anywhere or kind.inside is None or kind.inside(p)
        return value if np.isfinite(value) and is_inside else -np.inf

    def climb(self, p, steps):
        simplex = np.clip(
            p + np.vstack([0 * p, np.diag(np.where(p + steps > self.hi, -steps, steps))]),
            self.lo,
            self.hi,
        )
        options = {"initial_simplex": simplex, "xatol": 1e-7, "fatol": 1e-7, "maxfev": 1500}
        bounds = scipy.optimize.Bounds(self.lo, self.hi)
        with np.errstate(invalid="ignore"):
            found = scipy.optimize.minimize(
                lambda p: -self.value(p), p, method="Nelder-Mead", bounds=bounds, options=options
            )
        return -found.fun

    def information(self, p, basis):
        """In the coordinates whose unit vectors are the rows of `basis`."""
        corners = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
        H = np.zeros((len(basis),) * 2)
        for i, j in itertools.combinations_with_replacement(range(len(basis)), 2):
            terms = (
                sign * self.value(p + a * basis[i] + b * basis[j], True) for a, b, sign in corners
            )
            H[i, j] = H[j, i] = -sum(terms) / 4
        return H

    def errors(self, p, V, step):
        """Of the parameters that are finite in `V`, which sets only the lengths of the steps."""
        known, unknown = np.isfinite(V.diagonal()), np.isinf(V.diagonal())
        basis = np.zeros((known.sum() + unknown.sum(), len(p)))
        basis[: known.sum(), known] = step * np.linalg.cholesky(V[np.ix_(known, known)]).T
        basis[known.sum() :, unknown] = step * np.diag(np.clip(abs(p[unknown]), 1e-3, None)) / 100
        H, k = self.information(p, basis), known.sum()
        # Along what is said to be undetermined, the value must be flat.
        sizes, axes = np.linalg.eigh(H[k:, k:])
        is_flat = abs(sizes) < np.maximum(1e-4 * abs(sizes).max(initial=0), 1e-3 * step**2)
        if unknown.any() and not is_flat.any():
            return np.full(k, np.nan)
        coupling = H[:k, k:] @ axes[:, ~is_flat]
        profile = H[:k, :k] - coupling / sizes[~is_flat] @ coupling.T
        root = basis[:k, known]
        with np.errstate(invalid="ignore"):
            return np.sqrt(np.diag(root.T @ np.linalg.inv(profile) @ root))

    def contradiction(self, result, best):
        """Why the result is wrong, or None. `best` is the maximum near the truth."""
        p, V = np.asarray(result.params), np.asarray(result.covariance())
        errors = np.sqrt(V.diagonal())
        known, own = np.isfinite(errors), self.value(p, anywhere=bool(result.diverged))
        if not abs(own - result.loglik) < GAIN:
            return f"the value is {own}, not {result.loglik}"
        steps = np.where(known, np.minimum(errors / 10, 1 + abs(p)), 0.05 * abs(p) + 1e-3)
        if (higher := self.climb(p, steps)) > own + GAIN:
            return f"a search gains {higher - own:.2g}"
        if np.isinf(errors).any() and own < best - 1:
            return f"it is undetermined, {best - own:.3g} below the maximum"
        if not known.any():
            return None
        rng, root = np.random.default_rng(0), np.linalg.cholesky(V[np.ix_(known, known)])
        sides = [(p, 3e-2), (p, 1e-3), (p, 0.3)]  # the last is for a value that is noisy
        for _ in range(6 * self.kind.kinked):
            away = np.zeros(len(p))
            away[known] = 1e-3 * root @ rng.normal(size=known.sum())
            sides += [(p + away, 5e-5), (p - away, 5e-5)]
        found = []
        for point, step in sides:
            found.append(self.errors(point, V, step))
            if np.allclose(found[-1], errors[known], rtol=0.02):
                return None
        return f"the errors are {errors}, but differences give {found[:4]}"


def starts(oracle, rng):
    truth, lo, hi = np.array(oracle.kind.truth, float), oracle.lo, oracle.hi
    near = truth * rng.uniform(0.5, 1.5, len(truth))
    found = {"zeros": 0 * truth, "ones": truth**0, "near": near}
    found |= {f"random {i}": rng.normal(size=len(truth)) * scale for i, scale in enumerate((1, 2))}
    found |= {
        f"bound {i}": np.where(np.arange(len(lo)) == i, lo, near) for i in oracle.kind.bounds or ()
    }
    found = {name: np.clip(start, lo, hi) for name, start in found.items()}
    return {name: start for name, start in found.items() if oracle.value(start) > -np.inf}


def trial(name, seeds, fit=fj.fit):
    """For each start and seed: a label, "right", "refused" or "wrong", and why."""
    oracle = Oracle(KINDS[name](np.random.default_rng(0)))
    for seed in seeds:
        rng = np.random.default_rng(seed)
        kind = KINDS[name](rng)
        best = oracle.on(kind).climb(truth := np.array(kind.truth, float), 0.05 * abs(truth) + 0.01)
        model = fj.joint(kind.loglik) if kind.joint else kind.loglik
        bounds = {f"theta[{i}]": ends for i, ends in (kind.bounds or {}).items()}
        for label, start in starts(oracle, rng).items():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", fj.SingularWarning)
                try:
                    result = fit(model, start, kind.y, kind.x, bounds=bounds, progress=False)
                    fault = oracle.contradiction(result, best)
                except fj.FisherError as error:
                    yield f"{name}, seed {seed}, {label}", "refused", str(error)
                else:
                    yield f"{name}, seed {seed}, {label}", "wrong" if fault else "right", fault


def judge(names, seeds):
    found = [case for name in names for case in trial(name, seeds)]
    counts = Counter(verdict for _, verdict, _ in found)
    assert not [case for case in found if case[1] == "wrong"]
    assert counts["refused"] < 0.02 * len(found), [case for case in found if case[1] == "refused"]
    assert len(found) >= 2 * len(names) * len(seeds)


def test_a_sample_of_kinds():
    judge(QUICK, [0])


@pytest.mark.thorough
@pytest.mark.parametrize("half", [0, 1])
def test_every_kind(half):
    assert len(KINDS) >= 40
    judge(list(KINDS)[half::2], range(3))
