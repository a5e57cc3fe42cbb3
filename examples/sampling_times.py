"""When to take six blood samples, half an hour apart or more, if the rates are uncertain."""

import diffrax
import jax.numpy as jnp
import numpy as np

import fisherjax as fj


def concentration(p, times):
    """After one oral dose: absorption from the gut, and elimination from the blood."""

    def rates(t, amounts, _):
        absorbed = p["ka"] * amounts[0]
        return jnp.array([-absorbed, absorbed - p["ke"] * amounts[1]])

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(rates),
        diffrax.Tsit5(),
        t0=0,
        t1=24,
        dt0=0.05,
        y0=jnp.array([100.0, 0.0]),
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-7),
        adjoint=diffrax.ForwardMode(),
    )
    return solution.ys[:, 1] / p["volume"]


rng = np.random.default_rng(0)
typical = {"ka": 1.5, "ke": 0.15, "volume": 10.0}
prior = {name: value * rng.lognormal(0, 0.3, 8) for name, value in typical.items()}

# One point of the design is a whole schedule, so one solve serves all its samples.
design = fj.design.optimize(
    fj.gaussian(concentration, sigma=0.2),
    fj.design.average(prior),
    fj.design.box(np.zeros(6), 24),
    runs=1,
    constraint=lambda schedules: jnp.diff(schedules) - 0.5,
)
print("Sample at", design.points[0].round(2), "hours")
