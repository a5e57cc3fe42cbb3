"""Which doses, from 0 to 150 mg, best locate the dose that gives half of the largest effect?"""

import sys

import jax
import numpy as np

import fisherjax as fj


def loglik(p, responded, dose):
    """A binary response whose log-odds follow an Emax curve."""
    logit = p["placebo"] + p["emax"] * dose / (p["ed50"] + dose)
    return responded * logit - jax.nn.softplus(logit)


model, doses = fj.Model(loglik, fj.support.binary), fj.design.box(0, 150)
guess = {"placebo": -1.5, "emax": 3.0, "ed50": 25.0}

best = fj.design.optimize(model, guess, doses, fj.design.c(lambda p: p["ed50"]))
print(best)

usual = np.linspace(0, 150, 5)
print(f"\nFive equally spaced arms are {fj.design.efficiency(usual, best):.0%} efficient.")

trial = best.round(600)
print(f"With 600 patients, ED50 has an error of {trial.fisher.stderr()['ed50']:.1f} mg.")

if len(sys.argv) > 1:
    fj.plot.design(best).figure.savefig(sys.argv[1], dpi=120)
