"""Each agent's shipped config, with a small network and a high learning rate, learns a two-step task."""

import gin
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from helpers import bindings, collecting, rows, run_steps, slow, train
from toy_envs import Fork, Toy

import dopamine_lm as dlm
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.utils.seeding import seeded

QUICK = {
    "DQNAgent.gamma": 0.9,
    "DQNAgent.stack_size": 1,
    "DQNAgent.batch_size": 32,
    "DQNAgent.min_replay_history": 64,
    "DQNAgent.update_period": 2,
    "DQNAgent.target_update_period": 32,
    "DQNAgent.epsilon_train": 0.7,
    "DQNAgent.epsilon_decay_period": 0,
    "DQNAgent.encoder": "@MLP",
    "MLP.hidden_sizes": (32,),
    "QHead.hidden_sizes": (16,),
    "Categorical.vmax": 1.5,
    "Quantiles.num_quantiles": 8,
    "ImplicitQuantiles.num_samples": 8,
    "ImplicitQuantiles.num_target_samples": 8,
    "Adam.learning_rate": 3e-3,
    "RMSprop.learning_rate": 3e-3,
}
# These two need images: the one for its augmentation, the other for its encoder.
ON_IMAGES = {
    "atari100k/drq.gin": {"DQNAgent.encoder": "@NatureCNN", "NatureCNN.convolutions": [(8, 3, 1), (8, 4, 2)]},
    "atari/btr.gin": {"DQNAgent.encoder": "@ImpalaCNN", "ImpalaCNN.channels": (8,), "ImpalaCNN.pooled_size": 2},
}
ON_VECTORS = [
    "atari/dqn.gin",
    *(
        slow(f"atari/{name}.gin")
        for name in ("double", "dueling", "c51", "qr_dqn", "iqn", "m_dqn", "m_iqn", "dopamine_rainbow")
    ),
    slow("atari/rainbow.gin"),
    slow("atari100k/der.gin"),
]


@pytest.mark.parametrize("config", [*ON_VECTORS, slow("atari100k/drq.gin"), slow("atari/btr.gin")])
def test_each_agent_learns(config):
    dlm.load_gin_configs(config, bindings(QUICK | ON_IMAGES.get(config, {})))
    env = Fork(16 if config in ON_IMAGES else None)
    with seeded(0):
        agent, source = collecting(lambda: Fork(16 if config in ON_IMAGES else None), lanes=8)
    run_steps(agent, source, 1000)
    policy = SavedPolicy(agent.task)
    q_values = np.array([policy.q_values(env.view(cue)) for cue in (0, 1)])
    assert q_values.diagonal() == pytest.approx([0.9, 0.9], abs=0.15)
    # Munchausen widens the gap below the best action, by design.
    is_munchausen = "Munchausen" in str(gin.query_parameter("DQNAgent.loss"))
    assert all((-1 if is_munchausen else 0.05) < value < 0.55 for value in q_values[[0, 1], [1, 0]])


class Drift(Toy):
    """A dot moves one pixel over a busy background, and the second action must name the way that it went."""

    observation_space = spaces.Box(0, 255, (48, 48), np.uint8)
    background = np.random.default_rng(0).integers(128, size=(48, 48), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(16, 32, 2)
        self.way = None
        return self.view(), {}

    def step(self, action):
        if self.way is not None:
            return self.view(), float(action == self.way), True, False, {}
        self.way = self.np_random.integers(2)
        self.place[1] += 2 * self.way - 1
        return self.view(), 0.0, False, False, {}

    def view(self):
        row, column = self.place
        image = self.background.copy()
        image[row : row + 2, column : column + 2] = 255
        return image


@pytest.mark.full
def test_the_laptops_config_learns_from_motion(tmp_path):
    settings = {"create_environment.name": "toy/Drift-v0", "create_environment.kwargs": {}}
    settings |= {"Runner.num_iterations": 1, "Runner.training_steps": 12_000, "Runner.evaluation_episodes": 200}
    train(tmp_path, settings, ["atari/laptop.gin"])
    assert rows(tmp_path)[-1]["eval_return"] > 0.9


@pytest.mark.full
@pytest.mark.parametrize("encoder", ["NatureCNN", "ImpalaCNN", "SmallCNN"])
def test_an_encoder_learns_in_bfloat16(encoder):
    small = {
        "NatureCNN.convolutions": [(8, 4, 2), (8, 3, 2)],
        "ImpalaCNN.channels": (8,),
        "SmallCNN.convolutions": [(4, 3)],
    }
    settings = QUICK | small | {"DQNAgent.encoder": f"@{encoder}", f"{encoder}.dtype_policy": "mixed_bfloat16"}
    dlm.load_gin_configs("agents/dqn.gin", bindings(settings))
    with seeded(0):
        agent, source = collecting(lambda: Fork(12), lanes=8)
    run_steps(agent, source, 1000)
    network = agent.task.network
    states = tf.constant(np.array([[Fork(12).view(cue)] for cue in (0, 1)]))
    graph = tf.function(lambda: network(states).q_values, autograph=False).get_concrete_function().graph
    products = [each for each in graph.get_operations() if each.type.startswith(("Conv2D", "BatchMatMul", "MatMul"))]
    assert (products[0].outputs[0].dtype, products[-1].outputs[0].dtype) == (tf.bfloat16, tf.float32)
    assert network(states).q_values.numpy().diagonal() == pytest.approx([0.9, 0.9], abs=0.15)
    assert {variable.dtype for variable in network.trainable_variables} == {"float32"}


@pytest.mark.parametrize("distribution", ["Quantiles", "ImplicitQuantiles"])
@pytest.mark.full
def test_quantile_heads_learn_the_spread_of_a_return(distribution):
    settings = {"QHead.distribution": f"@{distribution}", "QLearningLoss.huber_delta": 0.01}
    dlm.load_gin_configs("agents/dqn.gin", bindings(QUICK | settings))
    with seeded(0):
        agent, source = collecting(Fork, lanes=8)
    run_steps(agent, source, 2000)
    quantiles = agent.task.network(tf.constant([[Fork().view(3).tolist()]])).quantiles.numpy()[0, 0]
    assert quantiles[[0, 3, 7]] == pytest.approx([0, 0, 1], abs=0.2)  # it pays 1 three times in ten
