"""Where a response lives: the `support` of an `fj.Model`.

Attributes:
    real: The whole real line.
    positive: The real numbers above 0.
    counts: 0, 1, 2 and so on.
    binary: 0 and 1.
"""

from math import inf

from fisherjax.core.integrate.supports import (
    Support,
    finite,
    independent,
    integers,
    interval,
    union,
)

real = interval(-inf, inf)
positive = interval(0, inf)
counts = integers(0, inf)
binary = integers(0, 1)

__all__ = [
    "Support",
    "binary",
    "counts",
    "finite",
    "independent",
    "integers",
    "interval",
    "positive",
    "real",
    "union",
]
