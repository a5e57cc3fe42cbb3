"""Fit a likelihood of your own: regression with heavy-tailed noise.

The data are 21 days of a plant that oxidises ammonia, with a few well-known outliers. They are in
the public domain, from K. A. Brownlee, Statistical Theory and Methodology in Science and
Engineering (2nd edition, 1965).
"""

import numpy as np
from jax.scipy import stats

import fisherjax as fj

y = [42, 37, 37, 28, 18, 18, 19, 20, 15, 14, 14, 13, 11, 12, 8, 7, 8, 8, 9, 15, 15]
air = [80, 80, 75, 62, 62, 62, 62, 62, 58, 58, 58, 58, 58, 58, 50, 50, 50, 50, 50, 56, 70]
water = [27, 27, 25, 24, 22, 23, 24, 24, 23, 18, 18, 17, 18, 19, 18, 18, 19, 19, 20, 20, 20]
acid = [89, 88, 90, 87, 87, 87, 93, 93, 87, 80, 89, 88, 82, 93, 89, 86, 72, 79, 80, 82, 91]
X = np.column_stack([np.ones(21), air, water, acid])


def loglik(params, y, x):
    """One day, with Student-t noise on 4 degrees of freedom."""
    return stats.t.logpdf(y, 4, x @ params["beta"], params["sigma"])


result = fj.fit(loglik, {"beta": np.zeros(4), "sigma": 1.0}, y, X, bounds={"sigma": (0, None)})
print("Stack loss on a constant, air flow, water temperature and acid concentration\n")
print(result.summary())
print("\nProfile interval of sigma:", result.confint(method="profile", names="sigma")[0].round(3))
print("No effect of acid?", fj.wald_test(result, {"beta[3]": 0}))
