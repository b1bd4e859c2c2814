"""Actions as text, the memory of an episode, and the rule against loops."""

import functools
import json

import gymnasium
import numpy as np
import pytest
from helpers import SHORT, all_transitions, bindings, cli, collecting, q_values, rows, run_steps, seen, slow, train
from run_contents import assert_same_run
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from toy_envs import Bandit, Corridor, Menu, Offering

import dopamine_lm as dlm
from dopamine_lm.core.evaluation import play_episodes
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.core.watchers import Transcript
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.learning.losses import MunchausenLoss, QLearningLoss
from dopamine_lm.learning.optimizers import Adam
from dopamine_lm.networks.distributions import Categorical, ImplicitQuantiles, Quantiles
from dopamine_lm.networks.heads import QHead
from dopamine_lm.replay.samplers import PrioritizedSampler
from dopamine_lm.text.cross import CrossEncoder
from dopamine_lm.text.hashing import HashEncoder, hash_vector
from dopamine_lm.text.memory import TextMemory
from dopamine_lm.text.scratch import ScratchTransformer
from dopamine_lm.text.transformer import TransformerEncoder

HASH = functools.partial(HashEncoder, 16)
SMALL = {**SHORT, "DQNAgent.encoder": "@HashEncoder", "HashEncoder.width": 16, "Combiner.width": 16}


def text_agent(create_env, encoder=HASH, **arguments):
    dlm.load_gin_configs([], ["Combiner.width = 32"])
    quick = {"min_replay_history": 32, "update_period": 2, "batch_size": 16, "target_update_period": 40}
    quick |= {"gamma": 0.5, "epsilon_train": 1.0, "epsilon_eval": 0.0, "optimizer": Adam(5e-3)}
    return collecting(create_env, lanes=2, encoder=encoder, **quick | arguments)


def scores(agent, create_env):
    return [outcome.score for outcome in play_episodes(agent.task, Lanes(create_env, 2, 99), range(2), 0.0)]


def head(**arguments):
    return functools.partial(QHead, **arguments)


def assert_learns_the_menu(agent, source, steps=1000, tolerance=0.15):
    run_steps(agent, source, steps)
    assert scores(agent, Menu) == [1, 1]
    policy = SavedPolicy(agent.task)
    policy.act("red", ["go red", "go blue"])
    assert policy.q_values("south", ["wait", "finish"]) == pytest.approx([0, 1], abs=tolerance)


@pytest.mark.full
def test_the_target_is_the_best_of_the_next_offer():
    agent, source = text_agent(Menu)
    assert_learns_the_menu(agent, source)
    assert SavedPolicy(agent.task).q_values("blue", ["go red", "go blue"]) == pytest.approx([0, 0.5], abs=0.1)


@pytest.mark.full
@pytest.mark.parametrize(
    "parts",
    [
        lambda: {
            "head": head(dueling=True, noisy=True, initial_noise=0.1, distribution=Categorical(11, vmax=1)),
            "loss": QLearningLoss(double=True),
            "sampler": PrioritizedSampler(),
            "update_horizon": 2,
        },
        lambda: {"head": head(dueling=True, distribution=Quantiles(8))},
        lambda: {"head": head(dueling=True, distribution=ImplicitQuantiles(4, 4, 4, 8))},
        lambda: {"loss": MunchausenLoss(bonus_scale=0.05)},
    ],
)
def test_the_family_learns_among_text_actions(parts):
    assert_learns_the_menu(*text_agent(Menu, **parts()), tolerance=0.3)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["frozen", "top layers", "cross", "trainable cross", "scratch"])
def test_each_encoder_learns_among_text_actions(tiny_model, kind):
    frozen, top_layers = (functools.partial(TransformerEncoder, tiny_model("bert"), None, count) for count in (0, 1))
    encoder = {
        "frozen": frozen,
        "top layers": top_layers,
        "cross": functools.partial(CrossEncoder, frozen),
        "trainable cross": functools.partial(CrossEncoder, top_layers),
        "scratch": functools.partial(ScratchTransformer, 1, 16),
    }[kind]
    create_env = functools.partial(Corridor, 0)
    agent, source = text_agent(create_env, encoder, optimizer=Adam(2e-3))
    before = agent.task.network.weights()
    run_steps(agent, source, 600)
    assert scores(agent, create_env) == [1, 1]
    changed = [name for name, now in agent.task.network.weights().items() if (now != before[name]).any()]
    assert any(name.startswith("backbone/") for name in changed) == (kind in ("top layers", "trainable cross"))


def test_a_cross_encoder_reads_the_steps_the_task_and_the_action_and_has_a_limit():
    agent, _ = text_agent(Menu, functools.partial(CrossEncoder, HASH, max_actions=3))
    memory = agent.task.new_memory()
    seen(memory, TimeStep("red", valid_actions=("go",)))
    memory.took(0)
    offer = seen(memory, TimeStep("south", valid_actions=("finish", "wait"))).offer
    assert [each.text for each in offer.texts] == ["go\nsouth\nred\nfinish", "go\nsouth\nred\nwait"]
    with pytest.raises(UserError, match=r"4 actions are offered, and CrossEncoder\.max_actions is 3"):
        SavedPolicy(agent.task).act("red", list("abcd"))


@pytest.mark.parametrize("encoder", [HASH, slow(functools.partial(ScratchTransformer, 1, 16))])
def test_order_company_and_novelty_of_actions_do_not_matter(encoder):
    policy = SavedPolicy(text_agent(Menu, encoder)[0].task)
    many = ["go north", *(f"open door {number}" for number in range(998)), "open the blue door " * 9]
    values = policy.q_values("red", many)
    assert values.dtype == np.float32 and values.shape == (1000,) and len(set(values)) > 800
    assert policy.q_values("red", ["go north"]) == pytest.approx(values[:1], abs=1e-5)
    assert (policy.q_values("red", many[::-1] + many[:1]) == [*values[::-1], values[0]]).all()
    for listed in (many, many[::-1], np.array(many), set(many)):
        policy.reset()
        assert policy.act("red", listed) == many[values.argmax()]


def test_dueling_centres_on_the_offered_actions_alone():
    policy = SavedPolicy(text_agent(Menu, head=head(dueling=True))[0].task)
    assert policy.q_values("red", ["a", "b", "c"]).mean() == pytest.approx(policy.q_values("red", ["d"])[0], abs=1e-5)


def test_exploration_draws_each_offered_action_alike_and_replay_shares_a_long_list():
    agent, source = text_agent(functools.partial(Menu, extras=998), min_replay_history=10**6)
    run_steps(agent, source, 400)
    batch = all_transitions(agent)
    assert set(batch.action_mask.sum(axis=1)) == {1000, 1001}
    assert not batch.next_action_mask[batch.discounts == 0].any()
    assert np.histogram(batch.actions, 4, (0, 1001))[0] == pytest.approx(100, abs=30)
    assert len(agent.task.caches[0].texts._training.held_groups) < 10


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        ([], r"step 1 of the episode.*valid_actions.* is empty, and the episode is not over"),
        (None, "must list the actions as strings"),
        ("go north", "should be a list of strings, and is 'go north'"),
        ([0, 1], "should be a list of strings"),
    ],
)
def test_a_bad_offer_is_named(offer, message):
    lanes = Lanes(lambda: Offering([["go"], offer]), 1, 9)
    lanes.reset(0, 0)
    with pytest.raises(UserError, match=message):
        lanes.step([0])


@pytest.mark.parametrize(("offer", "terminal"), [(["go"], False), ([], True)])
def test_a_time_limit_bootstraps_if_anything_is_offered(offer, terminal):
    lanes = Lanes(lambda: Offering([["go"], offer]), 1, 1)
    lanes.reset(0, 0)
    step = lanes.step([0])[0]
    assert (step.last, step.terminal) == (True, terminal)


def test_misfits_are_named():
    policy = SavedPolicy(text_agent(Menu)[0].task)
    for listed, message in (([], "allows no action"), (None, "should be a list of strings")):
        with pytest.raises(UserError, match=message):
            policy.act("red", listed)
    with pytest.raises(UserError, match="memory needs text observations"):
        collecting(Bandit, memory=TextMemory)
    with pytest.raises(UserError, match="CrossEncoder needs text actions"):
        text_agent(lambda: Bandit(("a", "b")), functools.partial(CrossEncoder, HASH))
    numbered = Menu()
    numbered.action_space = gymnasium.spaces.Discrete(9)
    with pytest.warns(RunWarning, match="valid_actions.* is not read"):
        Lanes(lambda: numbered, 1, 9).reset(0, 0)


def test_a_long_offer_that_a_batch_shares_is_valued_as_any_other():
    agent, _ = text_agent(Menu)
    long = tuple(sorted(f"take {number}" for number in range(300)))
    first, second, ended, other = (
        seen(agent.task.new_memory(), TimeStep(text, valid_actions=offer))
        for text, offer in (("a", long), ("b", long), ("c", ()), ("c", ("go",)))
    )
    shared = [[first], [second], [ended]]
    apart = [[first], [second], [other]]
    assert [len(agent.task.new_store().batch(stacks).offer) for stacks in (shared, apart)] == [1, 3]
    assert q_values(agent, *shared)[:2, :300] == pytest.approx(q_values(agent, *apart)[:2, :300], abs=1e-5)


def test_memory_holds_the_task_the_last_steps_and_the_tries():
    memory = text_agent(Menu, memory=TextMemory(length=2))[0].task.new_memory()
    for observation, action in (("Find it.\r\n\r\nhall", 0), ("hall", 0), ("hall", 1), ("yard", 0)):
        seen(memory, TimeStep(observation, valid_actions=("go", "wait")))
        memory.took(action)
    state = seen(memory, TimeStep("hall", valid_actions=("go", "wait")))
    pieces = (state.task.texts, state.observations, state.past_actions)
    assert [[each.text for each in texts] for texts in pieces] == [
        ["Find it.", "hall"],
        ["hall", "yard"],
        ["go", "wait"],
    ]
    assert state.tried.tolist() == [[0, 3, 1], [1, 1, 1]]
    assert seen(memory, TimeStep("hall", valid_actions=("eat", "go"))).tried.tolist() == [[1, 3, 0]]


@pytest.mark.parametrize("task", [" ".join(f"word{number}" for number in range(5000)), "北へ行く。" * 300])
def test_a_long_task_is_never_cut(task):
    agent, _ = text_agent(Menu, functools.partial(ScratchTransformer, 1, 8, 1, max_length=32))
    first = seen(agent.task.new_memory(), TimeStep(task, valid_actions=("go",)))
    assert "".join(piece.text for piece in first.task.texts) == task and not first.task.truncated
    assert first.observations[0] is first.task.texts[-1]


@pytest.mark.full
@pytest.mark.parametrize(
    "create_env",
    [functools.partial(Corridor, 4), functools.partial(Corridor, 2, cue_at=1, listed=False)],
    ids=["the task", "the last steps, with Discrete actions"],
)
def test_an_agent_learns_what_only_memory_holds(create_env):
    agent, source = text_agent(create_env, memory=TextMemory(length=2))
    run_steps(agent, source, 1000)
    assert scores(agent, create_env) == [1, 1]


def test_the_novelty_bonus_falls_with_the_episodes_that_took_an_action_and_is_not_logged():
    create_env = functools.partial(Offering, [["go"], ["go"], ["open"]], reward=1.0)
    agent, source = collecting(create_env, encoder=HASH, novelty_bonus=6.0)
    run_steps(agent, source, 9)
    assert all_transitions(agent).rewards.tolist() == [7, 1, 7, 4, 1, 4, 3, 1, 3]
    assert source.episodes.pop_means()["return"] == 3


def test_texts_outside_a_models_vocabulary_are_told_apart(tiny_model):
    encoder = TransformerEncoder(tiny_model("bert"))
    with pytest.warns(RunWarning, match="vocabulary lacks.*multilingual"):
        vectors = [encoder.prepare(text)[0] for text in ("ไปเหนือ", "ไปใต้", "北", "南", "🙂", "\ud800")]
    assert len(np.unique(vectors, axis=0)) == 6


def test_the_hash_is_the_same_in_every_release():
    # SHAKE256 of no bytes begins 46 b9 dd 2b (FIPS 202).
    assert hash_vector("", 4) == pytest.approx((np.array([0x46, 0xB9, 0xDD, 0x2B]) - 127.5) * 12**0.5 / 256)


@pytest.mark.filterwarnings("ignore:.*your own loop plays the episodes")
@pytest.mark.full
def test_the_rule_against_loops_is_the_same_everywhere(tmp_path):
    offer = ["go", "north", "south"]
    settings = {
        **SMALL,
        "TextMemory.repeat_penalty": 100.0,
        "Runner.num_envs": 1,
        "Runner.num_iterations": 1,
        "Runner.training_steps": 9,
        "Runner.max_steps_per_episode": 9,
        "DQNAgent.epsilon_start": 0.0,
        "DQNAgent.epsilon_eval": 0.0,
    }
    dlm.load_gin_configs([], bindings(settings))
    envs = []
    dlm.Runner(tmp_path / "a", None, lambda: envs.append(Offering([offer])) or envs[-1]).run_experiment()
    in_training = envs[0].history[0]
    in_evaluation = envs[1].history[0]
    assert [sorted(in_training[start : start + 3]) for start in (0, 3, 6)] == [offer] * 3

    policy = dlm.load_policy(tmp_path / "a")
    in_policy = []
    for _ in range(9):
        assert np.abs(policy.q_values("the door", offer)).max() < 50
        in_policy.append(policy.act("the door", offer))

    with dlm.Runner(tmp_path / "b").open_agent(Offering.observation_space, Offering.action_space) as agent:
        agent.eval_mode = True
        in_own_loop = [agent.begin_episode("the door", valid_actions=offer)]
        in_own_loop += [agent.step(0, "the door", valid_actions=offer) for _ in range(8)]
    assert in_training == in_evaluation == in_policy == in_own_loop


@pytest.mark.full
def test_a_run_continues_exactly_whatever_the_order_of_its_lists(tmp_path):
    settings = {
        **SMALL,
        "create_environment.name": "toy/Menu-v0",
        "Runner.training_steps": 102,
        "Combiner.dropout": 0.2,
    }
    settings["DQNAgent.novelty_bonus"] = 1.0
    settings["create_environment.kwargs"] = {"cues": ("$array", "\ud800 北")}
    train(tmp_path / "whole", settings)
    train(tmp_path / "parts", {**settings, "Runner.num_iterations": 1})
    train(tmp_path / "parts", settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert rows(tmp_path / "parts")[-1]["cache_hits"] > 500


@pytest.mark.full
def test_a_transcript_shows_the_top_actions_and_keeps_a_games_text_inert(tmp_path):
    cues = ("<script>alert(1)</script>\n# a heading\r```", "\x1b[2J北")
    settings = {**SMALL, "create_environment.name": "toy_envs:toy/Menu-v0", "DQNAgent.min_replay_history": 1000}
    train(tmp_path, {**settings, "create_environment.kwargs": {"cues": cues, "extras": 9}})
    (events,) = (tmp_path / "tensorboard").iterdir()
    logged = [
        (event.step, value.metadata.plugin_data.plugin_name, value.tensor.string_val[0].decode())
        for event in EventFileLoader(str(events)).Load()
        for value in event.summary.value
        if value.tag == "Eval/Transcript"
    ]
    assert [entry[:2] for entry in logged] == [(100, "text"), (200, "text")]
    assert all(line.startswith("    ") for *_, text in logged for line in text.splitlines())

    result = cli("evaluate", f"--base_dir={tmp_path}", "--transcript", "--trust_code", PYTHONIOENCODING="ascii")
    *lines, last = result.stdout.splitlines()
    assert "\x1b" not in result.stdout and json.loads(last)["lengths"] == [2, 2]
    policy = dlm.load_policy(tmp_path)
    shown = [line for line in lines if " Q " in line]
    offer = [*(f"go {cue}" for cue in cues), *(f"door {number}" for number in range(9))]
    top = np.sort(policy.q_values(cues["<script>" not in lines[1]], offer))[::-1][:5]
    assert [float(line.split("Q")[1].split()[0]) for line in shown[:5]] == pytest.approx(top, abs=1e-3)
    assert len(shown) == 10 and shown[0].startswith("  > ")


def test_a_transcript_marks_repeats_and_keeps_to_its_limits():
    create_env = functools.partial(Offering, [["go north"]], reward=1.0)
    agent, _ = text_agent(create_env)
    transcript = Transcript(agent.task.spec, max_steps=2, max_characters=3)
    play_episodes(agent.task, Lanes(create_env, 1, 5), range(1), 0.0, watchers=[transcript])
    lines = str(transcript).splitlines()
    assert lines[7].endswith("go  [...]  (less 0.1 for repeats)")
    assert lines[10:] == ["Cut after step 5, with return 5", "  | the [...]"]
