"""How many patients show that a treatment cuts a hazard by 30%, with follow-up of two years?"""

import math

import jax.numpy as jnp
import numpy as np

import fisherjax as fj
from fisherjax import support

FOLLOW_UP = 2.0


def loglik(p, time, treated):
    """An exponential survival time, censored at the end of follow-up."""
    hazard = p["hazard"] * jnp.exp(p["log_ratio"] * treated)
    return jnp.where(time < FOLLOW_UP, jnp.log(hazard), 0) - hazard * time


model = fj.Model(loglik, support.union(support.interval(0, FOLLOW_UP), support.finite([FOLLOW_UP])))
truth = {"hazard": 0.25, "log_ratio": np.log(0.7)}
patient = fj.expected(model, truth, [0, 1], weights=[0.5, 0.5])

n = math.ceil(patient.sample_size(null={"log_ratio": 0}, power=0.9, alpha=0.05))
print(f"{n} patients give 90% power at the 5% level")
print(f"With 600, the power is {(600 * patient).power({'log_ratio': 0}):.1%}")
ratio = patient.transform(lambda p: {"ratio": jnp.exp(p["log_ratio"])})
print(
    "An error of 0.05 on the hazard ratio takes "
    f"{math.ceil(ratio.sample_size(stderr={'ratio': 0.05}))}"
)
