"""Optimal experiment designs, and the criteria by which they are judged."""

from fisherjax.design.criteria import A, D, Ds, E, I, T, c
from fisherjax.design.draws import average, worst_case
from fisherjax.design.efficiency import efficiency
from fisherjax.design.exact.rounding import apportion
from fisherjax.design.optimize import optimize
from fisherjax.design.result import Design
from fisherjax.design.spaces import box

__all__ = [
    "A",
    "D",
    "Design",
    "Ds",
    "E",
    "I",
    "T",
    "apportion",
    "average",
    "box",
    "c",
    "efficiency",
    "optimize",
    "worst_case",
]
