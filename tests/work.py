"""Counts of work, by which a test sees that a fast path is taken without timing it."""

import math
from collections import Counter

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

ROWS = 10**7  # so many that what is done once counts for nothing


def work_per_row(f, *row):
    """For `f` of many rows like `row`: the "products" in matrix products, and all "numbers" made.

    It is only traced. XLA's own count takes the body of a loop once, however often it runs.
    """
    rows = jax.tree.map(
        lambda v: jax.ShapeDtypeStruct((ROWS, *np.shape(v)), np.array(v).dtype), row
    )
    return {kind: count / ROWS for kind, count in _work(jax.make_jaxpr(f)(*rows).jaxpr).items()}


def _work(jaxpr):
    """A `while` loop counts once, and a `cond` as its cheapest branch: the one without a check."""
    total = Counter(products=0, numbers=0)
    for op in jaxpr.eqns:
        name, size = op.primitive.name, sum(var.aval.size for var in op.outvars)
        inner = [_work(body) for body in jaxprs_in_params(op.params)]
        if name.startswith("scatter"):  # in place
            total["numbers"] += op.invars[2].aval.size
        elif inner:
            for part in [min(inner, key=Counter.total)] if name == "cond" else inner:
                total.update({kind: n * op.params.get("length", 1) for kind, n in part.items()})
        else:
            total["numbers"] += size
        if name == "dot_general":
            (contracted, _), _ = op.params["dimension_numbers"]
            total["products"] += size * math.prod(op.invars[0].aval.shape[i] for i in contracted)
    return total


class Tally:
    """The identity, for a value without derivatives. It notes how many numbers pass."""

    def __init__(self):
        self.sizes = []

    def __call__(self, value):
        def note(values):
            self.sizes.append(values.size)
            return values

        like = jax.ShapeDtypeStruct(value.shape, value.dtype)
        return jax.pure_callback(note, like, value, vmap_method="expand_dims")

    @property
    def count(self):
        return sum(self.sizes)
