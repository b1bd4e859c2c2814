"""An exported SavedModel acts as the run's policy does."""

import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from helpers import bindings, python, slow, train

import dopamine_lm as dlm
from dopamine_lm.cli import main

PIXELS = spaces.Box(0, 255, (3, 40, 40), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,))
NESTED = spaces.Dict(
    camera=PIXELS,
    arm=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 4, (5, 5, 2), np.uint8)]),
    joints=spaces.Dict(angles=VECTOR, grips=spaces.MultiDiscrete([2, 3])),
)
CASES = {
    "stacked": (VECTOR, {"DQNAgent.stack_size": 3, "QHead.noisy": True, "QHead.distribution": "@Categorical"}),
    "pixels": (PIXELS, {"DQNAgent.stack_size": 2, "QHead.distribution": "@ImplicitQuantiles"}),
    "nested": (NESTED, {"DQNAgent.stack_size": 2}),
    "recurrent": (spaces.Dict(view=spaces.Discrete(4), speed=VECTOR), {"DQNAgent.memory": "@RecurrentMemory"}),
    "attention": (VECTOR, {"DQNAgent.memory": "@TransformerMemory", "TransformerMemory.length": 5}),
    "attention_on_pixels": (PIXELS, {"DQNAgent.memory": "@TransformerMemory", "TransformerMemory.length": 3}),
    "impala": (PIXELS, {"DQNAgent.encoder": "@ImpalaCNN", "ImpalaCNN.spectral_norm": True}),
}
WITHOUT_US = """
import json, sys
sys.modules["dopamine_lm"] = sys.modules["gin"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
state, actions = model.initial_state(), []
for observation in json.loads(sys.argv[2]):
    step = model.act(np.array(observation), state)
    served = model.signatures["serving_default"](observation=tf.constant(observation), state=state)
    assert served["action"] == step["action"]
    state = step["state"]
    actions.append(int(step["action"]))
print(actions)
"""


def exported(folder, observation_space, action_space, settings):
    dlm.load_gin_configs((), bindings({"DQNAgent.replay_capacity": 100, **settings}))
    observation_space.seed(0)
    with dlm.Runner(folder / "run").open_agent(observation_space, action_space) as agent:
        agent.begin_episode(observation_space.sample())
        for _ in range(10):  # a number that has never varied would read as 0
            agent.step(0.0, observation_space.sample())
        agent.end_episode(0.0)
    assert main(["export", f"--base_dir={folder / 'run'}", f"--output={folder / 'model'}"]) == 0
    return dlm.load_policy(folder / "run"), tf.saved_model.load(str(folder / "model"))


@pytest.mark.parametrize("case", [case if case == "nested" else slow(case) for case in CASES])
def test_it_gives_the_policys_values_and_actions_through_an_episode(tmp_path, case):
    space, settings = CASES[case]
    actions = spaces.Discrete(6, start=2) if case == "recurrent" else spaces.MultiDiscrete([2, 3])
    policy, model = exported(tmp_path, space, actions, settings)
    state = model.initial_state()
    rng = np.random.default_rng(0)
    for _ in range(15):
        observation = space.sample()
        mask = rng.permutation(6) < 3
        step = model.act_masked(observation, state, mask)
        assert step["q_values"].numpy() == pytest.approx(policy.q_values(observation), abs=1e-4)
        assert np.array_equal(step["action"], policy.act(observation, mask))
        state = step["state"]


@pytest.mark.full
@pytest.mark.parametrize(("family", "layers"), [("vit", 0), ("resnet", 1)])
def test_it_holds_a_pretrained_model_and_its_preprocessing(tmp_path, tiny_model, family, layers):
    settings = {"DQNAgent.encoder": "@TransformerEncoder", "DQNAgent.stack_size": 2}
    settings |= {"TransformerEncoder.model_name": tiny_model(family), "TransformerEncoder.trainable_layers": layers}
    policy, model = exported(tmp_path, PIXELS, spaces.Discrete(3), settings)
    state = model.initial_state()
    for _ in range(3):
        observation = PIXELS.sample()
        step = model.act(observation, state)
        assert step["q_values"].numpy() == pytest.approx(policy.q_values(observation), abs=1e-4)
        assert step["action"] == policy.act(observation)
        state = step["state"]


@pytest.mark.full
def test_it_acts_in_a_process_without_this_package(tmp_path):
    policy, _ = exported(tmp_path, VECTOR, spaces.Discrete(9), {"DQNAgent.stack_size": 2})
    observations = [VECTOR.sample().tolist() for _ in range(20)]
    result = python("-c", WITHOUT_US, tmp_path / "model", json.dumps(observations))
    expected = list(map(policy.act, observations))
    assert result.stdout == f"{expected}\n" and len(set(expected)) > 1, result.stderr


@pytest.mark.full
def test_a_mask_in_the_observation_holds_and_nan_is_refused(tmp_path):
    space = spaces.Dict(observation=VECTOR, action_mask=spaces.Box(1, 1, (3,), np.int8))
    _, model = exported(tmp_path, space, spaces.Discrete(3), {"DQNAgent.temperature": 5.0})
    observation = {"observation": np.zeros(3), "action_mask": np.int8([1, 0, 1])}
    assert {int(model.act(observation, model.initial_state())["action"]) for _ in range(50)} == {0, 2}
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        model.act(observation | {"observation": np.full(3, np.nan)}, model.initial_state())


def test_an_agent_that_reads_text_is_refused_with_another_way(tmp_path, capsys):
    settings = {"create_environment.name": "toy/Menu-v0", "DQNAgent.encoder": "@HashEncoder"}
    train(
        tmp_path, settings | {"Runner.num_iterations": 1, "Runner.training_steps": 2, "Runner.evaluation_episodes": 0}
    )
    assert main(["export", f"--base_dir={tmp_path}", f"--output={tmp_path / 'model'}"]) == 1
    assert "serve --no_train" in capsys.readouterr().err and not (tmp_path / "model").exists()
