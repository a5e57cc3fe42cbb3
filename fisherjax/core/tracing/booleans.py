"""Booleans in the data are 0 and 1, so that `a + b` counts, unless they are needed as masks."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fisherjax.core.runtime.arrays import Array, PyTree
from fisherjax.core.runtime.precision import widened
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.program import Op, Var
from fisherjax.core.tracing.trace import trace
from fisherjax.errors import ModelError

_INDEXING = "gather", "scatter"
Types = list[jax.ShapeDtypeStruct]


def with_booleans(
    traced: Callable[[Types], tuple[Likelihood, list[Array]]], given: Types, working: np.dtype
) -> tuple[Likelihood, list[Array], Types]:
    """Returns `traced(types)`, and the widened `types` in which it must see these leaves."""
    booleans = {i for i, leaf in enumerate(given) if leaf.dtype == bool}

    def attempt(kept: set[int]) -> tuple[Likelihood, list[Array], Types]:
        types = [
            leaf if i in kept else jax.ShapeDtypeStruct(leaf.shape, widened(leaf.dtype, working))
            for i, leaf in enumerate(given)
        ]
        return *traced(types), types

    try:
        found = attempt(set())
    except ModelError:
        raw_keys = {i for i, leaf in enumerate(given) if leaf.dtype == np.uint32 and leaf.shape}
        if not booleans | raw_keys:
            raise
        return attempt(booleans | raw_keys)
    # `v[mask]` has no fixed shape, and must not pass for v[0] and v[1].
    indices, in_loops = (_reaching(found[0], booleans, f) for f in (_may_select, _hidden_indices))
    if indices or in_loops:
        try:
            attempt(indices | in_loops)
        except ModelError as error:
            if indices or isinstance(error.__cause__, jax.errors.NonConcreteBooleanIndexError):
                raise ModelError(
                    "A boolean array is used as an index. In place of v[mask], write "
                    "jnp.where(mask, v, 0). To index by 0 and 1, pass it as integers."
                ) from error
    return attempt(masks) if (masks := inverted(found[0], booleans)) else found


def seen_types(fn: Callable[..., PyTree], given: Types, working: np.dtype) -> Types:
    """Returns the types in which `fn` must see these leaves, as a likelihood would."""

    def results(nothing: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        return [nothing, *map(jnp.asarray, jax.tree.leaves(fn(*leaves)))]

    def traced(types: Types) -> tuple[Likelihood, list[Array]]:
        return trace(results, jax.ShapeDtypeStruct((), working), types, 0, [], origins=None)

    if not any(leaf.dtype == bool for leaf in given):
        return [jax.ShapeDtypeStruct(v.shape, widened(v.dtype, working)) for v in given]
    return with_booleans(traced, given, working)[2]


def inverted(likelihood: Likelihood, among: set[int]) -> set[int]:
    """Returns the leaves that may reach a `~` as integers, for which `~1` is -2."""
    return _reaching(likelihood, among, lambda op: op.inputs if "not" in op.names else ())


def _may_select(op: Op) -> Sequence[Var]:
    """Returns the operands that may be an index with as many entries as the axis that it reads."""
    fits = op.name.startswith(_INDEXING) and set(op.inputs[1].shape[:-1]) & set(op.inputs[0].shape)
    return op.inputs[1:2] if fits else ()


def _hidden_indices(op: Op) -> Sequence[Var]:
    return op.inputs if any(name.startswith(_INDEXING) for name in op.contains) else ()


def _reaching(
    likelihood: Likelihood, among: set[int], operands: Callable[[Op], Sequence[Var]]
) -> set[int]:
    """Returns the leaves that reach such operands without passing through a float."""
    if not among:
        return set()
    program = likelihood.program
    targets = {
        v for op in program.ops for v in operands(op) if jnp.issubdtype(v.dtype, jnp.integer)
    }
    return {
        i
        for i, leaf in zip(likelihood.read, likelihood.data, strict=True)
        if i in among and targets & program.downstream([leaf], lambda _, v: not v.inexact)
    }
