"""The defaults work in any units, and what a user sees or binds stays in the user's."""

import json
import warnings

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from helpers import SHORT, bindings, collect, collecting, flags, rows, run_steps, slow, train
from run_contents import assert_same_run
from served import Served
from toy_envs import Bandit, Endless, Fork, Scripted, Toy

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.envs.observations import are_measured, layout_of
from dopamine_lm.errors import RunWarning
from dopamine_lm.learning import losses
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.scaling import ObservationScale, RewardScale
from dopamine_lm.runs.folder import RunFolder

GAINS = [1e4, 1e-4, 30.0]
OFFSETS = [-3e5, 2e-3, 1000.0]
LEARNING = {
    "Runner.num_envs": 8,
    "Runner.num_iterations": 1,
    "Runner.training_steps": 3200,
    "Runner.evaluation_episodes": 0,
    "DQNAgent.min_replay_history": 128,
    "DQNAgent.update_horizon": 1,
    "DQNAgent.gamma": 0.9,
    "DQNAgent.epsilon_train": 0.5,
    "LinearDecay.period": 3200,
    "MLP.hidden_sizes": (32,),
}


class InUnits(Toy):
    """Another toy, whose rewards and observations are scaled and shifted. It pays nothing for `unpaid` steps."""

    def __init__(self, toy="Fork", reward=1.0, shift=0.0, gains=1.0, offsets=0.0, unpaid=0):
        self.toy = {"Fork": Fork, "Bandit": Bandit, "Endless": Endless}[toy]()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.toy.observation_space.shape)
        self.reward = reward
        self.shift = shift
        self.gains = gains
        self.offsets = offsets
        self.unpaid = unpaid

    def reset(self, *, seed=None, options=None):
        return self.view(self.toy.reset(seed=seed)[0]), {}

    def step(self, action):
        observation, reward, *rest = self.toy.step(action)
        self.unpaid -= 1
        return self.view(observation), self.reward * reward * (self.unpaid < 0) + self.shift, *rest

    def view(self, observation):
        return np.multiply(observation, self.gains) + self.offsets


def in_units(**kwargs):
    return {"create_environment.name": "toy/InUnits-v0", "create_environment.kwargs": kwargs}


def fork_values(run, **kwargs):
    """The Q-values of the two cues."""
    policy = dlm.load_policy(run, trust_code=True)
    env = InUnits(**kwargs)
    return np.array([policy.q_values(env.reset(seed=cue)[0]) for cue in (0, 1)])


def assert_solves_the_fork(run, **kwargs):
    assert fork_values(run, **kwargs) / kwargs["reward"] == pytest.approx(
        np.array([[0.9, 0.27], [0.27, 0.9]]), abs=0.15
    )


def layers_of(run):
    return {name: each for name, each in RunFolder(run).policy("latest")[1].items() if not name.startswith("scaling/")}


def reward_scale(rewards, terminals, gamma=0.9):
    scale = RewardScale(adapts=True)
    scale.add(np.array(rewards, np.float32), np.array(terminals, bool), gamma, [])
    return [float(each) for each in scale.tensors()[:2]]


def test_the_unit_and_the_centre_on_paper():
    assert reward_scale([0, 0, 0, 1], [0, 0, 0, 1]) == [1, 0]  # however seldom it is paid
    assert reward_scale([-1, 3, 0], [0, 0, 0]) == [2.5, 0]  # (1 + 9) / (1 + 3)
    assert reward_scale([0, 0], [0, 1]) == [1, 0]
    assert reward_scale([50, 50, 50, 58], [1, 1, 1, 1]) == [8, 52]  # one turn: the gap, and the mean
    assert reward_scale([0, 50, 0, 58], [0, 1, 0, 1], gamma=1) == [8, 54]  # tokens
    assert reward_scale([0.1] * 7, [1] * 7) == [1, np.float32(0.1)]


@pytest.mark.parametrize("seed", range(5))
def test_observations_are_standardized_however_they_are_batched(seed):
    rng = np.random.default_rng(seed)
    seen = (rng.normal(size=(200, 4)) * [*GAINS, 0] + [*OFFSETS, 7]).astype(np.float32)
    scale = ObservationScale(np.ones(4, bool), adapts=True)
    for batch in np.split(seen, sorted(rng.choice(range(20, 200), 5, replace=False))):
        scale.add(batch)
    standardized = scale(tf.constant(seen)).numpy()
    assert standardized.mean(axis=0) == pytest.approx([0] * 4, abs=1e-4)
    assert standardized.std(axis=0) == pytest.approx([1, 1, 1, 0], abs=1e-4)


def test_a_glitch_is_clipped_and_does_not_flatten_its_number():
    scale = ObservationScale(np.ones(1, bool), adapts=True)
    scale.add(np.resize([[-1.0], [1.0]], (10_000, 1)))
    scale.add(np.array([[3.4e38]]))
    assert scale(tf.constant([[1.0], [3.4e38], [-3.4e38]])).numpy().ravel() == pytest.approx([0.7, 10, -10], abs=0.01)


def test_an_observation_that_never_changes_is_not_all_zeros():
    scale = ObservationScale(np.ones(4, bool), adapts=True)
    scale.add(np.full((9, 4), 300.0))
    assert scale(tf.fill([1, 4], 300.0)).numpy().tolist() == [[0.5] * 4]


def test_a_one_hot_vector_has_no_units():
    space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(0, 9, (1,))])
    scale = ObservationScale(are_measured(layout_of(space)), adapts=True)
    scale.add(np.array([[1, 0, 2], [1, 0, 6]]))
    assert scale(tf.constant([[0.0, 1.0, 6.0]])).numpy().tolist() == [[0, 1, 1]]


@pytest.mark.parametrize(("delta", "error"), [("auto", 1.5), (None, 2.0), (50.0, 0.875)])
def test_a_bound_huber_delta_is_in_the_users_units(delta, error):
    # The error is 200, which is 2 units. A delta of 50 is half a unit: 0.5 * (2 - 0.25).
    now = Values(tf.constant([[100.0]]), unit=100.0)
    batch = dlm.Batch(*[None] * 2, tf.constant([0]), *[None] * 5)
    assert float(losses.regression(now, tf.constant([[300.0]]), batch, delta)[0]) == error


PARTS = {
    "dqn": {},
    "c51": {"QHead.distribution": "@Categorical", "DQNAgent.sampler": "@PrioritizedSampler", "QHead.noisy": True},
    "hl_gauss": {"QHead.distribution": "@HLGauss"},
    "quantiles": {"QHead.distribution": "@Quantiles", "Quantiles.num_quantiles": 5},
    "iqn": {"QHead.distribution": "@ImplicitQuantiles", "DQNAgent.loss": "@MunchausenLoss"},
    "soft": {"DQNAgent.loss": "@SoftQLoss"},
    "spr": {"DQNAgent.loss": "@SPRLoss", "SPRLoss.steps": 1},
    "recurrent": {"DQNAgent.memory": "@RecurrentMemory", "RecurrentMemory.burn_in": 0, "RecurrentMemory.length": 2},
    "pqn": {"DQNAgent.loss": "@QLambdaLoss", "DQNAgent.sampler": "@RolloutSampler", "DQNAgent.update_period": 20},
}


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("part", ["c51", *(slow(part) for part in PARTS if part != "c51")])
def test_other_units_give_the_same_layers(part, tmp_path):
    """Powers of two change no bit."""
    for name, factor in (("small", 2.0**-13), ("large", 2.0**13)):
        units = in_units(reward=factor, gains=[factor, 1 / factor, 1], unpaid=15)  # paid after the first updates
        train(tmp_path / name, {**SHORT, "Runner.num_iterations": 1, "MLP.hidden_sizes": (8,), **PARTS[part], **units})
    small, large = (layers_of(tmp_path / name) for name in ("small", "large"))
    for name in small:
        np.testing.assert_allclose(small[name], large[name], atol=1e-4 if part == "recurrent" else 1e-6)
    assert rows(tmp_path / "large")[0]["loss"] == pytest.approx(rows(tmp_path / "small")[0]["loss"], rel=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("method", ["cql", "implicit", "monte_carlo"])
def test_logs_in_other_units_give_the_same_layers(method, tmp_path):
    for name, factor in (("small", 2.0**-13), ("large", 2.0**13)):
        collect(tmp_path / f"{name}.jsonl", 20, *flags(in_units(reward=factor, gains=[factor, 1 / factor, 1])))
        short = {"Runner.num_iterations": 1, "Runner.training_steps": 32, "MLP.hidden_sizes": (8,)}
        train(tmp_path / name, short | {"Runner.dataset": f"{tmp_path / name}.jsonl"}, [f"offline/{method}.gin"])
    np.testing.assert_equal(layers_of(tmp_path / "small"), layers_of(tmp_path / "large"))
    assert rows(tmp_path / "large")[0]["mean_q"] == pytest.approx(2.0**26 * rows(tmp_path / "small")[0]["mean_q"])


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    units = {"reward": 1e4, "gains": GAINS, "offsets": OFFSETS}
    run = tmp_path_factory.mktemp("awkward")
    train(run, LEARNING | in_units(**units), ["classic/dqn.gin"])
    return run, units


def test_it_learns_in_awkward_units_and_answers_in_them(awkward):
    assert_solves_the_fork(awkward[0], **awkward[1])


def test_the_scaling_goes_with_init_from_and_export(awkward, tmp_path):
    run, units = awkward
    idle = {"Runner.training_steps": 8, "Runner.init_from": str(run), "DQNAgent.scale_observations": False}
    train(tmp_path / "next", LEARNING | in_units(**units) | idle, ["classic/dqn.gin"])
    assert fork_values(tmp_path / "next", **units) == pytest.approx(fork_values(run, **units), rel=1e-3)
    assert main(["export", f"--base_dir={run}", f"--output={tmp_path / 'model'}"]) == 0
    model = tf.saved_model.load(tmp_path / "model")
    answer = model.act(np.float32(InUnits(**units).reset(seed=1)[0]), model.initial_state())
    assert answer["q_values"].numpy() == pytest.approx(fork_values(run, **units)[1], rel=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("method", ["cql", "cloning"])
def test_an_online_run_starts_with_the_policy_that_was_learned_from_logs(method, tmp_path):
    units = {"reward": 1e4, "gains": GAINS, "offsets": OFFSETS}
    collect(tmp_path / "logs.jsonl", 100, *flags(in_units(**units)))
    logged = {"Runner.dataset": str(tmp_path / "logs.jsonl"), "Runner.num_iterations": 1, "Runner.training_steps": 320}
    train(tmp_path / "logged", in_units(**units) | logged, ["classic/dqn.gin", f"offline/{method}.gin"])
    idle = in_units(**units) | {"Runner.init_from": str(tmp_path / "logged"), "Runner.training_steps": 16}
    for iterations in (1, 2):
        train(tmp_path / "online", idle | {"Runner.num_iterations": iterations}, ["classic/dqn.gin"])
    before, after = (fork_values(tmp_path / name, **units) for name in ("logged", "online"))
    if method == "cloning":  # its logits become values, in the reward's unit
        before *= 1e4
    assert after == pytest.approx(before, abs=0.1 * float(np.abs(before).max()))


@pytest.mark.full
def test_weights_that_learned_without_scaling_go_on_without(tmp_path):
    units = {"reward": 5.0, "gains": 3.0}
    raw = {"DQNAgent.scale_observations": False, "DQNAgent.scale_rewards": False}
    train(tmp_path / "raw", SHORT | in_units(**units) | raw)
    idle = SHORT | in_units(**units) | {"Runner.init_from": str(tmp_path / "raw"), "Adam.learning_rate": 0.0}
    with pytest.warns(RunWarning, match="does not scale those either"):
        train(tmp_path / "next", idle)
    train(tmp_path / "next", idle | {"Runner.num_iterations": 3})
    np.testing.assert_equal(fork_values(tmp_path / "next", **units), fork_values(tmp_path / "raw", **units))


@pytest.mark.full
@pytest.mark.parametrize("config", ["dqn", "rainbow"])
@pytest.mark.parametrize("reward", [1e-4, 1e4])
def test_it_learns_when_the_first_reward_comes_late(config, reward, tmp_path):
    units = {"reward": reward, "gains": GAINS, "offsets": OFFSETS}
    late = {"Runner.training_steps": 9600, "LinearDecay.period": 9600, **in_units(**units, unpaid=60)}
    train(tmp_path, LEARNING | late, [f"classic/{config}.gin"])
    assert_solves_the_fork(tmp_path, **units)


class LateCue(Toy):
    """A bandit whose cue is stuck through the warm-up."""

    def __init__(self):
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.cue = seed % 2 if self.episodes > 40 else 0
        return [500 + self.cue / 100], {}

    def step(self, action):
        return [0.0], 1e6 + (action == self.cue), True, False, {}


@pytest.mark.full
def test_a_number_that_was_constant_and_a_shifted_reward_of_one_turn_are_learned(tmp_path):
    train(tmp_path, LEARNING | {"create_environment.name": "toy/LateCue-v0"}, ["classic/dqn.gin"])
    policy = dlm.load_policy(tmp_path)
    q_values = np.array([policy.q_values([500 + cue / 100]) for cue in (0, 1)])
    assert q_values - 1e6 == pytest.approx(np.eye(2), abs=0.2)


@pytest.mark.full
@pytest.mark.parametrize("distribution", ["@Categorical", "@HLGauss"])
def test_the_atoms_hold_a_value_that_no_cut_episode_has_earned(distribution, tmp_path):
    changes = {"QHead.distribution": distribution, "Runner.max_steps_per_episode": 2, "Runner.training_steps": 9600}
    changes |= {"LinearDecay.period": 9600, **in_units(toy="Endless", reward=-300.0)}
    train(tmp_path, LEARNING | changes, ["classic/dqn.gin"])
    assert dlm.load_policy(tmp_path).q_values([1.0]) == pytest.approx([-3000] * 2, rel=0.1)


@pytest.mark.full
def test_a_bound_vmax_keeps_its_meaning_and_is_named_if_it_clips(tmp_path):
    changes = {"QHead.distribution": "@Categorical", "Categorical.vmax": 5.0, **in_units(toy="Endless", reward=300.0)}
    with pytest.warns(RunWarning, match="far beyond the atoms from -5 to 5"):
        train(tmp_path, LEARNING | changes, ["classic/dqn.gin"])
    assert dlm.load_policy(tmp_path).q_values([1.0]) == pytest.approx([5, 5], abs=0.1)


@pytest.mark.full
def test_bound_input_bounds_replace_the_statistics(tmp_path):
    train(tmp_path, SHORT | in_units(gains=8.0) | {"MLP.input_bounds": [(0, 8)] * 3, "MLP.hidden_sizes": ()})
    assert dlm.load_policy(tmp_path).inspect([[0, 6, 8]])["features"].tolist() == [[-1, 0.5, 1]]


@pytest.mark.full
def test_the_statistics_resume_bit_for_bit(tmp_path):
    settings = SHORT | PARTS["c51"] | {"create_environment.name": "Acrobot-v1", "MLP.hidden_sizes": (8,)}
    for name, iterations in (("whole", 3), ("cut", 1), ("cut", 2), ("cut", 3)):
        train(tmp_path / name, settings | {"Runner.num_iterations": iterations, "Runner.training_steps": 50})
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_reward_that_drowns_the_others_is_named():
    def play(last_reward):
        agent, source = collecting(lambda: Scripted([0.01] * 50 + [last_reward]), min_replay_history=999)
        run_steps(agent, source, 150)

    with warnings.catch_warnings(action="error", category=RunWarning):
        play(10)
    with pytest.warns(RunWarning, match=r"up to 1e\+09, drown the usual ones of about 0.01"):
        play(-1e9)


@pytest.mark.full
@pytest.mark.parametrize("reward", [1e-4, 1e4])
def test_a_served_run_learns_in_any_units(reward):
    env = InUnits(reward=reward, gains=GAINS, offsets=OFFSETS)
    schedule = {"min_replay_history": 64, "update_period": 1, "target_update_period": 32, "epsilon_train": 0.5}
    served = Served(env.observation_space, env.action_space, gamma=0.9, replay_capacity=4000, **schedule)
    for episode in map(str, range(600)):
        served("start_episode", episode)
        observation = env.reset(seed=int(episode))[0]
        paid = {}
        for step in range(2):
            action = served("get_action", episode, step=step, observation=observation.tolist(), **paid)["action"]
            observation, paid["reward"], *_ = env.step(action)
        served("end_episode", episode, step=2, **paid)
        served.agent.learn()
    q_values = [SavedPolicy(served.agent.task).q_values(env.reset(seed=cue)[0]) / reward for cue in (0, 1)]
    assert np.array(q_values) == pytest.approx(np.array([[0.9, 0.27], [0.27, 0.9]]), abs=0.25)


@gin.configurable
class MembersLoss:
    def __call__(self, online, target, batch, seed):
        taken = tf.gather(online(batch.observations).members, batch.actions, batch_dims=1)
        next_values = tf.reduce_max(target(batch.next_observations).members, axis=1)
        returns = batch.rewards[:, None] + batch.discounts[:, None] * next_values
        errors = tf.reduce_mean(tf.square(tf.stop_gradient(returns) - taken), axis=1)
        return tf.reduce_mean(errors), errors, {"largest_reward": tf.reduce_max(batch.rewards)}


@pytest.mark.parametrize("reward", [1e-6, slow(1e4)])
def test_a_users_head_and_loss_learn_in_the_users_units(reward, tmp_path):
    own = ["import own_parts", "DQNAgent.head = @EnsembleHead", "DQNAgent.loss = @MembersLoss"]
    dlm.train(tmp_path, "classic/dqn.gin", [*own, *bindings(LEARNING | in_units(reward=reward))], seed=0)
    assert_solves_the_fork(tmp_path, reward=reward)
    assert rows(tmp_path)[0]["largest_reward"] == pytest.approx(reward)


def completions_under(run, config, model, factor, shift, **more):
    def reward(completions):
        return [factor * (len(text) % 3 == 0) + shift for text in completions]

    settings = {"Runner.num_iterations": 1, "Runner.evaluation_episodes": 0, "Decoding.max_new_tokens": 4, **more}
    dlm.tune(run, model, ["go north", "open the door"], reward, settings, 0, config)
    return [json.loads(line)["completion"] for line in (run / "samples.jsonl").read_text().splitlines()]


@pytest.mark.full
@pytest.mark.parametrize("config", ["generation/lora.gin", "generation/tune.gin"])
def test_a_scale_and_a_shift_of_a_completions_reward_change_nothing(config, tiny_model, tmp_path):
    if config == "generation/lora.gin":
        model = "random:16x2"
        more = {"Runner.training_steps": 48}
    else:
        model = tiny_model("gpt2")
        more = {"Runner.training_steps": 1000, "DQNAgent.min_replay_history": 0}
        more["Decoding.top_k"] = 6
    plain = completions_under(tmp_path / "plain", config, model, 1, 0, **more)
    assert completions_under(tmp_path / "other", config, model, 1e4, -3e4, **more) == plain
    assert rows(tmp_path / "other")[0]["train_kl"] == pytest.approx(rows(tmp_path / "plain")[0]["train_kl"], rel=0.01)
    assert rows(tmp_path / "plain")[0]["train_kl"] > 1e-5


@pytest.mark.full
def test_a_bound_kl_weight_is_in_the_users_units(tmp_path):
    def kl_under(name, factor, kl_weight):
        more = {"Runner.training_steps": 48, "Lora.kl_weight": kl_weight}
        completions_under(tmp_path / name, "generation/lora.gin", "random:16x2", factor, 0, **more)
        return rows(tmp_path / name)[0]["train_kl"]

    plain = kl_under("plain", 1, 0.5)
    assert kl_under("both", 100, 50.0) == pytest.approx(plain, rel=0.01)
    assert kl_under("rewards", 100, 0.5) > 1.1 * plain
