"""Fit a likelihood of your own: regression with heavy-tailed noise.

The data are 21 days of a plant that oxidises ammonia, with a few well-known outliers. They are in
the public domain, from K. A. Brownlee, Statistical Theory and Methodology in Science and
Engineering (2nd edition, 1965).
"""

from pathlib import Path

import numpy as np
from jax.scipy import stats

import fisherjax as fj

table = np.loadtxt(Path(__file__).with_name("stackloss.csv"), delimiter=",", skiprows=1)
y, X = table[:, 0], np.column_stack([np.ones(len(table)), table[:, 1:]])


def loglik(params, y, x):
    """One day, with Student-t noise on 4 degrees of freedom."""
    return stats.t.logpdf(y, 4, x @ params["beta"], params["sigma"])


result = fj.fit(loglik, {"beta": np.zeros(4), "sigma": 1.0}, y, X, bounds={"sigma": (0, None)})
print("Stack loss on a constant, air flow, water temperature and acid concentration\n")
print(result.summary())
print("\nProfile interval of sigma:", result.confint(method="profile", names="sigma")[0].round(3))
print("No effect of acid?", fj.wald_test(result, {"beta[3]": 0}))
