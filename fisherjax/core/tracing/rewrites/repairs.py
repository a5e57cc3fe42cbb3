"""Rewrites that correct JAX's derivatives of a function, and keep its values where it has any."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.internals import LOGSUMEXP
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.jaxprs.flatten import rewrite_bodies
from fisherjax.core.tracing.jaxprs.hidden_bands import with_hidden_bands
from fisherjax.core.tracing.likelihood import is_root_of_square
from fisherjax.core.tracing.primitives import POLES, SUMS
from fisherjax.core.tracing.program import Op, Program, Var
from fisherjax.core.tracing.ranges import Range, nan_outside, range_of
from fisherjax.core.tracing.rewrites.constant_terms import hold_constant_terms
from fisherjax.core.tracing.rewrites.indices import check_indices, from_data
from fisherjax.core.tracing.rewrites.mixtures import with_zero_weights
from fisherjax.core.tracing.rewrites.rules import RULES
from fisherjax.core.tracing.rewrites.single_precision import decide_narrowly
from fisherjax.core.tracing.rewrites.singularities import Singularities
from fisherjax.core.tracing.rewrites.spectra import with_traces
from fisherjax.core.tracing.special_cases import bands

_ARITHMETIC: dict[str, Callable[..., jax.Array]] = {
    "add": lambda a, b, _: a + b,
    "sub": lambda a, b, _: a - b,
    "mul": lambda a, b, _: a * b,
    "neg": lambda a, _: -a,
    "square": lambda a, _: a * a,
    "integer_pow": lambda a, params: a ** params["y"],
}


class Roles(NamedTuple):
    """What is known of the inputs of a program."""

    parameters: Sequence[Var] = ()
    data: Sequence[Var] = ()
    infinite: Sequence[Var] = ()  # which may hold an inf
    narrow: Mapping[Var, np.dtype] = MappingProxyType({})  # their types before they were widened
    room: float | None = math.inf  # for operations that hold constant terms. None holds none


def repair(program: Program, roles: Roles, dtype: np.dtype, in_loop: bool = False) -> Program:
    """Returns the function with the corrections in docs/errors.md, in its loops too."""
    arrays = (var for var in program.inputs if var.shape and var.inexact)
    wide = {*roles.parameters, *roles.data, *arrays} - roles.narrow.keys()
    program, narrow = decide_narrowly(program, roles.narrow, wide)
    moving, tainted = program.downstream(roles.parameters), from_data(program, roles.data)
    # A gradient in the design reaches the other inputs of a loop.
    active = program.active(program.inputs if in_loop else roles.parameters)
    infinite = program.downstream(roles.infinite)
    if any(LOGSUMEXP in op.contains for op in program.ops):  # as for the log of a probability of 0
        infinite |= Singularities.of(program, roles.parameters, roles.infinite).infinite
    residuals = moving & tainted
    age = {var: i for i, var in enumerate([*program.inputs, *program.producer])}

    def repair_body(body: Program, operands: Sequence[Var], carries: dict[Var, Var]) -> Program:
        outer = dict(zip(body.inputs, operands, strict=True))

        def reached(sources: set[Var], follow: Callable[[list[Var]], set[Var]]) -> list[Var]:
            found = [var for var in body.inputs if outer[var] in sources]
            for _ in carries:
                later = follow(found)
                found += [var for var, fed in carries.items() if fed in later and var not in found]
            return found

        inside = Roles(
            reached(moving, body.downstream),
            reached(tainted, partial(from_data, body)),
            reached(infinite, body.downstream),
            {var: narrow[v] for var, v in outer.items() if v in narrow and var not in carries},
        )
        return guard(repair(body, inside, dtype, in_loop=True), body.inputs)

    def repaired(op: Op) -> Op:
        if in_loop and bands(program, [op], moving, tainted):
            op = dataclasses.replace(op, contains=frozenset({"band"}))
        if op.name in ("max", "min") and op.outputs[0] in active:
            operands = sorted(op.inputs, key=lambda var: (var not in active, age.get(var, 0)))
            run = partial(_extreme, op.name == "max")
            return dataclasses.replace(op, run=run, inputs=tuple(operands))
        if op.name in ("xlogy", "xlog1py") and op.inputs[0] not in active:
            return dataclasses.replace(op, run=partial(_without_pole, op.name))
        if op.name == "mul" and (counted := _times_log_complement(program, op, active, tainted)):
            return counted
        if "domain" in op.params and op.inputs[0] in active:
            domain = Range(*op.params["domain"])
            if not range_of(program, op.inputs[0]).is_within(domain):
                run = partial(_confined, domain, op.params["together"])
                return dataclasses.replace(op, name="confine", run=run)
        if op.name in RULES and op.outputs[0].dtype.kind == "f":
            return dataclasses.replace(op, run=lambda *operands: [RULES[op.name](*operands)])
        if in_loop and is_root_of_square(program, op, residuals):
            return dataclasses.replace(op, contains=frozenset({"root_of_square"}))
        if _is_square(op) and (size := program.made_by(op.inputs[0], "abs")):
            return Op("square", _modulus_squared, size.inputs, op.outputs)
        if op.name == "convert_element_type" and op.outputs[0].inexact:
            return _without_overflow(program, op)
        return rewrite_bodies(with_hidden_bands(op), dtype, repair_body)

    rewritten = dataclasses.replace(program, ops=tuple(map(repaired, program.ops)))
    rewritten = with_traces(with_zero_weights(rewritten, dtype), active)
    rewritten = rewritten.part(program.inputs, program.outputs)
    if roles.room is not None:
        found = Singularities.of(rewritten, roles.parameters, roles.infinite)
        rewritten = hold_constant_terms(rewritten, found, roles.data, roles.room)
        rewritten = rewritten.part(program.inputs, program.outputs)
    return check_indices(rewritten, roles.data, roles.parameters, dtype)


def _without_overflow(program: Program, convert: Op) -> Op:
    """Returns a conversion to floats that comes before integer products, as in `income**4`.

    Sums and differences of the integers themselves stay exact.
    """

    def products(var: Var) -> list[Op]:
        op = program.made_by(var, *_ARITHMETIC)
        if op is None or not jnp.issubdtype(var.dtype, jnp.integer):
            return []
        before = [found for operand in op.inputs for found in products(operand)]
        return list(dict.fromkeys([*before, op])) if before or op.name not in SUMS else []

    ops = products(convert.inputs[0])
    if not ops:
        return convert
    made = {op.outputs[0] for op in ops}
    inputs = tuple(dict.fromkeys(var for op in ops for var in op.inputs if var not in made))

    def run(*values: jax.Array) -> list[jax.Array]:
        env = {var: convert.run(value)[0] for var, value in zip(inputs, values, strict=True)}
        for op in ops:
            env[op.outputs[0]] = _ARITHMETIC[op.name](*(env[var] for var in op.inputs), op.params)
        return [env[convert.inputs[0]]]

    return Op("arithmetic", run, inputs, convert.outputs)


def _confined(domain: Range, together: bool, value: jax.Array) -> list[jax.Array]:
    """Returns NaN outside the domain. With `together`, a whole last axis fails at once."""
    tested = value.min(axis=-1, keepdims=True) if together else value
    return [nan_outside(domain, tested, value)]


def _times_log_complement(program: Program, op: Op, active: set[Var], rows: set[Var]) -> Op | None:
    """Returns `(1 - y) * log(1 - p)` as an `xlogy`, so that a `p` rounded to 1 is no edge."""
    for count, factor in (op.inputs, op.inputs[::-1]):
        log = program.made_by(factor, "log", "log1p")
        if log and count in rows and count not in active and factor in rows and factor in active:
            name, step = ("xlogy", "sub") if log.name == "log" else ("xlog1py", "neg")
            if program.made_by(log.inputs[0], step):
                return Op(name, partial(_without_pole, name), (count, *log.inputs), op.outputs)
    return None


def _without_pole(name: str, count: jax.Array, p: jax.Array) -> list[jax.Array]:
    """Returns count · log p, which for a count of 0 has no slope even if p is rounded to 0 or 1.

    Beyond that pole it is NaN, where JAX's 0 would reward a negative mean.
    """
    at_pole = jnp.abs(p - POLES[name]) < jnp.finfo(p.dtype).tiny ** (1 / 3)
    value = RULES[name](
        jnp.asarray(count, jnp.result_type(count, p)), jnp.where((count == 0) & at_pole, 1, p)
    )
    return [nan_outside(Range(POLES[name], np.inf), p, value)]


def _is_square(op: Op) -> bool:
    return op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)


def _modulus_squared(z: jax.Array) -> list[jax.Array]:
    """Returns `abs(z)**2`, which is smooth at 0 though `abs` is not."""
    return [z.real**2 + z.imag**2 if jnp.iscomplexobj(z) else z * z]


def _extreme(larger: bool, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    """Returns `max` or `min`, with the slope at a tie that it has if `a` is just above `b`.

    JAX averages the two sides instead, which is wrong for smooth functions that are written in
    pieces: `betaln(a, b)` at a = b, or `max(z, 0) + log1p(exp(-abs(z)))` at 0.
    """
    return [jnp.where((a >= b if larger else a < b) | jnp.isnan(a), a, b)]
