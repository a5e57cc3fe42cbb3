"""Tune a spectrometer's slit with optax. A wide slit passes more photons, and blurs the line."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

import fisherjax as fj

channels = np.linspace(-12, 12, 241)
line = {"centre": 0.0, "width": 1.0, "flux": 400.0, "background": 5.0}


def loss(log_slit):
    slit = jnp.exp(log_slit)  # the model closes over it, so every channel shares it

    def counts(p, channel):
        profile = norm.pdf(channel, p["centre"], jnp.hypot(p["width"], slit))
        return slit * (p["flux"] * profile + p["background"])

    def photon_noise(p, channel):
        return jnp.sqrt(counts(jax.lax.stop_gradient(p), channel))

    F = fj.expected(fj.gaussian(counts, sigma=photon_noise), line, channels)
    return fj.design.Ds(["centre", "width"])(F)


optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 200))


@jax.jit
def step(log_slit, state):
    updates, state = optimizer.update(jax.grad(loss)(log_slit), state)
    return optax.apply_updates(log_slit, updates), state


log_slit = jnp.log(jnp.asarray(3.0, float))
state = optimizer.init(log_slit)
for _ in range(200):
    log_slit, state = step(log_slit, state)
print(f"The best slit is {jnp.exp(log_slit):.3f} line widths.")
