"""The third cut: around a long `lax.scan`, whose step takes in the entrywise work on both sides."""

from dataclasses import dataclass
from functools import lru_cache

import jax
import numpy as np

from fisherjax.core.engine.cuts.cut import Cut
from fisherjax.core.engine.cuts.entrywise import acts_on_entries, for_one_entry
from fisherjax.core.engine.cuts.taps import total_work
from fisherjax.core.runtime.internals import BODIES, RULED_BODY
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.jaxprs.flatten import carries_of, flatten, is_sealed
from fisherjax.core.tracing.modes import Modes
from fisherjax.core.tracing.primitives import LINEAR_SOLVES
from fisherjax.core.tracing.program import Op, Program, Var, total_size

_LONG = 2000  # steps, from which the faster pass repays its longer compilation
_SMALL_STEP = 5000  # numbers in a step, beyond which starting a kernel costs little beside it
_LARGEST_STATE = 64  # numbers, each of which takes a derivative of every segment
# LAPACK takes each segment and each derivative in turn, which is slower than the plain scan.
_FACTORINGS = {
    *("cholesky", "lu", "qr", "geqrf", "eigh", "eig", "svd", "triangular_solve"),
    *("eigenvalue_total", "slogdet", "slogdet_lu", "solve", *LINEAR_SOLVES),
}


@dataclass(frozen=True, eq=False)
class Recursion:
    """`step(*constants, *state, *inputs)` gives the next state, and then its outputs.

    The other programs end their inputs with those of `Cut.after`.
    """

    step: Program
    operands: Program  # gives the constants, the first state and the series of inputs
    results: Program  # gives the last state and the series of outputs
    after: Program  # from those results to the value
    state: slice  # of the operands
    moving: tuple[int, ...]  # the parts of the state that have a derivative
    length: int
    reverse: bool

    @property
    def parts(self) -> int:
        return self.state.stop - self.state.start

    @property
    def moving_state(self) -> list[Var]:
        return [self.step.inputs[self.state][i] for i in self.moving]


@lru_cache(maxsize=128)
def recursion_of(cut: Cut, is_one_row: bool) -> Recursion | None:
    """Returns the longest scan through which the parameters reach a row's value, if it gains."""
    likelihood = cut.likelihood
    program = likelihood.program.part((*cut.direct, *cut.rest), [likelihood.value])
    active = program.active(cut.direct)
    scans = [op for op in program.ops if op.name == "scan" and not active.isdisjoint(op.inputs)]
    # One that serves several rows would be differentiated again for each.
    scans = [op for op in scans if is_one_row or op.outputs[0] in likelihood.per_row]
    scan = max(scans, key=lambda op: op.work, default=None)
    if cut.etas or scan is None or scan.params["length"] < _LONG or likelihood.modes(2) != Modes():
        return None
    if not all(map(_is_plain, (*scan.inputs, *scan.outputs))):
        return None
    body = flatten(scan.params[BODIES["scan"]], likelihood.theta.dtype)
    carries = carries_of(body, scan.inputs, scan.outputs)
    sources = {var for var, outer in zip(body.inputs, scan.inputs, strict=True) if outer in active}
    for _ in carries:
        reached = body.active(sources)
        sources |= {var for var, fed in carries.items() if fed in reached}
    moving = [var for var in carries if var in sources]
    if any(op.names & _FACTORINGS for op in body.ops):
        return None
    is_small = total_work(body.ops) <= _SMALL_STEP and 0 < total_size(moving) <= _LARGEST_STATE
    if not is_small:
        return None
    first = body.inputs.index(next(iter(carries)))
    places = tuple(i for i, var in enumerate(carries) if var in sources)
    return _around(program, active, scan, body, slice(first, first + len(carries)), places)


def _is_plain(var: Var) -> bool:
    """Whether it holds some real numbers, and so no complex ones and no random keys."""
    return isinstance(var.dtype, np.dtype) and var.dtype.kind != "c" and var.size > 0


def _around(
    program: Program,
    active: set[Var],
    scan: Op,
    body: Program,
    state: slice,
    moving: tuple[int, ...],
) -> Recursion:
    """Returns the recursion whose step stores no derivative that it can compute in passing."""
    length, dtype, parts = scan.params["length"], program.outputs[0].dtype, state.stop - state.start
    inputs, stacked = scan.inputs[state.stop :], scan.outputs[parts:]
    inside = _entrywise_around(program, active, scan, stacked)
    made = {*stacked, *(var for op in inside for var in op.outputs)}
    later = program.downstream(stacked)
    rest = [op for op in program.ops if op not in inside and op is not scan]
    used = [*(var for op in rest for var in op.inputs), *program.outputs]
    outputs = tuple(dict.fromkeys(var for var in used if var in made and var in later))
    read = [*inputs, *(var for op in inside for var in op.inputs)]
    given = [var for var in dict.fromkeys(read) if var not in made]
    shared = [var for var in given if var.shape[:1] != (length,)]
    series = [var for var in given if var not in shared]

    def entry(extra: tuple[Var, ...], results: tuple[Var, ...]) -> Program:
        return for_one_entry(program.part((*shared, *series, *extra), results), 1, dtype)

    feed, finish = entry((), inputs), entry(stacked, outputs)
    # These vars are those of `feed`, and stand for one entry.
    own = feed.inputs
    fed = Op("feed", guard(feed, own), own, body.inputs[state.stop :])
    done = Op("finish", guard(finish, finish.inputs), (*own, *body.outputs[parts:]), finish.outputs)
    constants = (*scan.inputs[: state.start], *shared)
    step = Program(
        (
            *body.inputs[: state.start],
            *own[: len(shared)],
            *body.inputs[state],
            *own[len(shared) :],
        ),
        (fed, *body.ops, done),
        (*body.outputs[:parts], *finish.outputs),
    )
    types = (jax.ShapeDtypeStruct(var.shape, var.dtype) for var in step.inputs)
    results = (*scan.outputs[:parts], *outputs)
    operands = program.part(program.inputs, (*constants, *scan.inputs[state], *series))
    after = program.part((*results, *program.inputs), program.outputs)
    return Recursion(
        step=flatten(jax.make_jaxpr(step.__call__)(*types), dtype),  # with its parts inlined
        operands=guard(operands, operands.inputs),
        results=program.part(program.inputs, results),
        after=guard(after, after.inputs),
        state=slice(len(constants), len(constants) + parts),
        moving=moving,
        length=length,
        reverse=scan.params["reverse"],
    )


def _entrywise_around(
    program: Program, active: set[Var], scan: Op, stacked: tuple[Var, ...]
) -> set[Op]:
    """Returns the operations along the steps that need of the scan only its outputs at each."""
    length, dtype = scan.params["length"], program.outputs[0].dtype
    later, known, found = program.downstream(scan.outputs), set(stacked), set()
    for op in program.ops:
        is_along = all(var.shape[:1] == (length,) for var in op.outputs) and all(
            var.shape[:1] in ((), (1,), (length,)) for var in op.inputs
        )
        is_ready = all(var in known or var not in later for var in op.inputs)
        moves = not active.isdisjoint(op.inputs) or not known.isdisjoint(op.inputs)
        has_own_rule = RULED_BODY in op.params and is_sealed(op)  # which one entry would lose
        if is_along and is_ready and moves and not has_own_rule and acts_on_entries(op, dtype):
            found.add(op)
            known.update(op.outputs)
    return found
