"""Standard errors for a likelihood of your own: regression with heavy-tailed noise.

The data are 21 days of a plant that oxidises ammonia, with a few well-known outliers. They are in
the public domain, from K. A. Brownlee, Statistical Theory and Methodology in Science and
Engineering (2nd edition, 1965).
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import fisherjax as fj

table = np.loadtxt(Path(__file__).with_name("stackloss.csv"), delimiter=",", skiprows=1)
y, X = table[:, 0], np.column_stack([np.ones(len(table)), table[:, 1:]])


def loglik(params, y, x):
    """One day, with Student-t noise on 4 degrees of freedom. Constants do not matter."""
    z = (y - x @ params["beta"]) / jnp.exp(params["log_sigma"])
    return -params["log_sigma"] - 2.5 * jnp.log1p(z**2 / 4)


# Newton's method, from least squares.
theta, unravel = ravel_pytree({"beta": np.linalg.lstsq(X, y)[0], "log_sigma": 1.0})
for _ in range(10):
    F = fj.observed(loglik, unravel(theta), y, X)
    theta += F.covariance() @ fj.scores(loglik, unravel(theta), y, X).sum(axis=0)

print("Stack loss on a constant, air flow, water temperature and acid concentration\n")
print(fj.observed(loglik, unravel(theta), y, X))
