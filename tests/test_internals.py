"""Each private name of JAX still means what we take it to, and no other module uses one."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from jax.scipy import special

import fisherjax as fj
from fisherjax.core.runtime import internals
from fisherjax.core.tracing.jaxprs.equations import nested
from fisherjax.core.tracing.jaxprs.flatten import flatten

ONES = np.ones(3)


def own(v):
    return jax.lax.add(v, v)


def equation(f):
    return jax.make_jaxpr(lambda v: f(v))(ONES).eqns[-1]


def test_only_one_module_names_them():
    private = r"\bjax\.(_|core\b)|debug_info|source_info|call_wrapped|call_jaxpr|_impl\b|xla_"
    for path in Path(fj.__file__).parent.rglob("*.py"):
        text = path.read_text("utf-8").replace("def_impl", "")
        assert path.stem == "internals" or not re.search(private, text), path
        assert path.parent.name == "jaxprs" or not re.search(r"\.(eqns|invars)\b", text), path


def test_tracers_and_the_outermost_call():
    seen = []
    for transform in jax.jit, jax.vmap, jax.jacrev:
        jax.eval_shape(transform(lambda v: seen.append((v, internals.is_outermost())) or v), ONES)
    assert all(isinstance(v, internals.Tracer) and not outermost for v, outermost in seen)
    assert len(seen) == 3 and internals.is_outermost()
    assert not isinstance(jnp.ones(1), internals.Tracer)


def test_a_jaxpr_runs_and_the_quick_option_is_accepted():
    closed = jax.make_jaxpr(jnp.sum)(ONES)
    run = jax.jit(lambda v: internals.evaluate(closed, [], v), compiler_options=internals.QUICK)
    assert run(ONES) == [3]


CALLERS = {
    "jit": jax.jit(jnp.sin),
    "remat2": jax.checkpoint(jnp.sin),
    "scan": lambda v: jax.lax.scan(lambda c, u: (c + u, None), 0.0, v)[0],
    "while": lambda v: jax.lax.while_loop(lambda u: u[0] < 3, jnp.exp, v),
    "cond": lambda v: jax.lax.cond(v[0] > 0, jnp.sin, jnp.cos, v),
}


@pytest.mark.parametrize("name", CALLERS)
def test_where_a_body_is_kept(name):
    eqn = equation(CALLERS[name])
    assert eqn.primitive.name == name
    assert list(nested(eqn.params[(internals.CALLS | internals.BODIES)[name]]))


def test_the_rules_of_a_users_function():
    forward, reverse = jax.custom_jvp(own), jax.custom_vjp(own)
    forward.defjvp(lambda primals, tangents: (own(*primals), own(*tangents)))
    reverse.defvjp(lambda v: (own(v), None), lambda _, change: (own(change),))
    batched = jax.custom_batching.custom_vmap(own)
    batched.def_vmap(lambda size, axes, v: (own(v), True))
    for f in forward, reverse, batched:
        first, second = ([*map(internals.rule_key, equation(f).params.values())] for _ in "12")
        assert any(first) and first == second
    params = equation(forward).params
    assert internals.is_rule(internals.jvp_rule(params))
    assert internals.defined_as(params[internals.RULED_BODY]) == ("own", Path(__file__))
    assert {internals.RULED_BODY, internals.RULE_THUNK} <= equation(reverse).params.keys()


def test_whose_code_an_equation_comes_from():
    file = internals.defined_as(equation(jnp.sinc).params["jaxpr"])[1]
    assert internals.is_mathematics(file) and not internals.is_mathematics(Path(__file__))
    for f in jax.grad, jax.lax.scan:
        wrapper = Path(inspect.unwrap(f).__code__.co_filename)
        assert internals.SOURCE in wrapper.parents and not internals.is_mathematics(wrapper)
    assert ("own", Path(__file__)) in internals.callers(equation(own))


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (special.logsumexp, internals.LOGSUMEXP),
        (jnp.i0, internals.I0),
        (special.i1, "i1"),
    ],
)
def test_the_names_of_special_functions(f, name):
    assert name in {op.name for op in flatten(jax.make_jaxpr(f)(ONES), np.dtype(float)).ops}


def test_the_settings_for_new_forms_of_trace():
    names = [form.name for form in internals.NEW_TRACE_FORMS]
    assert names == ["jax_remat3", "jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3"]


@pytest.mark.parametrize("version", ["0.10.2", "0.11.2", "0.12.1.dev3"])
def test_an_excluded_jaxlib_is_refused_on_a_cpu_only(version, monkeypatch):
    monkeypatch.setattr(jaxlib, "__version__", version)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(fj.FisherError, match=f"jaxlib {version}.*upgrade"):
        fj.observed(lambda p, y: -((y - p) ** 2), 0.0, ONES)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert fj.Fisher([[4.0]], ["a"]).stderr() == {"a": 0.5}


def test_an_error_inside_a_callback_is_told_from_others():
    def give_up(v):
        raise RuntimeError("No solution.")

    def call(v):
        return jax.pure_callback(give_up, jax.ShapeDtypeStruct((), float), v)

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as at_run_time:
        jax.jit(call)(1.0).block_until_ready()
    with pytest.raises(ValueError, match="callbacks do not support") as in_the_trace:
        jax.grad(call)(1.0)
    assert internals.is_from_callback(at_run_time.value)
    assert not internals.is_from_callback(in_the_trace.value)
