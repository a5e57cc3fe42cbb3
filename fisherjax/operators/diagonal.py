"""The exact diagonal, without a gradient for each row in the weights of dense layers.

If W is used once, in δ = W a, a row's derivatives in W are those in δ times the entries of a. So
the diagonal is one product of the squares of a with the diagonal in δ.
"""

from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.engine.cuts.cut import Values
from fisherjax.core.runtime.compiling import jit
from fisherjax.core.runtime.control import equal_groups
from fisherjax.core.runtime.precision import full_products
from fisherjax.core.tracing.modes import over_basis
from fisherjax.core.tracing.program import Op, Program, Var, split_like, total_size
from fisherjax.information.expectation.job import Point
from fisherjax.operators.form import Form
from fisherjax.operators.product import Chunks, outputs, over_chunks

type _Arrays = list[jax.Array]

_NUMBERS = 1 << 22  # in flight
_COLUMNS = 16  # of a Hessian, at once


class _Layer(NamedTuple):
    piece: Var
    product: Op
    activation: Var


def _dense_layer(program: Program, piece: Var) -> _Layer | None:
    """Returns the one product with a vector that reads `piece`, or None if there is none."""
    weights = piece
    while weights not in program.outputs and len(program.consumers.get(weights, ())) == 1:
        (op,) = program.consumers[weights]
        if op.name == "dot_general" and op.inputs[0] is not op.inputs[1]:
            side = 1 - op.inputs.index(weights)
            contracted, batch = (axes[side] for axes in op.params["dimension_numbers"])
            a = op.inputs[side]
            free = [size for i, size in enumerate(a.shape) if i not in (*contracted, *batch)]
            is_vector = np.prod(free) == 1 and a.dtype.kind == "f"
            return _Layer(piece, op, a) if is_vector else None
        if op.name not in ("reshape", "transpose", "squeeze"):
            break
        weights = op.outputs[0]
    return None


@lru_cache(maxsize=128)
def _perturbed(form: Form) -> tuple[list[_Layer], Program]:
    """Returns the dense layers, and the program with an input added to the result of each."""
    program, layers = form.program, dict[Op, _Layer]()
    for piece in form.pieces:
        if layer := _dense_layer(program, piece):
            layers.setdefault(layer.product, layer)
    nudges = {op: Var(op.outputs[0].shape, op.outputs[0].dtype) for op in layers}

    def nudged(op: Op) -> Op:
        inputs = (*op.inputs, nudges[op])
        return replace(op, run=lambda a, b, e: [op.run(a, b)[0] + e], inputs=inputs)

    ops = tuple(nudged(op) if op in layers else op for op in program.ops)
    results = (*form.varying, *(layer.activation for layer in layers.values()))
    return list(layers.values()), Program((*nudges.values(), *program.inputs), ops, results)


@jit(0, 1)
def diagonal(form: Form, observed: bool, at: Chunks) -> jax.Array:
    with full_products(np.dtype(at.theta.dtype)):
        return form.joined(over_chunks(partial(_of_chunk, form, observed), at))


def _of_chunk(form: Form, observed: bool, point: Point, weights: jax.Array) -> list[jax.Array]:
    """Returns a chunk's diagonal, a few rows at a time: each has derivatives of its own."""
    (layers, program), n = _perturbed(form), point.n
    width = total_size((*program.inputs[: len(layers)], *form.pieces))
    width -= total_size(layer.piece for layer in layers)
    columns = _COLUMNS if observed else total_size(form.varying)
    batches, size = equal_groups(n, _NUMBERS // (columns * (width + columns)))
    data = [jnp.resize(leaf, (batches, size, *leaf.shape[1:])) for leaf in point.data]
    weights = jnp.pad(weights, [(0, batches * size - n)] + [(0, 0)] * (weights.ndim - 1))
    at = Chunks(point.theta, point.consts, data, weights.reshape(batches, size, *weights.shape[1:]))
    return over_chunks(partial(_of_rows, form, observed), at)


def _of_rows(form: Form, observed: bool, point: Point, weights: jax.Array) -> list[jax.Array]:
    (layers, program), (theta, consts, data, n) = _perturbed(form), point
    pieces, count = dict(zip(form.pieces, form.cut(theta), strict=True)), len(form.varying)
    others = [var for var in pieces if var not in {layer.piece for layer in layers}]
    nudges, run = program.inputs[: len(layers)], form.body.reversible(program)
    at = [jnp.zeros(var.shape, var.dtype) for var in nudges] + [pieces[var] for var in others]

    def moved(row: Values, at: _Arrays) -> tuple[_Arrays, _Arrays]:
        own = pieces | dict(zip(others, at[len(layers) :], strict=True))
        values = run(*at[: len(layers)], *own.values(), *row, *consts)
        return values[:count], values[count:]

    def of_sandwich(row: Values, cotangents: _Arrays, F: jax.Array) -> tuple[_Arrays, _Arrays]:
        _, pull, activations = jax.vjp(partial(moved, row), at, has_aux=True)

        def entries(J: jax.Array) -> jax.Array:
            blocks = J.reshape(-1, F.shape[-1], J[0].size)
            weighted = F * blocks if F.shape[-1] == 1 else F @ blocks
            return jnp.maximum((weighted * blocks).sum(axis=(0, 1)), 0).reshape(J.shape[1:])

        return list(map(entries, jax.vmap(pull)(cotangents)[0])), activations

    def of_hessian(row: Values, w: jax.Array) -> tuple[_Arrays, _Arrays]:
        def loss(flat: jax.Array) -> jax.Array:
            return -jnp.sum(w * moved(row, split_like(flat, (*nudges, *others)))[0][0])

        flat = jnp.concatenate([value.ravel() for value in at])
        along = form.body.modes(2).hessian_product(jax.grad(loss), flat)[1]
        entries = over_basis(lambda unit: along(unit) @ unit, flat.size, flat.dtype, _COLUMNS)
        return split_like(entries, (*nudges, *others)), moved(row, at)[1]

    if observed:
        sizes, activations = jax.vmap(of_hessian)(data, weights)
    else:
        values = outputs(form, list(pieces.values()), consts, data, n)
        head = form.head(values, point, moving := values[:count])
        pull = jax.linear_transpose(head.columns, moving)
        shape = jax.eval_shape(head.columns, moving).shape
        pull_each = jax.vmap(lambda unit: pull(jnp.broadcast_to(unit, shape))[0], out_axes=1)
        cotangents = pull_each(jnp.eye(shape[1], dtype=theta.dtype))
        sizes, activations = jax.vmap(of_sandwich)(data, cotangents, head.weighted(weights))

    found = {var: own.sum(axis=0) for var, own in zip(others, sizes[len(layers) :], strict=True)}
    for layer, own, a in zip(layers, sizes, activations, strict=False):
        part = form.program.part((layer.piece, layer.activation), layer.product.outputs)

        def forward(piece: jax.Array, part: Program = part, a: jax.Array = a) -> jax.Array:
            return jax.vmap(lambda squares: part(piece, squares)[0])(a**2)

        (found[layer.piece],) = jax.linear_transpose(forward, pieces[layer.piece])(own)
    return [found[var] for var in pieces]
