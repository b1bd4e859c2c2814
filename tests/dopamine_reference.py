"""Runs under a Python that has Dopamine 4.1.2 and JAX: updates one of its agents, and saves what went in and out.

python dopamine_reference.py GIN_FILE dqn|rainbow OUTPUT.npz
"""

import sys
import types
from unittest import mock

import numpy as np

BATCH_SIZE = 4
ACTIONS = 3
UPDATES = 3

if __name__ == "__main__":
    # Its agents import these for logs, emulators, compression and continuous actions, none of which an update uses.
    unused = ("tensorflow", "gin.tf", "cv2", "gym", "gym.spaces", "gym.spaces.box", "baselines.common", "ale_py")
    for name in (*unused, "snappy", "dopamine.discrete_domains.gym_lib", "tensorflow_probability.substrates"):
        sys.modules[name] = mock.MagicMock()
    import gin
    import jax
    from dopamine.jax.agents.dqn.dqn_agent import JaxDQNAgent
    from dopamine.jax.agents.rainbow.rainbow_agent import JaxRainbowAgent

    def arrays(role, parameters):
        layers = [layer for _, layer in sorted(parameters["params"].items())]
        listed = [layer[name] for layer in layers for name in ("kernel", "bias")]
        return {f"{role}_{index}": np.array(array) for index, array in enumerate(listed)}

    gin_file, kind, output = sys.argv[1:]
    gin.parse_config_file(gin_file, skip_unknown=["create_agent"])
    gin.parse_config(["ReplayBuffer.batch_size = 4", "ReplayBuffer.max_capacity = 8"])
    gin.parse_config("PrioritizedSamplingDistribution.max_capacity = 8")
    agent = {"dqn": JaxDQNAgent, "rainbow": JaxRainbowAgent}[kind](ACTIONS, seed=0)
    rng = np.random.default_rng(0)
    if kind == "rainbow":  # in 4.1.2, the base class's constructor overwrites the bound scheme with "uniform"
        agent._replay_scheme = "prioritized"
    agent.target_network_params = jax.tree.map(
        lambda array: array + rng.normal(0, 0.02, array.shape).astype(np.float32), agent.online_params
    )
    batch = {
        "state": rng.integers(256, size=(BATCH_SIZE, 84, 84, 4), dtype=np.uint8),
        "next_state": rng.integers(256, size=(BATCH_SIZE, 84, 84, 4), dtype=np.uint8),
        "action": np.array([0, 2, 1, 2], np.int32),
        "reward": np.array([0, 2.9, -1, 0.3], np.float32),
        "is_terminal": np.array([False, False, True, False]),
    }
    probabilities = np.array([0.1, 0.4, 0.2, 0.05], np.float32)
    sampled = types.SimpleNamespace(**batch), types.SimpleNamespace(keys=None, probabilities=probabilities)
    agent._replay = replay = mock.Mock(add_count=10**6, **{"sample.return_value": sampled})
    saved = batch | arrays("before", agent.online_params) | arrays("target", agent.target_network_params)
    for update in range(UPDATES):
        agent.training_steps = agent.update_period  # an update is due, and no copy to the target network
        agent._train_step()
        saved |= arrays(f"after_{update}", agent.online_params)
    priorities = [call.kwargs["priorities"] for call in replay.update.call_args_list]
    np.savez(output, probabilities=probabilities, priorities=np.array(priorities), **saved)
