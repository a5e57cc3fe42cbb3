"""Contributions of a joint model that leave out their own row's part in the other rows' terms.

A subject of a Cox model lowers the term of everyone whose risk set holds it. A cluster's own terms
then miss that part of its score, and their sum has not mean zero.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fisherjax.compiling import jit
from fisherjax.data import scattered
from fisherjax.engine.likelihood import Likelihood
from fisherjax.engine.passes import Arguments, Rows

_CLUSTERS = 16  # that are tried


@jit(0)
def leaks(likelihood: Likelihood, arguments: Arguments, rows: Rows, codes: Any) -> jax.Array:
    """Whether moving a row's predictor pulls the other clusters' terms, much and always one way.

    The pull of a lag in a time series has either sign, and only at the ends of a cluster.
    """
    n, (theta, consts, _) = len(codes), arguments
    moving = likelihood.active & likelihood.per_row
    made = (var for op in likelihood.program.ops for var in op.outputs)
    eta = next((var for var in made if var in moving and var.shape[:1] == (n,)), None)
    if eta is None or eta.dtype.kind != "f" or not likelihood.modes(1).reverse:
        return jnp.asarray(False)
    program, inputs = likelihood.program, [theta, *(leaf[0] for leaf in rows.data), *consts]
    terms = program.part((eta, *program.inputs), program.outputs)
    (at,) = program.part(program.inputs, [eta])(*inputs)
    pull = jax.vjp(lambda moved: terms(moved, *inputs)[0], at)[1]
    weights = (jnp.ones(n) if rows.weights is None else rows.weights[0]).astype(theta.dtype)

    def slopes(share: jax.Array) -> jax.Array:
        return pull(weights * share)[0].reshape(n, -1).sum(axis=1)

    tried = jnp.unique(codes[scattered(_CLUSTERS, n)], size=_CLUSTERS, fill_value=-1)
    members = codes == tried[:, None]
    own = jax.lax.map(slopes, members) * members
    leak = slopes(jnp.ones(n, bool)) * members - own
    is_one_way = abs(leak.sum()) > 0.9 * abs(leak).sum()
    is_spread = abs(leak).sum() ** 2 > jnp.maximum(0.15 * members.sum(), 8) * (leak**2).sum()
    return is_one_way & is_spread & ((leak.sum(1) ** 2).sum() > 0.05 * (own.sum(1) ** 2).sum())
