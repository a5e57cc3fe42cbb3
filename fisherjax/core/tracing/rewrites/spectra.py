"""Sums and products over eigenvalues, with derivatives where eigenvalues are tied.

The sum of f over the eigenvalues of A is tr f(A), which is as smooth as f. JAX differentiates each
eigenvalue by itself, and so divides by the gaps between them. Any other use of a tied eigenvalue
may have no derivative, and is left as it is.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fisherjax.core.runtime.arrays import PyTree
from fisherjax.core.tracing.branches import guard
from fisherjax.core.tracing.primitives import COMPARISONS, ELEMENTWISE, LOGIC
from fisherjax.core.tracing.program import Op, Program, Var

Function = Callable[[Array], Array]

_EACH = ELEMENTWISE | COMPARISONS | (LOGIC - {"reduce_and", "reduce_or"})
_ORDER = 3  # of the last derivative that `_expansion` has
_ROUNDING = 8  # of a derivative of f, in units of its last digit
_product = partial(jnp.matmul, precision="highest")


def with_traces(program: Program, active: set[Var]) -> Program:
    """Returns `program` with one operation for each sum or product over `active` eigenvalues."""
    traces: dict[Op, Op] = {}
    for eigh in program.ops:
        if eigh.name == "eigh" and eigh.inputs[0] in active and _may_tie(eigh):
            terms = _terms(program, eigh.outputs[1])
            totals = (op for op in program.ops if _is_total(op, terms))
            traces |= {op: _trace(program, eigh, terms, op) for op in totals}
    return replace(program, ops=tuple(traces.get(op, op) for op in program.ops))


def _may_tie(eigh: Op) -> bool:
    return eigh.outputs[1].shape[-1] == eigh.inputs[0].shape[-1] > 1


def _terms(program: Program, values: Var) -> set[Var]:
    """Returns the arrays that hold one function of each of `values`, along their last axis."""
    terms = {values}
    for op in program.ops:
        if terms.isdisjoint(op.inputs):
            continue
        if op.name == "broadcast_in_dim":
            old, new = op.inputs[0].shape, op.outputs[0].shape
            is_alike = op.params["broadcast_dimensions"] == tuple(range(len(new)))[-len(old) :]
        else:
            others = (var for var in op.inputs if var not in terms)
            is_alike = op.name in _EACH and all(_is_level(program, var) for var in others)
        if is_alike:
            terms.add(op.outputs[0])
    return terms


def _is_level(program: Program, var: Var) -> bool:
    """Returns whether `var` is the same all along its last axis."""
    if var.shape[-1:] in ((), (1,)):
        return True
    spread = program.made_by(var, "broadcast_in_dim")
    return spread is not None and (
        len(var.shape) - 1 not in spread.params["broadcast_dimensions"]
        or _is_level(program, spread.inputs[0])
    )


def _is_total(op: Op, terms: set[Var]) -> bool:
    if not op.inputs or not terms.issuperset(op.inputs) or op.outputs[0].dtype.kind != "f":
        return False
    if op.name == "dot_general":
        return not op.outputs[0].shape and all(len(var.shape) == 1 for var in op.inputs)
    last = len(op.inputs[0].shape) - 1
    return op.name in ("reduce_sum", "reduce_prod") and last in op.params["axes"]


def _trace(program: Program, eigh: Op, terms: set[Var], total: Op) -> Op:
    """Returns `total` as a function of the matrix, and of the other operands of its terms."""
    values = eigh.outputs[1]
    others = [var for op in program.ops for var in op.inputs if var not in terms]
    part = program.part([values, *others], total.inputs)
    operands = tuple(var for var in part.consumers if var not in terms)
    part = part.part([values, *operands], total.inputs)
    return Op(
        "eigenvalue_total",
        partial(_run, eigh, guard(part, part.inputs), total),
        (*eigh.inputs, *operands),
        total.outputs,
        contains=frozenset(name for op in part.ops for name in op.names),
        work=sum(var.size for op in (eigh, *part.ops) for var in op.outputs),
    )


def _run(eigh: Op, terms: Program, total: Op, A: Array, *operands: Array) -> list[Array]:
    is_product = total.name == "reduce_prod"

    def summand(values: Array) -> Array:
        first, *second = terms(values, *operands)
        return jnp.log(jnp.abs(first)) if is_product else first * second[0] if second else first

    A = _hermitian(A, eigh.params["lower"])
    vectors, values = eigh.run(jax.lax.stop_gradient(A))
    tied = _tied(values, *jax.lax.stop_gradient(_derivatives(summand, values)))

    def apart() -> Array:
        return total.run(*terms(eigh.run(A)[1], *operands))[0]

    def together() -> Array:
        value = total.run(*terms(values, *operands))[0]
        step = _product(vectors.mT.conj(), _product(A - jax.lax.stop_gradient(A), vectors))
        change = _zero(_expansion(summand, values, tied, step).sum(total.params.get("axes")))
        return value * jnp.exp(change) if is_product else value + change

    has_ties = (tied.sum(axis=-1) > 1).any()
    return [jax.lax.cond(has_ties, together, apart)]


def _hermitian(A: Array, lower: bool) -> Array:
    """Returns the matrix that `eigh` reads from one triangle. JAX's own derivative reads both."""
    is_read = jnp.tri(A.shape[-1], dtype=bool)
    return jnp.where(is_read if lower else is_read.T, A, A.mT.conj())


def _tied(values: Array, f1: Array, f2: Array, f3: Array) -> Array:
    """Returns which pairs are so close that a mean of f'' beats a divided difference of f'.

    A gap is measured against the pair itself. Near 0, f may have no scale that fine. That shows if
    f'' is level across the gap, or if its mean explains the change in f' to the last digits.
    """
    eps = float(jnp.finfo(values.dtype).eps)
    tolerance = eps ** (1 / 3)  # at which the errors of the two are equal
    values = jnp.broadcast_to(values, f1.shape)
    gaps, coarse = _gaps(values), abs(values).max(axis=-1, initial=1)[..., None, None]
    is_level = abs(_gaps(f2)) + abs(gaps) * _means(abs(f3)) < tolerance * _means(abs(f2))
    is_explained = abs(_gaps(f1) - gaps * _means(f2)) <= _ROUNDING * eps * _means(abs(f1))
    return abs(gaps) <= tolerance * jnp.where(is_level | is_explained, coarse, _means(abs(values)))


def _expansion(f: Function, values: Array, tied: Array, E: Array) -> Array:
    """Returns terms that sum to tr f(diag(values) + E) - tr f(diag(values)), up to order `_ORDER`.

    Order k has the divided differences of f' at k eigenvalues, times a cycle of k entries of E.
    Those at three are split over a pair that is not tied, so that no array has three axes.
    """
    f1, f2, f3 = _derivatives(f, values)
    E = jnp.broadcast_to(E, tied.shape)
    gaps = jnp.where(tied, 1, _gaps(jnp.broadcast_to(values, f1.shape)))
    divided = jnp.where(tied, _means(f2), _gaps(f1) / gaps)
    G, near, turn = divided * E, jnp.where(tied, E, 0), jnp.where(tied, 0, E / gaps)
    across = _product(E, G + divided * near) - _product(G, E + near)
    cubic = _diagonal(across, turn) + f3 / 2 * _diagonal(_product(near, E), near)
    own = jnp.diagonal(E, axis1=-2, axis2=-1).real
    beyond = own ** (_ORDER + 0.5)  # makes a higher derivative infinite, where it would be wrong
    return f1 * own + _diagonal(G, E) / 2 + cubic / 3 + beyond


@jax.custom_jvp
def _zero(change: Array) -> Array:
    """Returns `change`, which is 0 even if a derivative of f is infinite and has made it NaN."""
    return jnp.where(jnp.isnan(change), 0, change)


_zero.defjvps(lambda tangent, *_: tangent)


def _derivatives(f: Function, values: Array) -> tuple[Array, Array, Array]:
    """Returns the first three derivatives of `f`, entry by entry."""

    def with_slope(g: Callable[[Array], PyTree]) -> Callable[[Array], PyTree]:
        return lambda v: jax.jvp(g, (v,), (jnp.ones_like(v),))

    _, ((f1, f2), (_, f3)) = with_slope(with_slope(with_slope(f)))(values)
    return f1, f2, f3


def _diagonal(A: Array, B: Array) -> Array:
    """Returns the real part of the diagonal of A B."""
    return (A * B.mT).sum(axis=-1).real


def _gaps(v: Array) -> Array:
    return v[..., :, None] - v[..., None, :]


def _means(v: Array) -> Array:
    return (v[..., :, None] + v[..., None, :]) / 2
