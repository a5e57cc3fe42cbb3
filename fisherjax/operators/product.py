"""Products with the information, from a model that is linearised once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.line import Line
from fisherjax.core.engine.passes import Flags
from fisherjax.core.inputs.data import valid_weights
from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.precision import full_products
from fisherjax.information.expectation.job import Point, tested
from fisherjax.operators.form import Form


class Chunks(NamedTuple):
    """The point at which the information is taken. Rows have the leading axes (chunks, rows)."""

    theta: Array
    consts: Sequence[Array]
    data: Sequence[Array]
    weights: Array


class Linearised(NamedTuple):
    """One chunk's information is pull(F push(v)), or for a Hessian, `push` alone."""

    push: Callable[..., PyTree]
    F: jax.Array | None
    flags: Flags


def outputs(
    form: Form, pieces: list[jax.Array], consts: Sequence[Array], data: Sequence[Array], n: int
) -> list[jax.Array]:
    run = form.body.reversible(form.program)
    return jax.vmap(lambda row: run(*pieces, *row, *consts), axis_size=n)(data)


def linearised(form: Form, observed: bool, point: Point, weights: jax.Array) -> Linearised:
    (theta, consts, data, n), count, body = point, len(form.varying), form.body
    pieces = form.cut(theta)

    def run(*pieces: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        values = outputs(form, list(pieces), consts, data, n)
        return values[:count], values

    modes, F, refused = body.modes(1 + observed), None, jnp.zeros(n, bool)
    push: Callable[..., PyTree]
    if observed:
        values = run(*pieces)[1]
        gradient = jax.grad(lambda pieces: -jnp.sum(weights * run(*pieces)[0][0]))
        if modes.reverse_again:
            push = jax.tree_util.Partial(_first, jax.vjp(gradient, pieces)[1])
        else:
            push = jax.linearize(gradient, pieces)[1]
    else:
        tangent, values = _linearize(run, pieces, modes.forward)
        probe = form.cut(Line(theta, [], jnp.where(theta == 0, 1, theta)).direction)
        head = form.head(values, point, tangent(probe))
        push = jax.linearize(lambda pieces: head.columns(tangent(pieces)), pieces)[1]
        F, refused = head.weighted(weights), head.refused
    faulty, doubtful = (
        tested(p, form.outputs, values, point) for p in (body.faulty, body.doubtful)
    )
    counts = weights.reshape(n, -1).any(axis=1)
    flags = Flags(*((rows & counts).any() for rows in (faulty, doubtful, refused)))
    return Linearised(push, F, flags.including(~valid_weights(weights)))


def _first(f: Callable[..., Sequence[list[jax.Array]]], pieces: list[jax.Array]) -> list[jax.Array]:
    return f(pieces)[0]


def _linearize(run: Any, pieces: list[jax.Array], forward: bool) -> tuple[Any, Any]:
    """Returns the map from tangents of the pieces to those of the outputs; and the outputs."""
    if forward:
        _, tangent, values = jax.linearize(run, *pieces, has_aux=True)
        return lambda steps: tangent(*steps), values
    moving, pull, values = jax.vjp(run, *pieces, has_aux=True)
    return lambda steps: jax.linear_transpose(pull, moving)(tuple(steps))[0], values


def times(found: Linearised, pieces: list[jax.Array]) -> list[jax.Array]:
    pushed, F = found.push(pieces), found.F
    if F is None:
        return pushed
    blocks = pushed.reshape(len(F), -1, 1, F.shape[-1])
    return jax.linear_transpose(found.push, pieces)((F * blocks).sum(-1).reshape(pushed.shape))[0]


def over_chunks(f: Callable[..., PyTree], at: Chunks) -> PyTree:
    """Returns Σ f(point, weights)."""

    def term(chunk: tuple[Sequence[Array], Array]) -> PyTree:
        return f(Point(jnp.asarray(at.theta), at.consts, chunk[0], len(chunk[1])), chunk[1])

    first = jax.tree.map(lambda v: v[0], chunks := (at.data, at.weights))
    if len(at.weights) == 1:
        return term(first)
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, first))
    return jax.lax.scan(
        lambda total, chunk: (jax.tree.map(jnp.add, total, term(chunk)), None), start, chunks
    )[0]


@jit(0, 1)
def prepare(form: Form, observed: bool, at: Chunks) -> tuple[Linearised | None, Flags]:
    """Returns the linearisation if one chunk holds it, and flags from a trial product."""

    def tried(point: Point, weights: jax.Array) -> tuple[Linearised | None, Flags]:
        found = linearised(form, observed, point, weights)
        result = times(found, form.cut(jnp.ones_like(at.theta)))
        finite = jnp.stack([jnp.isfinite(piece).all() for piece in result])
        return found if len(at.weights) == 1 else None, found.flags.including(~finite)

    with full_products(np.dtype(at.theta.dtype)):
        return over_chunks(tried, at)


def product(
    form: Form, observed: bool, at: Chunks, kept: Linearised | None, v: list[jax.Array]
) -> list[jax.Array]:
    with full_products(np.dtype(at.theta.dtype)):
        if kept is not None:
            return times(kept, v)
        return over_chunks(lambda *chunk: times(linearised(form, observed, *chunk), v), at)
