"""What a GPU would be given to compile. JAX lowers for one without having one."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from jax.scipy import stats

import fisherjax as fj
from fisherjax import design, geometry, support

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
BETA, KEY, SINGLE = np.float32([0.5, -1, 0.2]), jax.random.key(0), {"dtype": np.float32}
GROUP = np.arange(40) % 9
LINEAR = fj.gaussian(lambda beta, x: x @ beta, sigma=1.0)
LOGIT = fj.Model(lambda b, y, x: y * (x @ b) - jnp.logaddexp(0, x @ b), support.binary)


def student(beta, y, x):
    return stats.t.logpdf(y, 4, x @ beta)


def poisson(beta, y, x):
    return stats.poisson.logpmf(y, jnp.exp(x @ beta))


def faults(f, *arguments, platform="cuda"):
    """Maps each kind of fault in the lowered `f` to the places that cause it."""
    module = jax.jit(f).trace(*arguments).lower(lowering_platforms=(platform,)).compiler_ir()
    found = {}
    for op in operations(module.operation):
        if kind := fault_of(op):
            places = re.findall(r'(\w+/\w+\.py)":(\d+)', str(op.location))
            found.setdefault(kind, set()).add(" < ".join(map(":".join, places[:3])))
    return found


def operations(op):
    yield op
    for block in (block for region in op.regions for block in region):
        for inner in block:
            yield from operations(inner.operation)


def fault_of(op):
    def attribute(name):
        return str(op.attributes[name]) if name in op.attributes else ""

    if "callback" in (target := attribute("call_target_name")):
        return "callback"
    if "lapack" in target or "cpu" in target or "xla_cpu" in attribute("mhlo.frontend_attributes"):
        return "CPU only"
    # A GPU would round the operands to 10 bits.
    is_product = op.name in ("stablehlo.dot_general", "stablehlo.convolution")
    if is_product and "f32" in str(op.result.type):
        return None if attribute("precision_config").count("HIGHEST") == 2 else "rounded"
    return None


def and_its_gradient(f):
    """Reverse mode runs every derivative rule, and then transposes it."""

    def both(x):
        found, pull = jax.vjp(lambda x: jax.tree.leaves(f(x)), x)
        return found, pull(found)

    return both


def tagged(x):
    with set_xla_metadata(xla_cpu_small_call="true"):
        return jnp.sin(x)


@jax.custom_jvp
def with_a_rounded_rule(x):
    return x


with_a_rounded_rule.defjvps(lambda dx, _, x: dx @ np.eye(3, dtype=np.float32))


def test_each_kind_of_fault_is_found():
    def kinds(f, **options):
        return set(faults(f, X, **options))

    assert kinds(lambda x: x.T @ x) == kinds(lambda x: jnp.convolve(*x[:2])) == {"rounded"}
    assert kinds(lambda x: jax.lax.map(lambda row: row @ row, 1j * x)) == {"rounded"}
    assert kinds(and_its_gradient(with_a_rounded_rule)) == {"rounded"}
    assert kinds(lambda x: jnp.linalg.cholesky(x[:3]), platform="cpu") == {"CPU only"}
    assert kinds(tagged) == {"CPU only"}
    # Without a GPU, JAX itself refuses to lower a callback for one.
    assert "callback" in kinds(lambda x: jax.pure_callback(np.sin, X, x), platform="cpu")
    assert not kinds(lambda x: jnp.linalg.cholesky(jnp.matmul(x.T, x, precision="highest")))


def information(x):
    def loglik(p, y, x):
        return student(p["beta"], y - p["alpha"][x["group"]], x["x"])

    given = {"alpha": np.zeros(9), "beta": BETA}, x[:, 0], {"x": x, "group": GROUP}
    return (
        fj.scores(loglik, *given, **SINGLE),
        fj.observed(loglik, *given, weights=x[:, 1] ** 2, **SINGLE).matrix,
        fj.empirical(loglik, *given, **SINGLE).matrix,
    )


def filtered(x):
    def loglik(p, y):
        smooth = jnp.convolve(y, p, "same")
        return -(jax.lax.scan(lambda level, v: (p[0] * level + v, v - level), p[1], smooth)[1] ** 2)

    return fj.observed(fj.joint(loglik), BETA, x[:, 0], **SINGLE).matrix


def closed_forms(x):
    def cov(p):
        return jnp.exp(p[0] - (x @ p - (x @ p)[:, None]) ** 2) + jnp.eye(40)

    waves = fj.gaussian(lambda p, x: jnp.exp(1j * x @ p), sigma=lambda p, x: 2 + p[0])
    return (
        fj.expected(waves, BETA, x, **SINGLE).matrix,
        fj.expected(fj.gaussian(lambda p: x @ p, cov=cov), BETA, **SINGLE).matrix,
    )


def sums(x):
    models = LOGIT, fj.Model(poisson, support.counts)
    return [fj.expected(model, BETA, x, **SINGLE).matrix for model in models]


def integral(x):
    return fj.expected(fj.Model(student, support.real), BETA, x, **SINGLE).matrix


def simulated(x):
    model = fj.Model(student, sample=lambda key, b, x: x @ b + jax.random.t(key, 4))
    found = fj.expected(model, BETA, x, key=KEY, draws=50, **SINGLE)
    return found.matrix, found.transform(jnp.exp).mc_error


def distribution(x):
    distributions = pytest.importorskip("numpyro.distributions")
    model = fj.from_distribution(lambda b, x: distributions.Categorical(logits=x * (x @ b)))
    return fj.expected(model, BETA, x, **SINGLE).matrix


def matrices(x):
    names = ["a", "b", "c"]
    square = jnp.matmul(x.T, x, precision="highest")
    fisher = fj.Fisher(square, names, dict(zip(names, x[0], strict=True)), **SINGLE)
    others = [
        2 * fisher + fisher.rename({"a": "d"}) + fisher.with_labels({"b": "B"}),
        fisher.with_prior({"a": 1.0}),
        fisher.marginal(["a", "b"]),
        fisher.fix("a"),
        fisher.at(dict.fromkeys(names, 1.0)),
        fisher.transform(lambda p: {"u": jnp.stack([*p.values()]) @ BETA, "v": p["c"] ** 3}),
        fisher.from_covariance(square, names, **SINGLE),
    ]
    plans = fisher.figure_of_merit(), fisher.power({"a": 0}), fisher.sample_size(null={"a": 0})
    errors = fisher.covariance(), fisher.stderr(), fisher.correlation()
    return [each.matrix for each in others], plans, errors


def criteria(x):
    F = fj.expected(LINEAR, BETA, x, **SINGLE)
    made = design.Ds("theta[0]"), design.c(lambda p: p @ p), design.I(lambda p, x: x @ p, X)
    return [loss(F) for loss in (design.D, design.A, design.E, design.T, *made)]


def inference(x):
    fit = fj.fit(LINEAR, BETA, x[:, 0] ** 2, x, **SINGLE)
    covariances = fj.cluster(GROUP), fj.hac(2), "expected", "empirical", "sandwich"
    derived = fit.derived(lambda beta: X[:2] @ beta**3)
    return (
        (fit.params, fit.loglik, fit.aic, fit.bic, fit.stderr(), fit.fisher.matrix, fit.confint()),
        [fit.with_cov(cov).covariance() for cov in covariances],
        (derived.params, derived.stderr(), derived.covariance(), derived.confint()),
        (fit.covariance(), fit.with_cov("sandwich").fisher.matrix),
    )


def hypotheses(x):
    fit = partial(fj.fit, student, BETA, x[:, 0] ** 2, x, **SINGLE)
    full, restricted = fit(), fit(fixed={"theta[0]": 0})
    tests = [
        fj.wald_test(full, lambda beta: beta[:2] ** 3),
        fj.lr_test(full, restricted),
        fj.wald_test(full, {"theta[0]": 0}),
        fj.score_test(restricted),
        fj.score_test(restricted.with_cov("sandwich")),
        fj.information_test(full),
    ]
    return [test.pvalue for test in tests]


def batch_of_fits(x):
    """With a kink, bounds and a prior."""

    def huber(b, y, x):
        return -jnp.where((r := abs(y - x @ b)) < 1, r**2 / 2, r - 0.5)

    def fit(y):
        options = {"bounds": {"theta[0]": (0, 1)}, "prior": lambda b: -b @ b}
        return fj.fit(huber, BETA, y, x, **options, **SINGLE).params

    return fj.batch(fit, x.T)


def operators(x):
    op, step = fj.operator(LOGIT, BETA, x), fj.natural_gradient(LOGIT)
    held = fj.operator(LOGIT, BETA, jax.lax.stop_gradient(x))  # draws have no reverse mode
    estimates = op.diagonal(), op.trace(), held.diagonal(KEY)
    update, _ = step.update(BETA, step.init(BETA), BETA, x=x)
    return op @ BETA, op.solve(BETA, 1.0), estimates, update


def fit_of_a_series(x):
    def loglik(p, y):
        return stats.norm.logpdf(y[3:], jnp.stack([y[:-3], y[1:-2], y[2:-1]], axis=1) @ p)

    return fj.fit(fj.joint(loglik), BETA, x[:, 0], cov="sandwich", **SINGLE).stderr()


def double_precision(x):
    """These take no `dtype`."""
    return (
        fj.bias(LINEAR, BETA, x, fj.gaussian(lambda b, x: (x @ b) ** 2, sigma=1.0)),
        geometry.jeffreys(LOGIT, BETA, x),
        geometry.kl(LOGIT, BETA, 2 * BETA, x),
        geometry.jensen_shannon(LOGIT, BETA, 2 * BETA, x),
    )


CASES = [
    *(information, filtered, closed_forms, sums, integral, simulated, distribution, matrices),
    *(criteria, inference, hypotheses, batch_of_fits, fit_of_a_series, operators, double_precision),
]
# What each case calls these, and their public names that are not lowered.
NOT_LOWERED = {
    # They run on the host.
    (fj, "fj"): "calibrate check failed linearity load stream",
    (design, "design"): "apportion average box efficiency optimize worst_case",
    (geometry, "geometry"): "description_length distance geodesic mutual_information volume",
    (fj.Operator, "op"): "eigh",
    # They give text, files or lists.
    (fj.Fisher, "fisher"): "degeneracies save to_pandas",
    (fj.Fit, "fit"): "summary to_pandas",
    (fj.Derived, "derived"): "summary to_pandas",
}


def test_every_public_function_is_lowered_or_runs_on_the_host():
    source = "".join(map(inspect.getsource, CASES))
    for (owner, alias), on_host in NOT_LOWERED.items():
        public = getattr(owner, "__all__", None) or dir(owner)
        routines = {name for name in public if inspect.isroutine(getattr(owner, name))}
        names = {name for name in routines if not name.startswith(("_", "tree_"))}
        assert names - set(re.findall(rf"\b{alias}\.(\w+)", source)) == set(on_host.split())


@pytest.mark.quick("criteria")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.usefixtures("beside_a_gpu")
def test_a_gpu_gets_no_callback_no_cpu_call_and_no_rounded_product(case):
    found = faults(and_its_gradient(case), X)
    assert not found, str(found)
