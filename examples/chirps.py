"""Forecast the errors for a catalogue of inspiralling binaries, each with its own parameters."""

import jax.numpy as jnp
import numpy as np

import fisherjax as fj

SUN = 4.925e-6  # its mass, in seconds
frequencies = np.geomspace(20, 400, 500)


def strain(p, f):
    """To leading order, in the stationary-phase approximation."""
    inspiral = 3 / 128 * (jnp.pi * SUN * p["chirp_mass"] * f) ** (-5 / 3)
    phase = 2 * jnp.pi * f * p["time"] - p["phase"] + inspiral
    return p["amplitude"] * (f / 100) ** (-7 / 6) * jnp.exp(1j * phase)


def noise(p, f):
    """In one frequency bin of a toy detector. The bins widen with frequency."""
    return jnp.sqrt(((f / 60) ** -4 + 1 + (f / 200) ** 2) * 100 / f)


model = fj.gaussian(strain, sigma=noise)

rng, n = np.random.default_rng(0), 20_000
catalogue = {
    "amplitude": 0.4 * (1 + rng.pareto(3, n)),
    "chirp_mass": rng.uniform(1, 10, n),
    "phase": rng.uniform(0, 2 * np.pi, n),
    "time": np.zeros(n),
}
catalogue["chirp_mass"][1234] = -1  # a bad entry

errors = fj.batch(lambda p: fj.expected(model, p, frequencies).stderr(), catalogue)

print("Failed:", fj.failed(errors))
relative = errors["chirp_mass"] / catalogue["chirp_mass"]
print(f"The median error of the chirp mass is {np.nanmedian(relative):.2%}.")
