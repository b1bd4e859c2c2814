"""Pretrained models as the encoder of images."""

import functools

import numpy as np
import pytest
import tiny_models
from gymnasium import spaces
from helpers import SHORT, collecting, run_steps, slow, train
from run_contents import assert_same_run
from toy_envs import Bandit

from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.errors import UserError
from dopamine_lm.learning.optimizers import Adam
from dopamine_lm.networks.dict_encoder import DictEncoder
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.vision.inputs import FrozenFrameInput

SCREEN = spaces.Box(0, 255, (20, 24, 3), np.uint8)
FRAMES = [np.full(SCREEN.shape, colour, np.uint8) for colour in ([200, 30, 0], [0, 30, 200])]
ON_TOP = ("layer_._1/", "layers_._1/", "stages.1/", "vit/layernorm/", "convnext/layernorm/", "post_layernorm")
KEY_BIASES = ("key/bias:0", "k_proj/bias:0")  # softmax cancels them


def seeing(model, observations=FRAMES, space=SCREEN, layers=0, dtype_policy="float32", **arguments):
    encoder = functools.partial(TransformerEncoder, model, trainable_layers=layers, dtype_policy=dtype_policy)
    quick = {"min_replay_history": 16, "update_period": 2, "batch_size": 8, "epsilon_train": 1.0}
    parts = {"encoder": encoder, "optimizer": Adam(3e-3)}
    return collecting(lambda: Bandit(observations, space), lanes=2, **quick | parts | arguments)


def assert_solves_the_bandit(agent, source, observations=FRAMES, steps=600):
    run_steps(agent, source, steps)
    policy = SavedPolicy(agent.task)
    assert np.array([policy.q_values(each) for each in observations]) == pytest.approx(np.eye(2), abs=0.3)


@pytest.mark.full
@pytest.mark.parametrize("layers", [0, 1, "all"])
@pytest.mark.parametrize("family", tiny_models.VISION_SIZES)
def test_each_family_learns_and_only_the_declared_layers_change(tiny_model, family, layers):
    agent, source = seeing(tiny_model(family), layers=layers)
    variables = agent.task.network.encoder.backbone.model.weights
    before = [variable.numpy() for variable in variables]
    assert_solves_the_bandit(agent, source)
    for variable, old in zip(variables, before, strict=True):
        name = variable.name
        declared = layers == "all" or (layers == 1 and any(mark in name for mark in ON_TOP))
        declared &= "pooler" not in name and "moving_" not in name
        if not (declared and name.endswith(KEY_BIASES)):
            assert (variable.numpy() != old).any() == declared, name


@pytest.mark.full
@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("family", tiny_models.VISION_SIZES)
def test_mixed_precision_learns(tiny_model, family, policy, layers):
    agent, source = seeing(tiny_model(family), layers=layers, dtype_policy=policy)
    assert agent.task.network.encoder.backbone.model.compute_dtype == policy.removeprefix("mixed_")
    assert_solves_the_bandit(agent, source)


def test_a_frozen_model_reads_each_frame_once_and_replay_keeps_its_features(tiny_model, monkeypatch):
    frames = []
    encode = FrozenFrameInput.encode
    monkeypatch.setattr(FrozenFrameInput, "encode", lambda self, frame: frames.append(frame) or encode(self, frame))
    agent, source = seeing(tiny_model("vit"), stack_size=3)
    run_steps(agent, source, 40)
    assert agent.learner.updates and len(frames) == 2 + 2 * 40  # an episode shows two, and two episodes are open
    assert agent.replay.transitions(np.arange(4), 1, 1.0).observations.shape == (4, 3, 16)


@pytest.mark.full
def test_channels_first_and_grey_frames_are_read_as_their_colour_ones(tiny_model):
    grey = np.random.default_rng(0).integers(256, size=(20, 24), dtype=np.uint8)
    values = []
    for frame in (np.stack([grey] * 3, axis=2), np.stack([grey] * 3), grey, grey[..., None]):
        agent, _ = seeing(tiny_model("resnet"), [frame, frame], spaces.Box(0, 255, frame.shape, np.uint8))
        values.append(agent.task.input.encode(frame))
    assert np.array(values) == pytest.approx(np.array(values[:1] * 4), abs=1e-6) and np.any(values)


@pytest.mark.full
@pytest.mark.parametrize("layers", [0, 1])
def test_it_reads_the_images_of_a_dict(tiny_model, layers):
    space = spaces.Dict(camera=SCREEN, speed=spaces.Box(-1, 1, (2,)))
    observations = [{"camera": frame, "speed": np.zeros(2, np.float32)} for frame in FRAMES]
    agent, source = seeing(tiny_model("vit"), observations, space, layers)
    assert agent.task.network.encoder.entries["camera"].reads_images
    assert_solves_the_bandit(agent, source, observations)


@pytest.mark.full
def test_a_dict_has_one_model_for_its_image_and_another_for_its_text(tiny_model):
    space = spaces.Dict(camera=SCREEN, mission=spaces.Text(20))
    observations = [{"camera": frame, "mission": "go north"} for frame in FRAMES]
    models = {"camera": tiny_model("convnext"), "mission": tiny_model("mpnet")}
    encoders = {name: functools.partial(TransformerEncoder, model) for name, model in models.items()}
    agent, source = seeing(None, observations, space, encoder=functools.partial(DictEncoder, encoders=encoders))
    assert_solves_the_bandit(agent, source, observations)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*exact copies")
@pytest.mark.parametrize(
    "changes",
    [{}, {"TransformerEncoder.trainable_layers": 1}, {"DQNAgent.memory": "@TransformerMemory"}],
    ids=["frozen", "top layers", "with a memory"],
)
def test_a_run_continues_exactly(tmp_path, tiny_model, changes):
    settings = SHORT | {"create_environment.name": "toy/Recall-v0", "create_environment.kwargs": {"side": 16}}
    settings |= {"DQNAgent.encoder": "@TransformerEncoder", "TransformerEncoder.model_name": tiny_model("resnet")}
    settings |= {"DQNAgent.replay_capacity": 180, **changes}
    train(tmp_path / "whole", settings)
    train(tmp_path / "parts", settings | {"Runner.num_iterations": 1})
    train(tmp_path / "parts", settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize(
    ("family", "space", "message"),
    [
        ("vit", spaces.Box(0, 1, (20, 24, 3)), "reads grey or RGB images, of uint8"),
        slow("vit", spaces.Box(0, 255, (20, 24, 4), np.uint8), "use DQNAgent.stack_size"),
        slow("vit", spaces.Box(0, 1, (4,)), "reads grey or RGB images"),
        slow("vit", spaces.Text(9), "with a model that reads text"),
        slow("bert", SCREEN, "or name a vision model"),
    ],
)
def test_observations_that_a_model_cannot_read_are_refused(tiny_model, family, space, message):
    with pytest.raises(UserError, match=message):
        seeing(tiny_model(family), [space.sample()] * 2, space)


def test_a_model_whose_preprocessing_is_unknown_is_refused(edited_model):
    folder = edited_model("vit", "preprocessor_config.json", image_processor_type="DonutImageProcessor")
    with pytest.raises(UserError, match="'DonutImageProcessor', whose steps we do not know"):
        TransformerEncoder(folder)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match=r"has no preprocessor_config\.json"):
        TransformerEncoder(folder)
