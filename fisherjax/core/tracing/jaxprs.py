"""From a jaxpr to a `Program`, and back for the bodies of loops."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.scipy.special import betaln

from fisherjax.core.runtime.precision import retyped
from fisherjax.core.tracing.primitives import (
    COMPARISONS,
    ELEMENTWISE,
    MARKS,
    SMOOTH_FUNCTIONS,
    SMOOTH_RULES,
)
from fisherjax.core.tracing.program import Op, Program, Var, cast
from fisherjax.errors import ModelError

# The parameter that holds the body, for calls that are inlined and for control flow.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
_JITTED: dict[Any, Any] = {"betaln": (betaln, 2), "sinc": (jnp.sinc, 1)}  # and their operands
_WRITES = ("new_ref", "ref", "swap", "addupdate")  # a `Program` knows data flow only
_DTYPES = ("new_dtype", "dtype", "preferred_element_type", "out_dtype")
_JAX_SOURCE = Path(jax.__file__).parent / "_src"
_STRUCTURES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants of an open or a closed jaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def nested(value: object) -> Iterator[Any]:
    """The jaxprs in the parameters of an equation."""
    if isinstance(opened(value)[0], Jaxpr):
        yield opened(value)[0]
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested(item)


def jax_function(eqn: JaxprEqn) -> str | None:
    """The name of the function that `eqn` calls, if it is plain mathematics of JAX's own."""
    body = eqn.params.get("call_jaxpr") or eqn.params.get("jaxpr")
    if body is None or eqn.primitive.name not in ("jit", "custom_jvp_call"):
        return None
    info, rule = opened(body)[0].debug_info, eqn.params.get("jvp_jaxpr_fun")
    # A wrapper reports the source of what it wraps.
    has_own_rule = rule and _JAX_SOURCE not in Path(rule.debug_info.func_filename or "").parents
    return info.func_name.lstrip("_") if _is_mathematics(info) and not has_own_rule else None


def _is_mathematics(info: Any) -> bool:
    """JAX's transformations, at the top level, and its control flow wrap the user's own code."""
    folder = Path(info.func_filename or "").parent
    return _JAX_SOURCE in folder.parents and folder.name != "control_flow"


def fingerprint(value: Any) -> Any:
    """A hashable value that is equal for two parameters of an equation only if they act alike."""
    if isinstance(opened(value)[0], Jaxpr):
        jaxpr, consts = opened(value)
        if jaxpr not in _STRUCTURES:  # a jitted function brings the same jaxpr to every trace
            _STRUCTURES[jaxpr] = structure(jaxpr)
        return _STRUCTURES[jaxpr], fingerprint(consts)
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, dict):
        # A derivative rule is a new thunk in every trace: see `has_foreign_rules`.
        return tuple((k, fingerprint(v)) for k, v in value.items() if k != "out_trees")
    if hasattr(value, "call_wrapped"):
        return value.debug_info.func_src_info
    if type(value).__name__ == "ClosedRule":  # a new wrapper of a `custom_vmap` rule
        return value.rule
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, float | complex) or (hasattr(value, "__array__") and not callable(value)):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()  # bytes tell 0.0 from -0.0, and match NaN
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _literal_key(literal: Any) -> Any:
    return literal.aval.dtype, fingerprint(literal.val)


def float_literals(jaxpr: Any) -> dict[Any, Any]:
    """Returns the numbers outside its loops that could as well be arguments, by their keys.

    The analysis of a program tells 0 and inf from other numbers, so they could not.
    """
    atoms: Any = (atom for eqn in jaxpr.eqns for atom in eqn.invars if isinstance(atom, Literal))
    return {
        _literal_key(atom): np.asarray(atom.val, atom.aval.dtype)
        for atom in atoms
        if atom.aval.dtype.kind == "f" and not atom.aval.shape and 0 < abs(atom.val) < math.inf
    }


def loop_bodies(jaxpr: Any) -> Iterator[Any]:
    """Yields the bodies of its control flow, apart from what is inside a `jit`."""
    for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive.name != "jit"):
        for body in nested(eqn.params):
            if eqn.primitive.name in (*_BODIES, "remat2"):
                yield body
            yield from loop_bodies(body)


def structure(jaxpr: Any, blanks: Iterable[Any] = ()) -> Any:
    """Returns the fingerprint of a jaxpr, with its literals and nested constants but not its own.

    The literals whose keys are among the `blanks` count only by their place there.
    """
    number = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    types = tuple((var.aval.shape, var.aval.dtype) for var in number)
    places = {key: (key[0], i) for i, key in enumerate(blanks)}

    def refer(atom: Any) -> Any:
        return places.get(key := _literal_key(atom), key) if type(atom) is Literal else number[atom]

    eqns = []
    for eqn in jaxpr.eqns:
        eqns.append((eqn.primitive, fingerprint(eqn.params), *map(refer, eqn.invars)))
        number.update((var, (len(eqns), i)) for i, var in enumerate(eqn.outvars))  # type: ignore[misc]
    return types, tuple(eqns), tuple(map(refer, jaxpr.outvars))


def has_foreign_rules(jaxpr: Any) -> bool:
    """Whether some derivative comes from Python code that the jaxpr does not show."""
    return any(map(_is_foreign, jaxpr.eqns))


def _is_foreign(eqn: JaxprEqn) -> bool:
    if any(hasattr(value, "call_wrapped") for value in eqn.params.values()):
        return jax_function(eqn) is None
    return any(map(has_foreign_rules, nested(eqn.params)))


def flatten(closed: Any, dtype: np.dtype, *, hoist: Iterable[Any] | None = None) -> Program:
    """Inline calls, merge repeated operations, drop unused ones, and make every float `dtype`.

    With `hoist`, its constants and then the `float_literals` of these keys become its last inputs.
    """
    ops: dict[Any, Op] = {}
    literals: dict[Any, Var] = {}
    hoisted = {key: Var((), dtype) for key in hoist or ()}

    def new(aval: Any, value: Any = None) -> Var:
        kind = retyped(aval.dtype, dtype)
        if value is not None and not isinstance(value, jax.Array):
            value = np.asarray(value, aval.dtype)
        return Var(aval.shape, kind, None if value is None else cast(value, kind))

    def inline(jaxpr: Any, consts: Sequence[Var], args: Sequence[Var]) -> list[Var]:
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def is_hoisted(atom: Any) -> bool:
            return jaxpr is outermost and type(atom) is Literal and _literal_key(atom) in hoisted

        def read(atom: Any) -> Var:
            if not isinstance(atom, Literal):
                return env[atom]
            if is_hoisted(atom):
                return hoisted[_literal_key(atom)]
            return literals.setdefault(_literal_key(atom), new(atom.aval, atom.val))

        for eqn in jaxpr.eqns:
            if (domain := _numpyro_domain(eqn)) and not is_hoisted(eqn.invars[1]):
                free = read(eqn.invars[0])
                env[eqn.invars[0]] = marked = Var(free.shape, free.dtype)
                ops[marked] = Op("copy", lambda v: [v], (free,), (marked,), domain)
            name, inputs = _name(eqn), tuple(map(read, eqn.invars))
            if name in _WRITES:
                raise ModelError(
                    "The log-likelihood writes to a jax.Ref. Use array.at[...].set(...) instead."
                )
            outputs: Sequence[Var]
            if name in _CALLS:
                body, values = opened(eqn.params[_CALLS[name]])
                outputs = inline(body, constants(body, values), inputs)
            elif name == "pvary" or (
                name == "convert_element_type"
                and (inputs[0].dtype == retyped(eqn.params["new_dtype"], dtype))
            ):  # see `varying`
                outputs = inputs
            else:
                action = eqn if _is_foreign(eqn) else (name, fingerprint(eqn.params))
                same = action, inputs
                if same not in ops:
                    ops[same] = _op(eqn, inputs, tuple(new(v.aval) for v in eqn.outvars), dtype)
                outputs = ops[same].outputs
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def constants(jaxpr: Any, values: Sequence[Any]) -> list[Var]:
        return [new(var.aval, value) for var, value in zip(jaxpr.constvars, values, strict=True)]

    outermost, values = opened(closed)
    args = [new(var.aval) for var in outermost.invars]
    consts = constants(outermost, values if hoist is None else [None] * len(values))
    outputs = inline(outermost, consts, args)
    inputs = tuple(args) if hoist is None else (*args, *consts, *hoisted.values())
    return Program(inputs, tuple(ops.values()), ()).part(inputs, outputs)


def _numpyro_domain(eqn: Any) -> dict[str, Any] | None:
    """Returns the `domain` in which NumPyro wants the first operand, if `eqn` shows it.

    Under a trace it tests a distribution's arguments and drops the verdict, and it clips a
    probability. Either way the density is finite outside its domain. The entries of a simplex are
    inside it `together`, or not at all.
    """
    name = eqn.params.get("name", eqn.primitive.name)
    if name not in ("gt", "ge", "lt", "le", "clip") or isinstance(eqn.invars[0], Literal):
        return None
    if eqn.invars[0].aval.dtype.kind != "f" or not (traceback := eqn.source_info.traceback):
        return None
    frames = [f.function_name for f in traceback.frames if "numpyro" in f.file_name]
    callers = {part for frame in frames for part in frame.split(".")}
    if name == "clip":
        return {"domain": (0, 1), "together": False} if "clamp_probs" in callers else None
    if "validate_args" not in callers or not isinstance(end := eqn.invars[1], Literal):
        return None
    ends = (float(end.val), math.inf) if name[0] == "g" else (-math.inf, float(end.val))
    return {"domain": ends, "together": "_Simplex" in callers and eqn.invars[0].aval.ndim > 0}


def _name(eqn: JaxprEqn) -> str:
    """The name of the primitive, or of the function if its derivatives are known to be right."""
    function = jax_function(eqn)
    has_rule = eqn.primitive.name == "custom_jvp_call" or _is_original(eqn, function)
    if function is None or not has_rule or function not in SMOOTH_RULES | SMOOTH_FUNCTIONS:
        return eqn.primitive.name
    return eqn.primitive.name if function in ELEMENTWISE and _is_transformed(eqn) else function


def _is_original(eqn: Any, function: str | None) -> bool:
    """Whether `eqn` is JAX's own `jit` of that function, and not the user's of its gradient."""
    if function not in _JITTED or len(eqn.invars) != _JITTED[function][1]:
        return False
    types = tuple((var.aval.shape, var.aval.dtype) for var in eqn.invars)
    is_private = eqn.params["name"].startswith("_")  # which no user has wrapped
    return is_private or fingerprint(eqn.params["jaxpr"]) == _original(function, types)


@lru_cache(maxsize=32)
def _original(function: str, types: Any) -> Any:
    arguments = (jax.ShapeDtypeStruct(*each) for each in types)
    call = opened(jax.make_jaxpr(_JITTED[function][0])(*arguments))[0].eqns[-1]
    return fingerprint(call.params.get("jaxpr"))


def _is_transformed(eqn: Any) -> bool:
    """Whether the user's own `vmap` or `grad` has left an elementwise function only its name."""
    return (
        len(eqn.outvars) > 1
        or len(eqn.invars) > 2
        or any(var.aval.ndim not in (0, eqn.outvars[0].aval.ndim) for var in eqn.invars)
        or _transposes(eqn)
    )


def _transposes(eqn: JaxprEqn) -> bool:
    inner = (e for jaxpr in nested(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name == "transpose" or any(map(_transposes, inner))


def _inside(eqn: JaxprEqn) -> tuple[frozenset[str], int]:
    """The names of the operations in a box that matter, and the numbers that they all compute."""
    names: set[str] = set()
    work = 0
    if _name(eqn) not in SMOOTH_RULES:
        for inner in (e for jaxpr in nested(eqn.params) for e in jaxpr.eqns):
            inner_names, inner_work = _inside(inner)
            names |= inner_names | _own_names(inner)
            work += inner_work + sum(getattr(var.aval, "size", 0) for var in inner.outvars)
    if jax_function(eqn) in SMOOTH_FUNCTIONS:
        names = set()
    elif eqn.primitive.name == "custom_linear_solve":  # its derivative is that of an exact solution
        is_exact = "triangular_solve" in names and names.isdisjoint(_BODIES)
        names = set() if is_exact else names | {"iterative_solve"}
    return frozenset(names - _CALLS.keys()), work * eqn.params.get("length", 1)


def _own_names(eqn: Any) -> set[str]:
    """A comparison of integers bends nothing, but the truncation that made them may."""
    name = _name(eqn)
    if name in COMPARISONS and eqn.invars[0].aval.dtype.kind in "iub":
        return set()
    if name == "convert_element_type" and eqn.invars[0].aval.dtype.kind == "f":
        return {"floor" if eqn.outvars[0].aval.dtype.kind in "iub" else name}
    return {name}


def largest_value(jaxpr: Any) -> int:
    """The most numbers in a value that is computed."""
    sizes = [getattr(var.aval, "size", 0) for eqn in jaxpr.eqns for var in eqn.outvars]
    inner = (largest_value(body) for eqn in jaxpr.eqns for body in nested(eqn.params))
    return max([1, *sizes, *inner])


def evaluate(jaxpr: Any, consts: Sequence[Any], *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, consts, *args)


def _op(eqn: JaxprEqn, inputs: tuple[Var, ...], outputs: tuple[Var, ...], dtype: np.dtype) -> Op:
    params = dict(eqn.params)
    # A box, and what reads bits or leaves JAX, keeps the types that it was traced with.
    name = eqn.primitive.name
    rigid = any(nested(params)) or "bitcast" in name or "callback" in name or "ffi" in name
    if not rigid:
        params |= {k: retyped(params[k], dtype) for k in _DTYPES if params.get(k) is not None}
    if name == "pure_callback":  # rows are always mapped over
        params["vmap_method"] = params["vmap_method"] or "sequential"
    run = partial(_bind, eqn, params, rigid, outputs)
    return Op(_name(eqn), run, inputs, outputs, params, *_inside(eqn), eqn)


def _bind(
    eqn: Any, params: dict[str, Any], rigid: bool, outputs: Sequence[Var], *args: Any
) -> list[Any]:
    if rigid:
        args = tuple(cast(arg, var.aval.dtype) for arg, var in zip(args, eqn.invars, strict=True))
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    results = result if eqn.primitive.multiple_results else [result]
    return [cast(value, var.dtype) for value, var in zip(results, outputs, strict=True)]


def is_sealed(op: Op) -> bool:
    """Whether `op` is a box that `rewrite_bodies` leaves shut, and not a function of JAX's own."""
    if op.eqn is None or jax_function(op.eqn):
        return False
    return op.name not in _BODIES or _is_foreign(op.eqn)


def rewrite_bodies(
    op: Op, dtype: np.dtype, rewrite: Callable[[Program, Sequence[Var], dict[Var, Var]], Program]
) -> Op:
    """`op` with `rewrite(body, operands, carries)` for each body, if it is control flow.

    `carries` maps an input of the body to the output that feeds it.
    Solvers from other libraries, known by their own derivative rules, are left as they are.
    """
    if op.name not in _BODIES or _is_foreign(op.eqn):
        return op
    added: set[str] = set()

    def rewritten(closed: Any) -> Any:
        invars, outvars = opened(closed)[0].invars, opened(closed)[0].outvars
        # In every kind of control flow, the body's inputs are the last of the operands.
        program, operands = flatten(closed, dtype), op.inputs[len(op.inputs) - len(invars) :]
        # What a scan slices or stacks has one more axis outside. Carries end the other inputs.
        whole = [v for v, w in zip(program.inputs, operands, strict=True) if v.shape == w.shape]
        fed = [v for v, w in zip(program.outputs, op.outputs, strict=True) if v.shape == w.shape]
        carries = {} if op.name == "cond" else dict(zip(whole[::-1], fed[::-1], strict=False))
        program = rewrite(program, operands, carries)
        added.update(*(inner.names for inner in program.ops))

        def body(*args: Any) -> list[Any]:
            return [cast(r, v.aval.dtype) for r, v in zip(program(*args), outvars, strict=True)]

        return jax.make_jaxpr(body)(*(var.aval for var in invars))

    bodies = op.params[_BODIES[op.name]]
    bodies = tuple(map(rewritten, bodies)) if op.name == "cond" else rewritten(bodies)
    params = {**op.params, _BODIES[op.name]: bodies}
    run = partial(_bind, op.eqn, params, True, op.outputs)
    return dataclasses.replace(
        op, run=run, params=params, contains=op.contains | (added & {"outside", *MARKS})
    )
