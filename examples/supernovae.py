"""A dark-energy forecast: what 2,300 supernovae say about w0 and wa, without and with a prior."""

import sys

import jax.numpy as jnp
import numpy as np

import fisherjax as fj

nodes, weights = np.polynomial.legendre.leggauss(24)


def magnitude(p, z):
    """In a flat universe with w(a) = w0 + wa (1 - a). M absorbs the Hubble constant."""
    s = 1 + z * (nodes + 1) / 2
    dark = s ** (3 * (1 + p["w0"] + p["wa"])) * jnp.exp(-3 * p["wa"] * (s - 1) / s)
    distance = (1 + z) * z / 2 * weights @ (p["Om"] * s**3 + (1 - p["Om"]) * dark) ** -0.5
    return p["M"] + 5 * jnp.log10(distance)


model = fj.gaussian(magnitude, sigma=0.15)
fiducial = {"M": 24.0, "Om": 0.3, "w0": -1.0, "wa": 0.0}
nearby = 300 * fj.expected(model, fiducial, [0.05])
survey = nearby + fj.expected(model, fiducial, np.linspace(0.1, 1.7, 2000))
with_prior = survey.with_prior({"Om": 0.01})
print(with_prior)
print(
    f"Figure of merit: {survey.figure_of_merit(['w0', 'wa']):.1f} alone, "
    f"{with_prior.figure_of_merit(['w0', 'wa']):.1f} with the prior"
)

evolving = fj.gaussian(lambda p, z: magnitude(p, z) + 0.01 * z, sigma=0.15)
shift = fj.bias(
    model, fiducial, np.linspace(0.1, 1.7, 2000), evolving, prior=nearby.with_prior({"Om": 0.01})
)
print(f"A drift of 0.01 mag per unit redshift moves wa by {shift['wa']:.3f}")

latex = {"Om": r"\Omega_{\rm m}", "w0": "w_0", "wa": "w_a"}
forecasts = {"supernovae": survey.with_labels(latex), "with a prior on matter": with_prior}
path = sys.argv[1] if len(sys.argv) > 1 else "supernovae.png"
fj.plot.corner(forecasts, ["Om", "w0", "wa"]).savefig(path, dpi=130)
print(f"The triangle plot is in {path}")
