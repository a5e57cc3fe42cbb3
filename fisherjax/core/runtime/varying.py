"""Calls inside the user's own `shard_map`, where a value's type says if it varies over devices.

JAX wants all operands and every loop's carry to agree in that, and sums a derivative over the
devices if it is in a value that does not vary. Our work is local to a device. So all arguments are
made to vary, and the type is set aside until the results come back.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fisherjax.core.runtime.arrays import PyTree, is_traced

_retype = Primitive("retype")  # the identity, from the axes `old` to `new`
_retype.def_impl(lambda value, **_: value)
mlir.register_lowering(_retype, lambda _, value, **__: [value])
ad.deflinear2(_retype, lambda change, _, old, new: [_retype.bind(change, old=new, new=old)])
batching.defvectorized(_retype)


def _retyped(aval: Any, old: frozenset[str], new: frozenset[str]) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(sharding=sharding, manual_axis_type=jax.sharding.ManualAxisType(varying=new))


_retype.def_abstract_eval(_retyped)


def _axes(leaf: object) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying if is_traced(leaf) else frozenset()


def on_own_device(f: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Returns `f(*args)`, which varies over every axis that some argument does."""
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    if not (axes := is_manual and frozenset().union(*map(_axes, jax.tree.leaves(args)))):
        return f(*args)

    def local(leaf: PyTree) -> PyTree:
        if not is_traced(leaf):
            return leaf
        leaf = jax.lax.pcast(leaf, tuple(sorted(axes - _axes(leaf))), to="varying")
        return _retype.bind(leaf, old=axes, new=frozenset())

    results = f(*jax.tree.map(local, args))
    return jax.tree.map(lambda leaf: _retype.bind(leaf, old=frozenset(), new=axes), results)
