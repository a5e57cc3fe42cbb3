"""Times forecasts with other people's models against `jacfwd`, on a first call and in a batch."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fisherjax as fj
from benchmarks.measure import interleaved, seconds
from benchmarks.report import header, ms, require_close, row, scaled


class Forecast(NamedTuple):
    mean: Callable  # of a vector of parameters
    sigma: np.ndarray
    items: np.ndarray  # one vector for each row

    def ours(self, theta):
        return fj.expected(fj.gaussian(self.mean, self.sigma), theta).matrix

    def by_hand(self, theta):
        J = jax.jacfwd(lambda t: (self.mean(t) / self.sigma).ravel())(theta)
        return 2 * (J.conj().T @ J).real if jnp.iscomplexobj(J) else J.T @ J


def waveform(name, count=300):
    """A catalogue of binary black holes, in one detector with a simple noise curve."""
    import ripplegw

    model, f = ripplegw.waveform(name, f_ref=20.0), np.arange(20, 1024, 0.25)
    ranges = {"M_c": (8, 30), "eta": (0.15, 0.24), "s1_z": (-0.5, 0.5), "s2_z": (-0.5, 0.5)}
    ranges |= {"d_L": (500, 3000), "phase_c": (0, 6), "iota": (0.2, 1.3)}
    noise = 1e-49 * ((f / 215) ** -4.14 - 5 * (f / 215) ** -2 + 111 * (1 + (f / 300) ** 2))

    def mean(theta):
        h = model(jnp.asarray(f), dict(zip(ranges, theta, strict=False)))
        return (0.6 * h["p"] + 0.4 * h["c"]) * jnp.exp(-2j * np.pi * f * theta[-1])

    lo, hi = np.transpose([*ranges.values(), (-0.01, 0.01)])
    return Forecast(mean, np.sqrt(2 * noise), np.random.default_rng(0).uniform(lo, hi, (count, 8)))


def shear():
    """Two bins of sources, with errors of 5%."""
    import jax_cosmo as jc

    bins = [jc.redshift.smail_nz(1.0, 2.0, z) for z in (0.5, 1.0)]
    ell, names = np.geomspace(10, 2000, 20), ("Omega_c", "sigma8", "h", "n_s", "w0")

    def mean(theta):
        cosmology = jc.Planck15(**dict(zip(names, theta, strict=True)))
        return jc.angular_cl.angular_cl(cosmology, ell, [jc.probes.WeakLensing(bins)]).ravel()

    theta = np.array([0.26, 0.81, 0.68, 0.96, -1.0])
    sigma = 0.05 * 1e-8 * np.tile((ell / 100) ** -1.2, 3)
    return Forecast(mean, sigma, theta * np.linspace(1, 1.02, 4)[:, None])


def psf():
    """A star's position and flux, and seven aberrations, through a circular pupil."""
    import dLux as dl
    import dLux.utils as dlu

    coordinates = dlu.pixel_coords(128, 1.0)
    pupil = dlu.circle(coordinates, 0.5)
    basis = 1e-9 * dlu.zernike_basis(range(4, 11), coordinates, 1.0)

    def mean(theta):
        layer = dl.layers.BasisOptic(basis, pupil, theta[3:], normalise=True)
        optics = dl.AngularOpticalSystem(128, 1.0, [("pupil", layer)], 48, 0.05)
        wavelengths, position = np.linspace(0.9e-6, 1.1e-6, 3), 1e-7 * theta[:2]
        return 1e6 * theta[2] * optics.propagate(wavelengths, position)

    theta = np.array([0.3, -0.2, 1, 30, -20, 10, 15, -5, 8, 12])
    return Forecast(mean, np.array(10.0), theta * np.linspace(1, 1.5, 20)[:, None])


def transit():
    """A planet's light curve, with quadratic limb darkening."""
    from jaxoplanet.light_curves import limb_dark_light_curve
    from jaxoplanet.orbits import TransitOrbit

    t = np.linspace(-0.1, 0.1, 2000)

    def mean(theta):
        duration, middle, impact, radius = theta[:4]
        orbit = TransitOrbit(
            period=3.0,
            duration=duration,
            time_transit=middle,
            impact_param=impact,
            radius_ratio=radius,
        )
        return limb_dark_light_curve(orbit, theta[4:])(t)

    lo, hi = [0.1, -0.01, 0.2, 0.05, 0.2, 0.1], [0.15, 0.01, 0.7, 0.12, 0.4, 0.3]
    return Forecast(mean, np.array(1e-4), np.random.default_rng(0).uniform(lo, hi, (300, 6)))


CASES = {
    "ripple IMRPhenomD": partial(waveform, "IMRPhenomD"),
    "jax-cosmo shear": shear,
    "dLux PSF": psf,
    # Nothing was tuned on these two.
    "ripple IMRPhenomXAS": partial(waveform, "IMRPhenomXAS"),
    "jaxoplanet transit": transit,
}


def first_call(name, is_ours):
    """In a process of its own, with the backend started."""
    forecast = CASES[name]()
    jax.block_until_ready(jnp.ones(1))
    return seconds(
        partial(forecast.ours if is_ours else jax.jit(forecast.by_hand), forecast.items[0])
    )


def cold(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_call, *arguments).result()


def in_a_batch(forecast, pause):
    """Our first and warm time, and those of `lax.map`."""
    calls = {
        "ours": partial(fj.batch, forecast.ours, forecast.items, progress=False),
        "map": partial(jax.jit(partial(jax.lax.map, forecast.by_hand)), forecast.items),
    }
    first = [seconds(f) for f in calls.values()]
    ours, theirs = (np.asarray(f()) for f in calls.values())
    require_close(scaled(ours, theirs), scaled(theirs, theirs), 1e-8)
    return first, interleaved(calls, 3, pause).values()


def run(only, pause):
    header(
        "Forecasts with other people's models, against jit(jacfwd) and lax.map over it",
        *("model", "first call s, ours / theirs", "items", "batch", "lax.map", "speed-up"),
        "first batch s",
    )
    for name in (name for name in CASES if only in name):
        alone, forecast = [cold(name, is_ours) for is_ours in (True, False)], CASES[name]()
        first, (ours, theirs) = in_a_batch(forecast, pause)
        row(
            *(name, "{:.1f} / {:.1f}".format(*alone), str(len(forecast.items))),
            *(ms(ours), ms(theirs), f"{theirs / ours:.1f}x", "{:.1f} / {:.1f}".format(*first)),
        )
