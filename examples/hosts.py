"""One fit over several processes, each with rows of its own: `python hosts.py address count rank`.

Without arguments, JAX reads them from Slurm or Open MPI.
"""

import sys

import jax
import numpy as np

import fisherjax as fj


def loglik(beta, y, x):
    return y * (x @ beta) - jax.nn.softplus(x @ beta)


def batches():
    for part in range(jax.process_index(), 5, jax.process_count()):  # as files would be divided
        rng = np.random.default_rng(part)
        x = rng.normal(size=(2000, 2))
        yield {"y": rng.logistic(size=2000) < x @ [1, -1], "x": x}


address = sys.argv[1] if len(sys.argv) > 1 else None
jax.distributed.initialize(address, *map(int, sys.argv[2:]), coordinator_bind_address=address)
result = fj.fit(loglik, np.zeros(2), fj.stream(batches))
if jax.process_index() == 0:
    print(result.summary())
