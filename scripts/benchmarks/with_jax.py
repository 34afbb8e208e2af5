"""IQL in JAX, with a hundred updates and their sampling in one compiled call."""

import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
from timing import BATCH, Result

UPDATES_A_CALL = 100
OPTIMIZER = optax.adam(3e-4)


def new_mlp(rng: np.random.Generator, inputs: int, outputs: int) -> Any:
    sizes = itertools.pairwise([inputs, 256, 256, outputs])
    return [
        (jnp.float32(rng.uniform(-1, 1, (m, n)) / m**0.5), jnp.zeros(n, jnp.float32))
        for m, n in sizes
    ]


def mlp(layers: Any, features: Any) -> Any:
    for weight, bias in layers[:-1]:
        features = jax.nn.relu(features @ weight + bias)
    weight, bias = layers[-1]
    return features @ weight + bias


def loss(nets: Any, targets: Any, batch: Any) -> Any:
    """The same work as ours: all networks learn from one pass."""
    obs, action, reward, next_obs = batch
    pair = jnp.concatenate([obs, action], 1)
    next_value = jax.lax.stop_gradient(mlp(nets["value"], next_obs)[:, 0])
    q = jnp.minimum(*(mlp(target, pair)[:, 0] for target in targets))
    advantage = q - mlp(nets["value"], obs)[:, 0]
    value_loss = jnp.where(advantage > 0, 0.7, 0.3) * advantage**2
    q_loss = sum(
        (mlp(critic, pair)[:, 0] - reward - 0.99 * next_value) ** 2 for critic in nets["q"]
    )
    weight = jnp.minimum(jnp.exp(3 * jax.lax.stop_gradient(advantage)), 100)
    mean, std = mlp(nets["policy"], obs), jnp.exp(nets["log_std"])
    log_prob = jax.scipy.stats.norm.logpdf(action, mean, std).sum(1)
    return (value_loss + q_loss - weight * log_prob).mean()


@jax.jit
def train(state: Any, data: Any) -> Any:
    def update(state: Any, _: None) -> Any:
        nets, targets, moments, key = state
        key, draw = jax.random.split(key)
        rows = jax.random.randint(draw, (BATCH,), 0, len(data[0]))
        gradients = jax.grad(loss)(nets, targets, [column[rows] for column in data])
        changes, moments = OPTIMIZER.update(gradients, moments)
        nets = optax.apply_updates(nets, changes)
        return (nets, optax.incremental_update(nets["q"], targets, 0.005), moments, key), None

    return jax.lax.scan(update, state, length=UPDATES_A_CALL)[0]


def iql(folder: Path) -> Result:
    obs, action, reward = (np.load(folder / f"{name}.npy") for name in ("obs", "action", "reward"))
    data = [jnp.array(column) for column in (obs[:-1], action[:-1], reward[:-1], obs[1:])]
    rng = np.random.default_rng(0)
    features, actions = obs.shape[1], action.shape[1]
    nets = {
        "value": new_mlp(rng, features, 1),
        "q": [new_mlp(rng, features + actions, 1) for _ in range(2)],
        "policy": new_mlp(rng, features, actions),
        "log_std": jnp.zeros(actions),
    }
    state = (nets, nets["q"], OPTIMIZER.init(nets), jax.random.key(0))

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state, data))

    return timing.repeat(step, UPDATES_A_CALL * BATCH, seconds=6)


if __name__ == "__main__":
    timing.main(globals())
