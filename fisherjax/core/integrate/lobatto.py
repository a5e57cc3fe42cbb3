"""Gauss–Lobatto rules for the mean over a panel: of the real line, or of consecutive integers."""

import math
from functools import cache

import numpy as np

NODES = 32
LEVELS = 48  # of integer panels, whose lengths double from NODES


def _rule(length: float) -> np.ndarray:
    """Returns nodes in [0, 1], weights, and two null rules, for `length` evenly spaced points.

    A null rule gives one of the two highest coefficients of the polynomial through the nodes. They
    are small only if the integrand is resolved. An infinite `length` gives the continuous rule.
    """
    k = np.arange(1, NODES)
    # The recurrence of Gram's polynomials on [-1, 1], which tend to Legendre's.
    b = np.sqrt(k**2 / (4 * k**2 - 1) * (1 - (k / length) ** 2)) / (1 - 1 / length)

    def polynomials(x: np.ndarray) -> np.ndarray:
        p = [np.ones_like(x), x / b[0]]
        for i in range(1, NODES - 1):
            p.append((x * p[-1] - b[i - 1] * p[-2]) / b[i])
        return np.stack(p)

    # Golub's change to the last coefficient puts a node on each end, so no jump hides there.
    at_end = polynomials(np.ones(()))
    lobatto = np.append(b[:-1], np.sqrt(b[-1] * at_end[-1] / at_end[-2]))
    nodes = (1 + np.linalg.eigvalsh(np.diag(lobatto, -1))) / 2
    if math.isfinite(length):
        nodes = np.round(nodes * (length - 1)) / (length - 1)
    nodes[[0, -1]] = 0, 1
    coefficients = np.linalg.inv(polynomials(2 * nodes - 1).T)
    return np.stack([nodes, *coefficients[[0, -2, -1]]])


@cache
def continuous_rule() -> np.ndarray:
    return _rule(math.inf)


@cache
def integer_rules() -> np.ndarray:
    """Returns one rule for each level, with offsets for nodes. The first is the plain sum."""
    rules = [np.stack([np.arange(NODES), np.full(NODES, 1 / NODES), *np.zeros((2, NODES))])]
    for level in range(1, LEVELS):
        rule = _rule(length := float(NODES << level))
        rules.append(np.vstack([np.round(rule[0] * (length - 1)), rule[1:]]))
    return np.stack(rules, axis=-1)
