"""An exported SavedModel acts as the run's policy does."""

import json

import gin
import keras
import numpy as np
import pandas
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
    "plain": (VECTOR, {"MLP.layer_norm": True, "QHead.distribution": "@Quantiles"}),
    "discrete": (spaces.Dict(cell=spaces.Discrete(5), keys=spaces.MultiDiscrete([2, 3])), {}),
    "stacked": (VECTOR, {"DQNAgent.stack_size": 3, "QHead.noisy": True, "QHead.distribution": "@Categorical"}),
    "pixels": (PIXELS, {"DQNAgent.stack_size": 2, "QHead.distribution": "@ImplicitQuantiles"}),
    "motion": (spaces.Box(0, 255, (40, 40), np.uint8), {"DQNAgent.stack_size": 4, "NatureCNN.motion_gain": 4.0}),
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


def batch_of(observations):
    return tf.nest.map_structure(lambda *each: np.stack(each), *observations)


def assert_acts_on_batches(policy, model, space, act_batch):
    """Plays three episodes side by side, of which one begins again."""
    remembers = "state" in model.signatures["act_batch"].structured_input_signature[1]
    initial = model.initial_state().numpy()
    state = np.tile(initial, (3, 1))
    rng = np.random.default_rng(0)
    for step in range(6):
        observations = [space.sample() for _ in range(3)]
        masks = rng.permuted(np.tile(np.arange(6) < 3, (3, 1)), axis=1)
        starts = np.array([False, step == 3, False])
        state[starts] = initial
        outputs = act_batch(batch_of(observations), *[state] * remembers, masks)
        assert np.array_equal(outputs["action"], policy.act_batch(observations, masks, starts))
        state = np.array(outputs.get("state", outputs.get("next_state", state)))


@pytest.mark.parametrize("case", [case if case == "discrete" else slow(case) for case in CASES])
def test_it_acts_on_a_batch_as_the_policy_does(tmp_path, case):
    space, settings = CASES[case]
    policy, model = exported(tmp_path, space, spaces.MultiDiscrete([2, 3]), settings)
    assert_acts_on_batches(policy, model, space, model.act_batch_masked)


@gin.configurable
class SizedEncoder(keras.layers.Layer):
    def call(self, observations):
        return tf.reshape(observations, [observations.shape[0], -1])


@pytest.mark.full
def test_a_layer_that_reads_the_batchs_size_is_exported_too(tmp_path):
    policy, model = exported(tmp_path, VECTOR, spaces.Discrete(6), {"DQNAgent.encoder": "@SizedEncoder"})
    assert_acts_on_batches(policy, model, VECTOR, model.act_batch_masked)


def converted(folder, converter, signature):
    """Returns a function of a dict of arrays, by the signature's names."""
    if converter == "litert":
        from ai_edge_litert.interpreter import Interpreter

        content = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
        runner = Interpreter(model_content=content).get_signature_runner(signature)
        return lambda inputs: runner(**inputs)
    import onnxruntime

    onnx = folder.with_name(f"{signature}.onnx")
    result = python(
        "-m", "tf2onnx.convert", f"--saved-model={folder}", f"--signature_def={signature}", f"--output={onnx}"
    )
    assert result.returncode == 0, result.stderr
    session = onnxruntime.InferenceSession(onnx)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def by_signature(function, *arguments):
    specs = tf.nest.flatten(function.input_signature)
    values = tf.nest.flatten(arguments)
    return {spec.name: np.array(value, spec.dtype.as_numpy_dtype) for spec, value in zip(specs, values, strict=True)}


@pytest.mark.full
@pytest.mark.parametrize("converter", ["onnx", "litert"])
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_same_actions_in_onnx_and_litert(tmp_path, case, converter):
    space, settings = CASES[case]
    policy, model = exported(tmp_path, space, spaces.Discrete(6), settings)
    on_batch = converted(tmp_path / "model", converter, "act_batch_masked")
    assert_acts_on_batches(
        policy, model, space, lambda *inputs: on_batch(by_signature(model.act_batch_masked, *inputs))
    )
    if case in ("plain", "discrete", "recurrent"):
        on_one = converted(tmp_path / "model", converter, "serving_default")
        outputs = {"next_state": model.initial_state()}
        for _ in range(10):
            observation = space.sample()
            outputs = on_one(by_signature(model.act, observation, outputs["next_state"]))
            assert outputs["q_values"] == pytest.approx(policy.q_values(observation), abs=1e-4)
            assert outputs["action"] == policy.act(observation)


@pytest.mark.full
@pytest.mark.parametrize("runtime", ["tensorflow", "onnx", "litert"])
def test_a_tables_policy_takes_its_columns_and_names_its_actions(tmp_path, runtime):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame({"Größe (m)": rng.normal(size=400), "day": rng.choice(["Mon", "Sün"], 400), "done": 1})
    frame["action"] = rng.choice(["buy", "hold", "sell"], 400)
    frame["reward"] = frame.action == np.where(
        frame.day == "Mon", "hold", np.where(frame.iloc[:, 0] > 0, "buy", "sell")
    )
    settings = {"Runner.dataset": frame, "Dataset.observation_columns": ["Größe (m)", "day"], "MLP.hidden_sizes": (16,)}
    dlm.train(tmp_path / "run", "offline/cql.gin", settings | {"Runner.num_iterations": 1})
    assert main(["export", f"--base_dir={tmp_path / 'run'}", f"--output={tmp_path / 'model'}"]) == 0
    sizes = frame.iloc[:, 0].to_numpy("float32")
    days = frame.day.to_numpy(object)
    if runtime == "tensorflow":
        model = tf.saved_model.load(tmp_path / "model")
        actions = model.act_batch({"Größe (m)": sizes, "day": days})["action"].numpy()
    else:
        days = np.array([day.encode() for day in days]) if runtime == "litert" else days
        inputs = {"observation_grxf6xdfe__m_": sizes, "observation_day": days}
        actions = converted(tmp_path / "model", runtime, "act_batch")(inputs)["action"]
    expected = dlm.load_policy(tmp_path / "run").act_batch(frame)
    assert np.array_equal(actions.astype(str), expected) and len(set(expected)) == 3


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
    observations = [PIXELS.sample() for _ in range(2)]
    step = model.act_batch(np.stack(observations), np.tile(model.initial_state(), (2, 1)))
    assert np.array_equal(step["action"], policy.act_batch(observations))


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
