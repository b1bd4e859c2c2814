"""Each kind of observation, action space and mask reaches the network as it should."""

import functools
import json
import types
import warnings

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from helpers import (
    CARTPOLE,
    SHORT,
    all_transitions,
    bindings,
    cli,
    collect,
    collecting,
    flags,
    rows,
    run_steps,
    slow,
    train,
)
from run_contents import assert_same_run
from toy_envs import Bandit, Endless, Fork

import dopamine_lm as dlm
from dopamine_lm import api
from dopamine_lm.configuration import Config
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.observations import checked_observation
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.learning.optimizers import Adam
from dopamine_lm.networks.dict_encoder import DictEncoder
from dopamine_lm.networks.encoders import MLP, NatureCNN
from dopamine_lm.networks.small_cnn import SmallCNN
from dopamine_lm.text.hashing import HashEncoder

QUICK = {"min_replay_history": 16, "update_period": 2, "epsilon_decay_period": 100, "epsilon_train": 0.5}
PIXELS = spaces.Box(0, 255, (40, 40, 3), np.uint8)
SPEED = spaces.Box(-1, 1, (2,))
MINIGRID = {
    **SHORT,
    "create_environment.name": "BabyAI-GoToLocalS6N2-v0",
    "DQNAgent.encoder": "@HashEncoder",
    "DQNAgent.stack_size": 2,
    "HashEncoder.width": 8,
    "DictEncoder.hidden_sizes": (8,),
    "QHead.hidden_sizes": (),
}


def agent_for(space, actions=None, **arguments):
    spaces_alone = types.SimpleNamespace(observation_space=space, action_space=actions or spaces.Discrete(2))
    return dlm.DQNAgent(spaces_alone, **arguments)


def encoder_input(agent, observation):
    task = agent.task
    memory = task.new_memory()
    memory.see(TimeStep(checked_observation(task.spec.layout, observation)))
    states = tf.nest.map_structure(tf.constant, task.new_store().batch([memory.stack]))
    return tf.nest.map_structure(lambda tensor: tensor.numpy()[0], task.network._preprocess(states))


class Own(keras.layers.Layer):
    def call(self, observations):
        return tf.reshape(tf.cast(observations, tf.float32), [observations.shape[0], -1])


def test_a_board_is_scaled_by_its_bounds_and_a_users_encoder_gets_it_as_it_is():
    space = spaces.Box(0, 2, (3, 3), np.uint8)
    board = np.arange(9, dtype=np.uint8).reshape(3, 3) % 3
    assert encoder_input(agent_for(space), board).tolist() == (board / 2).tolist()
    given = encoder_input(agent_for(space, encoder=Own), board)
    assert given.dtype == np.uint8 and (given == board).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "encoder", "read_as"),
    [
        ((4, 84, 84), np.uint8, NatureCNN, (84, 84, 4)),
        ((4, 84, 84), np.float32, NatureCNN, (84, 84, 4)),
        ((3, 60, 40), np.uint8, NatureCNN, (60, 40, 3)),
        ((60, 40, 3), np.uint8, NatureCNN, (60, 40, 3)),
        ((2, 40, 40, 3), np.uint8, NatureCNN, (40, 40, 6)),
        ((10, 10, 4), bool, SmallCNN, (10, 10, 4)),
        ((12, 8, 8), np.uint8, SmallCNN, (8, 8, 12)),
        ((3, 3, 2), np.uint8, MLP, (3, 3, 2)),
        ((8, 8, 2), np.float32, MLP, (8, 8, 2)),
    ],
)
def test_an_images_shape_decides_its_channels_and_its_encoder(shape, dtype, encoder, read_as):
    space = spaces.Box(0, 255 if dtype is np.uint8 else 1, shape, dtype, seed=0)
    agent = agent_for(space)
    image = space.sample()
    given = encoder_input(agent, image)
    assert type(agent.task.network.encoder) is encoder and given.shape == read_as
    assert (given[2, 1] == (image[2, 1] if shape == read_as else image[:, 2, 1].T.ravel())).all()


def test_motion_is_each_colours_change_between_frames_and_the_newest_frame_less_its_mean():
    agent = agent_for(PIXELS, stack_size=3, encoder=functools.partial(NatureCNN, motion_gain=8))
    frames = np.full((3, 40, 40, 3), 51, np.uint8)
    frames[1, 0, 0, 2] = frames[2, 0, 1, 2] = 255  # a blue dot appears, and moves to the right
    given = agent.task.network._preprocess(tf.constant(frames[None])).numpy()[0]
    red_and_green, blue = np.split(given, [6], axis=-1)
    mean = 0.8 / 1600
    expected = [[6.4, -6.4, -mean], [0, 6.4, 0.8 - mean], [0, 0, -mean]]
    np.testing.assert_allclose(blue[0, :3], expected, atol=1e-5)
    np.testing.assert_allclose(red_and_green, 0, atol=1e-5)


def test_motion_needs_a_stack():
    with pytest.raises(UserError, match=r"DQNAgent\.stack_size to 2 or more"):
        agent_for(PIXELS, encoder=functools.partial(NatureCNN, motion_gain=8))


def test_weights_that_learned_on_motion_get_it_in_the_run_that_starts_from_them(tmp_path):
    settings = {
        **SHORT,
        "create_environment.name": "toy/Fork-v0",
        "create_environment.kwargs": {"side": 8},
        "Runner.num_iterations": 1,
        "Runner.evaluation_episodes": 0,
        "DQNAgent.min_replay_history": 999,
        "DQNAgent.stack_size": 2,
        "DQNAgent.encoder": "@NatureCNN",
        "NatureCNN.convolutions": [(2, 3, 2)],
    }
    train(tmp_path / "a", settings | {"NatureCNN.motion_gain": 8})
    train(tmp_path / "b", settings | {"Runner.init_from": str(tmp_path / "a")})
    image = Fork(8).view(1)
    first, second = (dlm.load_policy(tmp_path / run).q_values(image) for run in "ab")
    assert first.tolist() == second.tolist()


def test_an_ambiguous_shape_names_the_setting_which_settles_it():
    space = spaces.Box(0, 255, (6, 6, 6), np.uint8, seed=0)
    with pytest.warns(RunWarning, match=r"\(6, 6, 6\).*DQNAgent.image_format"):
        agent_for(space)
    image = space.sample()
    with warnings.catch_warnings(action="error", category=RunWarning):
        agent = agent_for(space, image_format="channels_first")
    assert (encoder_input(agent, image) == image.transpose(1, 2, 0)).all()


@pytest.mark.parametrize("value", [0.78, 256, -1])
@pytest.mark.parametrize("nest", [False, True])
def test_a_value_that_uint8_cannot_hold_is_an_error(value, nest):
    space = spaces.Box(0, 255, (2, 2), np.uint8)
    board = [[1, 2], [value, 3]]
    env = Bandit([{"board": board}] * 2, spaces.Dict(board=space)) if nest else Bandit([board] * 2, space)
    with pytest.raises(UserError, match=rf"holds {value}, which its space, Box\(0, 255, \(2, 2\), uint8\)"):
        Lanes(lambda: env, 1, 9).reset(0, 0)


def masked_bandit(convention):
    mask = np.array([0, 1, 1], np.int8)
    cues = ([0.0], [1.0])
    if convention in ("info", "sb3-contrib"):
        env = Bandit(action_space=spaces.Discrete(3), mask=mask if convention == "info" else None)
        if convention == "sb3-contrib":
            env.action_masks = lambda: [False, True, True]
        return gymnasium.wrappers.TimeLimit(env, 9)
    cue, key = {"PettingZoo": ("observation", "action_mask"), "Tianshou": ("obs", "mask")}.get(
        convention, ("observations", "action_mask")
    )
    space = spaces.Dict({cue: spaces.Box(0, 1, (1,)), key: spaces.Box(0, 1, (3,))})
    return Bandit(
        [{cue: each, key: mask.astype("f4" if convention == "RLlib" else "i1")} for each in cues],
        space,
        spaces.Discrete(3),
    )


@pytest.mark.parametrize("convention", ["info", "PettingZoo", "RLlib", "Tianshou", "sb3-contrib"])
def test_a_mask_is_honoured_and_is_no_input(convention):
    env = masked_bandit(convention)
    agent, source = collecting(lambda: env)
    run_steps(agent, source, 50)
    batch = all_transitions(agent)
    assert env.unwrapped.actions_seen == {1, 2} and batch.observations.shape == (50, 1, 1)
    assert (batch.action_mask == [False, True, True]).all()


def test_a_saved_policy_reads_the_mask_in_the_observation():
    policy = SavedPolicy(collecting(lambda: masked_bandit("PettingZoo"))[0].task)
    assert [policy.act({"observation": [0.0], "action_mask": mask}) for mask in np.eye(3)] == [0, 1, 2]


@pytest.mark.parametrize("mask", [[1, 0, 0, 1, 1], (np.array([1, 0]), np.array([0, 1, 1])), [0, 1, 1, 0, 0, 0]])
def test_multi_discrete_actions_and_their_masks_are_numbered_by_combination(mask):
    actions = agent_for(SPEED, spaces.MultiDiscrete([2, 3], start=[5, -1])).task.spec.actions
    allowed, _ = actions.given_offer(None, mask)
    assert [actions.to_env(index).tolist() for index in np.flatnonzero(allowed)] == [[5, 0], [5, 1]]
    assert [actions.number_of(actions.to_env(index)) for index in range(6)] == list(range(6))
    with pytest.raises(UserError, match=r"\[7, 0\] is not an action.*\[5, -1\] to \[6, 1\]"):
        actions.number_of([7, 0])


class TwoLevers(Bandit):
    def __init__(self):
        super().__init__(action_space=spaces.MultiDiscrete([3, 3]))

    def step(self, action):
        assert self.action_space.contains(action)
        return [0.0], float(action.tolist() == [[2, 0], [1, 2]][self.shown]), True, False, {}


def test_multi_discrete_actions_are_collected_and_learned(tmp_path):
    name = {"create_environment.name": "toy/TwoLevers-v0"}
    collect(tmp_path / "data", 200, *flags(name))
    settings = {"Runner.dataset": str(tmp_path / "data"), "Runner.num_iterations": 1, "Runner.training_steps": 320}
    train(tmp_path / "run", name | settings | {"MLP.hidden_sizes": (16,), "Adam.learning_rate": 0.01})
    policy = dlm.load_policy(tmp_path / "run")
    assert [policy.act([cue]).tolist() for cue in (0.0, 1.0)] == [[2, 0], [1, 2]]


def test_each_entry_gets_its_own_store_and_encoder():
    space = spaces.Dict(arm=spaces.Tuple([PIXELS, SPEED]), mission=spaces.Text(9), gear=spaces.Discrete(3))
    agent = agent_for(space, encoder=HashEncoder)
    encoders = {name: type(layer) for name, layer in agent.task.network.encoder.entries.items()}
    assert encoders == {"arm/0": NatureCNN, "arm/1": MLP, "gear": MLP, "mission": HashEncoder}
    given = encoder_input(agent, {"arm": (PIXELS.sample(), [0.5, 0]), "mission": "go", "gear": 2})
    assert given["arm/0"].dtype == np.uint8 and given["arm/1"].tolist() == [0.5, 0]
    assert given["gear"].tolist() == [0, 0, 1] and given["mission"].shape == (384,)


def test_a_named_encoder_reads_the_entries_of_its_kind_and_a_users_reads_one_vector():
    space = spaces.Dict(image=PIXELS, speed=SPEED)
    observation = {"image": PIXELS.high, "speed": [0.5, 0]}
    small = functools.partial(NatureCNN, convolutions=[(2, 8, 8)])
    assert len(agent_for(space, encoder=small).task.network.encoder.entries["image"].convolutions) == 1
    assert encoder_input(agent_for(space, encoder=Own), observation).tolist() == [255] * 4800 + [0.5, 0]
    hidden = functools.partial(DictEncoder, encoders={"image": None, "speed": Own})
    assert list(encoder_input(agent_for(space, encoder=hidden), observation)) == ["speed"]


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (functools.partial(DictEncoder, encoders={"mision": None}), "Did you mean 'mission'"),
        (functools.partial(DictEncoder, encoders={"mission": None, "speed": None}), "hides every entry"),
        (functools.partial(DictEncoder, encoders={"mission": MLP}), "entry 'mission'.*text, which MLP cannot read"),
        (functools.partial(DictEncoder, encoders={"mission": HashEncoder}, film=True), "film needs"),
        (Own, "DictEncoder.encoders = "),
        (NatureCNN, "cannot read observations with the entries mission, speed"),
    ],
)
def test_a_mistake_with_entries_is_named(encoder, message):
    with pytest.raises(UserError, match=message):
        agent_for(spaces.Dict(mission=spaces.Text(9), speed=SPEED), encoder=encoder)


def test_a_symbol_beyond_the_categories_is_an_error():
    agent = agent_for(spaces.Box(0, 9, (5, 5, 2), np.uint8), encoder=functools.partial(SmallCNN, categories=(3, 4)))
    assert encoder_input(agent, np.full((5, 5, 2), 2)).dtype == np.uint8
    with pytest.raises(UserError, match=r"categories is \(3, 4\), and the image's channels reach \[3, 3\]"):
        encoder_input(agent, np.full((5, 5, 2), 3))


def test_small_cnn_computes_a_convolution():
    encoder = SmallCNN([(4, 3)], ())
    images = np.random.default_rng(0).random((2, 6, 5, 3), np.float32)
    features = encoder(images)
    kernel = tf.reshape(encoder.convolutions[0].kernel, [3, 3, 3, 4])
    assert features.numpy() == pytest.approx(
        tf.nn.relu(tf.nn.conv2d(images, kernel, 1, "VALID")).numpy().reshape(2, -1), abs=1e-5
    )


class Mission(Bandit):
    """Action 1 pays if the text names the board's colour, and action 0 if not. Neither entry alone tells."""

    def __init__(self):
        super().__init__(observation_space=spaces.Dict(board=spaces.Box(0, 1, (5, 5, 1), bool), say=spaces.Text(9)))

    def reset(self, *, seed=None, options=None):
        self.colour = seed % 2
        self.named = seed // 2 % 2
        self.view = {"board": np.full((5, 5, 1), self.colour, bool), "say": ("black", "white")[self.named]}
        return self.view, {}

    def step(self, action):
        return self.view, float(action == (self.colour == self.named)), True, False, {}


@pytest.mark.parametrize("film", [slow(False), True])
def test_a_task_that_needs_pixels_and_text_together_is_learned(film):
    encoders = {"say": functools.partial(HashEncoder, 8), "board": functools.partial(SmallCNN, [(16, 3)], ())}
    encoder = functools.partial(DictEncoder, encoders=encoders, hidden_sizes=(32,), film=film)
    agent, source = collecting(Mission, lanes=4, encoder=encoder, optimizer=Adam(0.003), **QUICK)
    run_steps(agent, source, 600)
    assert [SavedPolicy(agent.task).act(Mission().reset(seed=seed)[0]) for seed in range(4)] == [1, 0, 0, 1]


@pytest.mark.full
def test_babyai_continues_exactly_and_its_config_names_every_encoder(tmp_path):
    train(tmp_path / "whole", MINIGRID, ["minigrid/dqn.gin"])
    train(tmp_path / "halves", MINIGRID | {"Runner.num_iterations": 1}, ["minigrid/dqn.gin"])
    dlm.train(tmp_path / "halves", (), "Runner.num_iterations = 2")
    assert_same_run(tmp_path / "halves", tmp_path / "whole")
    encoders = "{'direction': @MLP, 'image': @SmallCNN, 'mission': @HashEncoder}"
    assert f"DictEncoder.encoders = {encoders}" in (tmp_path / "whole/config.gin").read_text()
    transcript = next(api.evaluations(tmp_path / "whole", Config(), "latest", 1, 0, transcribe=True))["transcript"]
    assert "| mission: go to" in transcript


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minaris_minigrid_data_trains_without_its_environment(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = dlm.create_environment("MiniGrid-Empty-5x5-v0")
    actions = [2, 2, 1, 2, 2]
    buffers = []
    for seed in range(10):
        first = env.reset(seed=seed)[0]
        steps = [env.step(action) for action in actions]
        observations, rewards, terminations, truncations, _ = map(list, zip(*steps, strict=True))
        columns = {name: [each[name] for each in (first, *observations)] for name in first}
        buffers.append(EpisodeBuffer(seed, seed, None, columns, actions, rewards, terminations, truncations))
    text = spaces.Text(99, charset="abcdefghijklmnopqrstuvwxyz ")  # Minari cannot store a MissionSpace
    space = spaces.Dict({**env.observation_space, "mission": text})
    minari.create_dataset_from_buffers("empty/best-v0", buffers, observation_space=space, action_space=env.action_space)
    settings = {"Runner.dataset": "minari:empty/best-v0", "Runner.num_iterations": 1, "Runner.training_steps": 96}
    train(tmp_path / "run", settings | {"DQNAgent.encoder": "@HashEncoder"}, ["offline/cloning.gin"])
    assert rows(tmp_path / "run")[0]["eval_agreement"] == 1


@pytest.mark.full
def test_minatar_trains_on_a_small_convolution_from_the_command_line(tmp_path):
    given = bindings({**SHORT, "create_environment.name": "MinAtar/Breakout-v1"})
    result = cli("train", f"--base_dir={tmp_path}", *(f"--gin_bindings={each}" for each in given))
    assert result.returncode == 0, result.stderr
    assert "DQNAgent.encoder = @SmallCNN" in (tmp_path / "config.gin").read_text() and rows(tmp_path)[1]["loss"] > 0


def test_config_gin_names_the_default_encoder(tmp_path):
    train(
        tmp_path, CARTPOLE | {"Runner.num_iterations": 1, "Runner.training_steps": 2, "Runner.evaluation_episodes": 0}
    )
    assert "DQNAgent.encoder = @MLP\n" in (tmp_path / "config.gin").read_text()


def test_any_importable_wrapper_can_be_named_and_configured():
    wrappers = "[@minigrid.wrappers.ImgObsWrapper, @gymnasium.wrappers.FrameStackObservation]"
    given = ["create_environment.name = 'MiniGrid-Empty-5x5-v0'", f"create_environment.wrappers = {wrappers}"]
    dlm.load_gin_configs((), [*given, "FrameStackObservation.stack_size = 2"])
    assert dlm.create_environment().reset(seed=0)[0].shape == (2, 7, 7, 3)
    with pytest.raises(UserError, match=r"no wrapper 'ImgObsWraper'. Did you mean 'ImgObsWrapper'"):
        dlm.load_gin_configs((), "create_environment.wrappers = [@minigrid.wrappers.ImgObsWraper]")


@pytest.mark.full
def test_a_run_with_such_a_wrapper_opens_in_another_process_once_it_is_trusted(tmp_path):
    given = {**SHORT, "create_environment.name": "MiniGrid-Empty-5x5-v0", "Runner.num_iterations": 1}
    dlm.train(tmp_path, (), [*bindings(given), "create_environment.wrappers = [@minigrid.wrappers.ImgObsWrapper]"])
    assert "--trust_code" in cli("evaluate", f"--base_dir={tmp_path}").stderr
    assert len(json.loads(cli("evaluate", f"--base_dir={tmp_path}", "--trust_code").stdout)["returns"]) == 2


class OwnNormalizer(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.obs_mean = 0.0
        self.count = 0


@pytest.mark.parametrize(
    "wrapper", [gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward, OwnNormalizer]
)
def test_a_wrapper_with_running_statistics_is_refused_in_favour_of_ours(wrapper):
    with pytest.raises(UserError, match=f"{wrapper.__name__} keeps running statistics.*DQNAgent.scale_observations"):
        Lanes(lambda: gymnasium.wrappers.TimeLimit(wrapper(Endless()), 9), 1, 9)
    with warnings.catch_warnings(action="error"):
        Lanes(lambda: gymnasium.wrappers.RecordEpisodeStatistics(Endless()), 1, 9)


def test_a_pettingzoo_environment_is_told_apart():
    env = types.SimpleNamespace(possible_agents=["a", "b"], action_space=lambda agent: spaces.Discrete(2))
    with pytest.raises(UserError, match=r"multi-agent environment.*Wrap it in a Gymnasium environment"):
        EnvSpec.of(env)
