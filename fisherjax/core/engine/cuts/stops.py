"""`stop_gradient` in a model, seen from a derivative of its information.

It hides a value from the score. But the information still depends on that value, and a gradient in
the design or in the parameters must pass through it.
"""

from dataclasses import replace
from functools import lru_cache

from fisherjax.core.engine.cuts.taps import rearranged
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import MOVES
from fisherjax.core.tracing.program import Op, Program, Var, iterates


@lru_cache
def without_stops(likelihood: Likelihood) -> Likelihood:
    """Returns the same function, with what it stops computed from a second copy of theta.

    That copy is a new last constant.
    """
    program, theta = likelihood.program, likelihood.theta
    stops = [program.producer[var] for var in likelihood.stopped]
    deciding = [op for op in stops if _only_decides(likelihood, op)]
    stops = [op for op in stops if op not in deciding and not _is_numerical(likelihood, op)]
    twins = {theta: Var(theta.shape, theta.dtype)}
    needed = set(program.part(program.inputs, [op.inputs[0] for op in stops]).ops)
    ops = []
    for op in program.ops:
        inputs = tuple(twins.get(var, var) for var in op.inputs)
        if op in stops:
            ops.append(Op("copy", lambda value: [value], inputs, op.outputs))
            continue
        ops.append(Op("copy", lambda v: [v], op.inputs, op.outputs) if op in deciding else op)
        if op in needed and inputs != op.inputs:
            outputs = tuple(Var(var.shape, var.dtype) for var in op.outputs)
            twins.update(zip(op.outputs, outputs, strict=True))
            ops.append(replace(op, inputs=inputs, outputs=outputs))
    whole = Program((*program.inputs, twins[theta]), tuple(ops), program.outputs)
    return replace(likelihood, program=whole, consts=(*likelihood.consts, twins[theta]))


def _only_decides(likelihood: Likelihood, stop: Op) -> bool:
    """Whether the value only reaches comparisons. Their switch must be seen to move with it."""
    reached = likelihood.program.downstream(stop.outputs, lambda _, var: var.inexact)
    has_loop = any(op.work and not reached.isdisjoint(op.inputs) for op in likelihood.program.ops)
    return reached.isdisjoint((likelihood.value, *likelihood.extras)) and not has_loop


def _is_numerical(likelihood: Likelihood, stop: Op) -> bool:
    """Whether the result does not depend on this value: the shift of a softmax, a solver's step."""
    program, (var,) = likelihood.program, stop.inputs
    if var in rearranged(likelihood, grow=True):
        return False
    sources = [var]
    while sources:
        if program.made_by(var := sources.pop(), "reduce_max"):
            return True
        if op := program.made_by(var, "select_n", "max", *MOVES):
            sources += op.inputs
    later = program.downstream(stop.outputs)
    return any(iterates(op) and not later.isdisjoint(op.inputs) for op in program.ops)
