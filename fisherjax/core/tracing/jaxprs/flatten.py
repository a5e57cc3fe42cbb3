"""From a jaxpr to a `Program`, and back for the bodies of loops."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from fisherjax.core.runtime.arrays import Array
from fisherjax.core.runtime.internals import BODIES, CALLS, RULED_BODY, callers
from fisherjax.core.runtime.precision import retyped
from fisherjax.core.tracing.jaxprs.equations import is_foreign, jax_function, nested, opened
from fisherjax.core.tracing.jaxprs.fingerprints import fingerprint, literal_key
from fisherjax.core.tracing.jaxprs.naming import contents, name_of
from fisherjax.core.tracing.primitives import MARKS
from fisherjax.core.tracing.program import Op, Program, Var, cast
from fisherjax.errors import ModelError

_WRITES = ("new_ref", "ref", "swap", "addupdate")  # a `Program` knows data flow only
_DTYPES = ("new_dtype", "dtype", "preferred_element_type", "out_dtype")


def flatten(closed: Any, dtype: np.dtype, *, hoist: Iterable[Hashable] | None = None) -> Program:
    """Returns the program, with calls inlined, repeats merged and every float of type `dtype`.

    With `hoist`, its constants and then the `float_literals` of these keys become its last inputs.
    """
    ops: dict[Hashable, Op] = {}
    literals: dict[Hashable, Var] = {}
    hoisted = {key: Var((), dtype) for key in hoist or ()}

    def new(aval: Any, value: Any = None) -> Var:
        kind = retyped(aval.dtype, dtype)
        if value is not None and not isinstance(value, jax.Array):
            value = np.asarray(value, aval.dtype)
        return Var(aval.shape, kind, None if value is None else cast(value, kind))

    def inline(jaxpr: Any, consts: Sequence[Var], args: Sequence[Var]) -> list[Var]:
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def is_hoisted(atom: Any) -> bool:
            return jaxpr is outermost and type(atom) is Literal and literal_key(atom) in hoisted

        def read(atom: Any) -> Var:
            if not isinstance(atom, Literal):
                return env[atom]
            if is_hoisted(atom):
                return hoisted[literal_key(atom)]
            return literals.setdefault(literal_key(atom), new(atom.aval, atom.val))

        for eqn in jaxpr.eqns:
            if (domain := _numpyro_domain(eqn)) and not is_hoisted(eqn.invars[1]):
                free = read(eqn.invars[0])
                env[eqn.invars[0]] = marked = Var(free.shape, free.dtype)
                ops[marked] = Op("copy", lambda v: [v], (free,), (marked,), domain)
            name, inputs = name_of(eqn), tuple(map(read, eqn.invars))
            if name in _WRITES:
                raise ModelError(
                    "The log-likelihood writes to a jax.Ref. Use array.at[...].set(...) instead."
                )
            outputs: Sequence[Var]
            if name in CALLS:
                body, values = opened(eqn.params[CALLS[name]])
                outputs = inline(body, constants(body, values), inputs)
            elif name == "pvary" or (
                name == "convert_element_type"
                and (inputs[0].dtype == retyped(eqn.params["new_dtype"], dtype))
            ):  # see `varying`
                outputs = inputs
            else:
                action = eqn if is_foreign(eqn) else (name, fingerprint(eqn.params))
                same = action, inputs
                if same not in ops:
                    ops[same] = _op(eqn, inputs, tuple(new(v.aval) for v in eqn.outvars), dtype)
                outputs = ops[same].outputs
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def constants(jaxpr: Jaxpr, values: Sequence[Array | None]) -> list[Var]:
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
    if eqn.invars[0].aval.dtype.kind != "f":
        return None
    functions = (function for function, file in callers(eqn) if "numpyro" in file.parts)
    within = {part for function in functions for part in function.split(".")}
    if name == "clip":
        return {"domain": (0, 1), "together": False} if "clamp_probs" in within else None
    if "validate_args" not in within or not isinstance(end := eqn.invars[1], Literal):
        return None
    ends = (float(end.val), math.inf) if name[0] == "g" else (-math.inf, float(end.val))
    return {"domain": ends, "together": "_Simplex" in within and eqn.invars[0].aval.ndim > 0}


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
    return Op(name_of(eqn), run, inputs, outputs, params, *contents(eqn), eqn)


def _bind(
    eqn: Any, params: dict[str, Any], rigid: bool, outputs: Sequence[Var], *args: Any
) -> list[jax.Array]:
    if rigid:
        args = tuple(cast(arg, var.aval.dtype) for arg, var in zip(args, eqn.invars, strict=True))
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    results = result if eqn.primitive.multiple_results else [result]
    return [cast(value, var.dtype) for value, var in zip(results, outputs, strict=True)]


def is_sealed(op: Op) -> bool:
    """Whether `op` is a box that `rewrite_bodies` leaves shut, and not a function of JAX's own."""
    return op.eqn is not None and not jax_function(op.eqn) and not _is_plain_loop(op)


def _is_plain_loop(op: Op) -> bool:
    return op.name in BODIES and not is_foreign(op.eqn)


def branches_of(cond: Op) -> list[Program]:
    """Returns the functions of its later operands among which the first chooses."""
    floats = (var.dtype for var in cond.inputs if var.dtype.kind == "f")
    dtype = next(floats, np.dtype(np.float32))
    return [flatten(body, dtype) for body in cond.params[BODIES["cond"]]]


def body_of_call(op: Op, dtype: np.dtype) -> Program | None:
    """Returns the function that `op` calls on its operands, or None if it is no such box."""
    bodies = [op.params[RULED_BODY]] if RULED_BODY in op.params else list(nested(op.params))
    if len(bodies) != 1 or op.name in BODIES:
        return None
    body = flatten(bodies[0], dtype)
    return body if [v.shape for v in body.inputs] == [v.shape for v in op.inputs] else None


def carries_of(body: Program, operands: Sequence[Var], results: Sequence[Var]) -> dict[Var, Var]:
    """Returns each input of a loop's `body` that is carried, with the output that feeds it."""
    # What a scan slices or stacks has one more axis outside. Carries end the other inputs.
    whole = [v for v, w in zip(body.inputs, operands, strict=True) if v.shape == w.shape]
    fed = [v for v, w in zip(body.outputs, results, strict=True) if v.shape == w.shape]
    return dict(zip(whole[len(whole) - len(fed) :], fed, strict=True))


def rewrite_bodies(
    op: Op, dtype: np.dtype, rewrite: Callable[[Program, Sequence[Var], dict[Var, Var]], Program]
) -> Op:
    """Returns `op` with `rewrite(body, operands, carries)` for each body, if it is control flow.

    `carries` maps an input of the body to the output that feeds it.
    Solvers from other libraries, known by their own derivative rules, are left as they are.
    """
    if not _is_plain_loop(op):
        return op
    added: set[str] = set()

    def rewritten(closed: Any) -> Any:
        invars, outvars = opened(closed)[0].invars, opened(closed)[0].outvars
        # In every kind of control flow, the body's inputs are the last of the operands.
        program, operands = flatten(closed, dtype), op.inputs[len(op.inputs) - len(invars) :]
        carries = {} if op.name == "cond" else carries_of(program, operands, op.outputs)
        program = rewrite(program, operands, carries)
        added.update(*(inner.names for inner in program.ops))

        def body(*args: jax.Array) -> list[jax.Array]:
            return [cast(r, v.aval.dtype) for r, v in zip(program(*args), outvars, strict=True)]

        return jax.make_jaxpr(body)(*(var.aval for var in invars))

    bodies = op.params[BODIES[op.name]]
    bodies = tuple(map(rewritten, bodies)) if op.name == "cond" else rewritten(bodies)
    params = {**op.params, BODIES[op.name]: bodies}
    run = partial(_bind, op.eqn, params, True, op.outputs)
    return dataclasses.replace(
        op, run=run, params=params, contains=op.contains | (added & {"outside", *MARKS})
    )
