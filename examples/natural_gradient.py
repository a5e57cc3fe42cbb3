"""The natural gradient against Adam, on a Flax classifier of three spirals."""

import flax.linen as nn
import jax
import numpy as np
import optax

import fisherjax as fj

rng = np.random.default_rng(0)
labels, radius = rng.integers(3, size=300), rng.uniform(0.1, 1, 300)
angle = 5 * radius + 2 * np.pi / 3 * labels + rng.normal(0, 0.2, 300)
X = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]).astype(np.float32)

net = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(16), nn.tanh, nn.Dense(3)])
model = fj.Model(lambda p, y, x: nn.log_softmax(net.apply(p, x))[y], fj.support.integers(0, 2))


def loss(params):
    return -jax.vmap(model.loglik, (None, 0, 0))(params, labels, X).mean()


def train(optimizer, steps=50):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, x=X)
        return optax.apply_updates(params, updates), state

    params = net.init(jax.random.key(0), X[0])
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return loss(params)


losses = {
    "Adam": train(optax.adam(0.03)),
    "natural gradient": train(optax.chain(fj.natural_gradient(model), optax.sgd(0.3))),
}
for name, value in losses.items():
    print(f"After 50 steps, the loss with {name} is {value:.4f}")
