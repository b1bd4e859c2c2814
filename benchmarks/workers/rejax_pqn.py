"""Trains rejax's PQN on gymnax's MinAtar Breakout with the settings of minatar/pqn.gin, and prints a line of JSON.

PYTHON benchmarks/workers/rejax_pqn.py --seed 0 [--own_network]

PYTHON has rejax 0.1.3 and gymnax 0.0.9. Its PQN has two dense layers of 64 and a constant learning rate, so
without --own_network we give it the paper's convolution and falling rate, as ours has.
"""

import argparse
import json
import time

import jax
import optax
import rejax
from flax import linen as nn
from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

LANES = 128
ROLLOUT = 32
MINIBATCHES = 32
EPOCHS = 2


class Convolutional(DiscreteQNetwork):
    @nn.compact
    def __call__(self, boards):
        start = nn.initializers.he_normal()
        # A dense layer on patches, as ours is: XLA's convolutions are ten times slower inside a loop on a CPU.
        patches = jax.numpy.concatenate([boards[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)], axis=-1)
        features = nn.relu(nn.LayerNorm()(nn.Dense(16, kernel_init=start)(patches)))
        features = nn.relu(nn.LayerNorm()(nn.Dense(128, kernel_init=start)(features.reshape(len(boards), -1))))
        return nn.Dense(self.action_dim)(features)


def create(steps: int, own_network: bool) -> rejax.PQN:
    updates = steps // (LANES * ROLLOUT) * MINIBATCHES * EPOCHS
    pqn = rejax.PQN.create(
        env="Breakout-MinAtar",
        total_timesteps=steps,
        eval_freq=steps // 10,
        skip_initial_evaluation=True,
        num_envs=LANES,
        num_steps=ROLLOUT,
        num_minibatches=MINIBATCHES,
        num_epochs=EPOCHS,
        td_lambda=0.65,
        max_grad_norm=10.0,
        learning_rate=5e-4,
    )
    if not own_network:
        network = EpsilonGreedyPolicy(Convolutional)(hidden_layer_sizes=(), activation=None, action_dim=pqn.action_dim)
        pqn = pqn.replace(agent=network, learning_rate=optax.linear_schedule(5e-4, 0.0, updates))
    return pqn


def train(steps: int, own_network: bool, key: jax.Array) -> jax.Array:
    _, (_, returns) = create(steps, own_network).train(key)
    return returns.mean(axis=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1_024_000)
    parser.add_argument("--own_network", action="store_true")
    options = parser.parse_args()
    began = time.perf_counter()
    curve = jax.jit(train, static_argnums=(0, 1))(options.steps, options.own_network, jax.random.PRNGKey(options.seed))
    curve = [round(each, 2) for each in curve.tolist()]
    print(json.dumps({**vars(options), "seconds": round(time.perf_counter() - began), "eval_return": curve}))
