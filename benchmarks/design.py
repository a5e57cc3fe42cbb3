"""Times the search for designs, against cvxpy, pyoptex and the cost of scanning the candidates."""

import itertools
import multiprocessing
import time

import jax
import jax.numpy as jnp
import numpy as np

import fisherjax as fj
from benchmarks.measure import interleaved
from benchmarks.report import header, ms, require_close, row

LINEAR = fj.gaussian(lambda theta, x: x @ theta, sigma=1.0)
CRITERIA = {"D": fj.design.D, "A": fj.design.A}


def quadratic(x):
    first, second = np.triu_indices(len(x))
    return jnp.concatenate([jnp.ones(1), x, x[first] * x[second]])


def certified(X, criterion):
    design = fj.design.optimize(LINEAR, np.ones(X.shape[1]), X, criterion)
    if not design.efficiency_bound >= 0.999999:
        raise SystemExit(f"The efficiency is only {design.efficiency_bound}.")
    return design.value


def random_candidates(pause):
    header("100,000 random candidates, 20 parameters", "criterion", "ours", "a scan", "scans")
    X = np.random.default_rng(0).normal(size=(100_000, 20))
    inverse = np.linalg.inv(X.T @ X)
    for name, criterion in CRITERIA.items():
        calls = {
            "ours": lambda criterion=criterion: certified(X, criterion),
            "scan": lambda: np.einsum("ij,ij->i", X @ inverse, X),
        }
        calls["ours"]()
        ours, scan = interleaved(calls, 9, pause).values()
        row(name, ms(ours), ms(scan), f"{ours / scan:.0f}")


def with_cvxpy(X, name):
    import cvxpy as cp

    (n, p), (a, b) = X.shape, np.triu_indices(X.shape[1])
    w, M = cp.Variable(n, nonneg=True), cp.Variable((p, p), symmetric=True)
    loss = -cp.log_det(M) if name == "D" else cp.matrix_frac(np.eye(p), M)
    problem = cp.Problem(cp.Minimize(loss), [cp.sum(w) == 1, M[a, b] == (X[:, a] * X[:, b]).T @ w])
    return problem.solve(cp.SCS, eps=1e-6)  # Clarabel is slower on A, and fails on D


def grid(pause):
    header("Full quadratic on a 21³ grid", "criterion", "ours", "cvxpy", "ratio")
    X = np.array(
        jax.vmap(quadratic)(np.array(list(itertools.product(np.linspace(-1, 1, 21), repeat=3))))
    )
    for name, criterion in CRITERIA.items():
        calls = {
            "ours": lambda criterion=criterion: certified(X, criterion),
            "cvxpy": lambda name=name: with_cvxpy(X, name),
        }
        require_close(calls["ours"](), calls["cvxpy"](), 1e-5)
        ours, theirs = interleaved(calls, 5, pause).values()
        row(name, ms(ours), ms(theirs), f"{theirs / ours:.0f}x")


def forty_runs(seed):
    model = fj.gaussian(lambda theta, x: quadratic(x) @ theta, sigma=1.0)
    space, key = fj.design.box(-np.ones(6), 1), jax.random.key(seed)
    return -fj.design.optimize(model, np.ones(28), space, runs=40, key=key, progress=False).value


def with_pyoptex(seed):
    from pyoptex._seed import set_seed
    from pyoptex.doe.fixed_structure import (
        Factor,
        create_fixed_structure_design,
        create_parameters,
        default_fn,
    )
    from pyoptex.doe.fixed_structure.metric import Dopt
    from pyoptex.utils.model import model2Y2X, partial_rsm_names

    set_seed(seed)
    factors = [Factor(name, type="continuous") for name in "ABCDEF"]
    terms = model2Y2X(partial_rsm_names(dict.fromkeys("ABCDEF", "quad")), factors)
    settings = create_parameters(factors, default_fn(factors, Dopt(), terms), 40)
    points = create_fixed_structure_design(settings, n_tries=250)[0].to_numpy(float)
    X = np.array(jax.vmap(quadratic)(points))
    return np.linalg.slogdet(X.T @ X)[1]


def warfarin(seed):
    def mean(theta, times):
        CL, V, KA = theta[:3]
        return 70 * KA / (V * (KA - CL / V)) * (jnp.exp(-CL / V * times) - jnp.exp(-KA * times))

    def cov(theta, times):
        fixed = jax.lax.stop_gradient(theta[:3])
        L = jax.jacfwd(mean)(fixed, times) * fixed
        return (L * theta[3:6]) @ L.T + jnp.diag(theta[6] * mean(fixed, times) ** 2 + theta[7])

    theta, space = [0.15, 8, 1, 0.07, 0.02, 0.6, 0.01, 0.25], fj.design.box(np.full(8, 0.01), 120)
    design = fj.design.optimize(
        fj.gaussian(mean, cov=cov), theta, space, runs=1, key=jax.random.key(seed), progress=False
    )
    return -float(fj.design.D(32 * design.fisher))


def timed(search, seed):
    start = time.perf_counter()
    return search(seed), time.perf_counter() - start


def exact(name, search, seeds):
    """Each seed has a new process, so that compilation counts."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        values, times = np.array([pool.apply(timed, (search, seed)) for seed in range(seeds)]).T
    cells = f"{values.min():.5f} to {values.max():.5f}", ms(np.median(times)), ms(times.max())
    row(name, str(seeds), *cells)


def run(only, pause):
    if only in "random":
        random_candidates(pause)
    if only in "grid":
        grid(pause)
    searches = [
        ("40 runs", forty_runs, 10),
        ("40 runs, pyoptex", with_pyoptex, 3),
        ("warfarin", warfarin, 10),
    ]
    if searches := [search for search in searches if only in search[0]]:
        header("Exact designs, first call", "search", "seeds", "log det", "median", "slowest")
    for search in searches:
        exact(*search)
