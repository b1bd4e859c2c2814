"""The server's bookkeeping, without HTTP: what reaches replay, and what is refused."""

import functools
import random
import shutil
import time

import numpy as np
import pytest
from gymnasium import spaces
from helpers import all_transitions, bindings, slow
from served import NUMBER, TEXT, Served

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.learning.losses import QLearningLoss
from dopamine_lm.replay.samplers import PrioritizedSampler, RolloutSampler, UniformSampler
from dopamine_lm.serving.listener import Refusal
from dopamine_lm.serving.settings import Server, space_of
from dopamine_lm.text.hashing import HashEncoder

UNSCALED = {"scale_rewards": False, "scale_observations": False}


def test_a_request_that_is_sent_again_has_one_effect():
    served = Served()
    requests = [
        ("start_episode", {}),
        ("get_action", {"step": 0, "observation": [1]}),
        ("log_action", {"step": 1, "observation": [2], "reward": 5, "action": 2}),
        ("end_episode", {"step": 2, "observation": [3], "reward": 7, "truncated": True, "info": {"won": True}}),
    ]
    answers = []
    for route, body in requests:
        twice = served.batch(*[(route, {"episode": "a", **body})] * 2)
        assert twice == [served(route, **body)] * 2
        answers.append(twice[0])
    batch = all_transitions(served.agent)
    assert (batch.observations.ravel().tolist(), batch.next_observations.ravel().tolist()) == ([1, 2], [2, 3])
    assert (batch.actions.tolist(), batch.rewards.tolist()) == ([answers[1]["action"], 2], [5, 7])
    assert batch.discounts.tolist() == [0.5, 0.5]
    assert served.source.episodes.state().items() >= {"return": [12, 1], "length": [2, 1], "won": [1, 1]}.items()


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("get_action", {"observation": [1, 2]}, 422, r"shape \(2,\)"),
        ("get_action", {"observation": [float("nan")]}, 422, "NaN"),
        ("get_action", {"observation": None}, 422, "NaN"),
        ("get_action", {"observation": {"a": 1}}, 422, "does not fit"),
        ("get_action", {"reward": float("inf")}, 422, "reward: .*finite"),
        ("get_action", {"reward": 1e39}, 422, "reward is"),
        ("get_action", {"reward": 1e20}, 422, r"reward is 1e\+20.*overflow"),
        ("end_episode", {"reward": -2e15}, 422, r"reward is -2e\+15"),
        ("get_action", {"observation": [3.4e38]}, 422, r"observation is 3.4e\+38"),
        ("end_episode", {"observation": [-(2**63)], "truncated": True}, 422, r"observation is -9.2"),
        ("end_episode", {"info": {"won": 1e308}}, 422, r"info\['won'\] is 1e\+308"),
        ("get_action", {"observation": "\udc80"}, 400, "half of a surrogate pair"),
        ("get_action", {"action_mask": [1, "1", 0]}, 422, "mask should hold numbers"),
        ("log_action", {"action": ["left", 1]}, 422, "action should hold numbers"),
        ("get_action", {"rewards": 1}, 422, "rewards: Extra"),
        ("get_action", {"action_mask": [0, 0, 0]}, 422, "allows nothing"),
        ("get_action", {"valid_actions": ["a"]}, 422, "valid_actions is for"),
        ("get_action", {"step": 2}, 409, "is at step 1"),
        ("get_action", {"step": 0, "observation": [9]}, 409, "is at step 1"),
        ("get_action", {"episode": "b"}, 410, "'b' is unknown"),
        ("log_action", {"action": 3}, 422, "not an action"),
        ("log_action", {"action": 1.5}, 422, "not an action"),
        ("log_action", {"action": 1, "action_mask": [1, 0, 1]}, 422, "mask forbids"),
        ("end_episode", {"observation": None, "truncated": True}, 422, "last observation"),
    ],
)
def test_a_bad_request_is_named_and_leaves_no_trace(route, body, status, message):
    served = Served()
    served("start_episode")
    served("get_action", step=0, observation=[1])
    with pytest.raises(Refusal, match=message) as refused:
        served(route, **{"step": 1, "observation": [2], "reward": 100, **body})
    served("end_episode", step=1, reward=3)
    assert refused.value.status == status and served.rewards() == [3] and served.agent.steps == 1


def test_small_large_and_shifted_numbers_are_accepted():
    served = Served()
    served("start_episode")
    for step, reward in enumerate([0, 1e-4, 1e4, -1e12]):
        served("get_action", step=step, observation=[1.8e12 + step], reward=reward)
    served("end_episode", step=4, info={"won": 1, "nanoseconds": 1.8e18})
    assert served.agent.steps == 4 and served.source.episodes.state()["return"] == [1e-4 + 1e4 - 1e12, 1]


@pytest.mark.parametrize("sampler", [slow(UniformSampler), PrioritizedSampler])
def test_a_step_that_overflows_the_update_stops_neither_the_run_nor_its_restart(sampler):
    parts = {"sampler": sampler, "loss": functools.partial(QLearningLoss, huber_delta=None)}
    served = Served(min_replay_history=0, update_period=1, batch_size=4, **parts, **UNSCALED)
    with pytest.warns(RunWarning, match="overflow float32 are skipped"):
        for episode in range(40):
            served("start_episode", str(episode))
            served("get_action", str(episode), step=0, observation=[1 if episode else 1e15])
            served("end_episode", str(episode), step=1, reward=1 if episode else -1e15)
            served.agent.learn()
            if episode == 1:
                served.restart()
    total, applied = served.agent.tally.state()["loss"]
    assert np.isfinite(total) and 25 < applied < 40 and applied == served.agent.learner.optimizer.iterations


def test_abandoned_episodes_that_overwrite_a_rollout_do_not_stop_the_run():
    served = Served(sampler=RolloutSampler, replay_capacity=32, min_replay_history=0, update_period=2)
    for episode in range(40):
        served("start_episode", str(episode))
        served("get_action", str(episode), step=0, observation=[1])
        if episode in (0, 39):
            served("end_episode", str(episode), step=1, reward=episode)
        else:
            served.episodes._cut(str(episode))
    with pytest.warns(RunWarning, match="overwritten"):
        served.agent.learn()
    assert served.rewards() == [39] and served.agent.learner.updates == 1


class Lexicon(HashEncoder):
    """A user's encoder, which knows short texts alone."""

    def prepare(self, text):
        return super().prepare({"": "", "door": "door", "open": "open"}[text])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"observation": "door " * 780_000}, "observation has 3,900,000 characters.*max_text_length is 32,768"),
        ({"valid_actions": ["open", "x" * 40_000]}, "one of valid_actions has 40,000 characters"),
        ({"valid_actions": [f"{number:300}" for number in range(1000)]}, "300,000 characters in all"),
        ({"observation": "window"}, "encoder cannot read.*KeyError: 'window'"),
    ],
)
def test_a_text_that_is_too_long_or_unreadable_is_refused_and_the_episode_goes_on(body, message):
    served = Served(TEXT, TEXT, encoder=Lexicon)
    good = {"observation": "door", "valid_actions": ["open"]}
    served("start_episode")
    for step in range(2):
        with pytest.raises(Refusal, match=message):
            served("get_action", step=step, reward=100 * step, **good | body)
        served("get_action", step=step, reward=step, **good)
    assert served.rewards() == [1]


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
def test_any_json_in_any_field_is_answered_or_refused():
    entries = {"note": TEXT, "kind": spaces.MultiDiscrete([2, 2]), "arm": spaces.Tuple([NUMBER, spaces.Discrete(2)])}
    space = spaces.Dict(entries | {"view": spaces.Box(0, 1, (1, 1), np.uint8), "action_mask": spaces.MultiBinary(4)})
    served = Served(space, spaces.MultiDiscrete([2, 2]), encoder=HashEncoder)
    rng = random.Random(0)
    seen = {"note": "a", "kind": [0, 1], "arm": [[1], 0], "view": [[1]], "action_mask": [1, 1, 1, 1]}
    good = {"observation": seen, "action": [0, 1], "action_mask": [[1, 1], [1, 1]], "reward": 0}
    odd = [None, True, -1, 0.5, 1e15, 1e300, 10**400, "", "1", "\0", "$array", [], {}, [[]], {"0": 1}, [[1], 1], [None]]

    def spoiled(value):
        if isinstance(value, dict | list) and rng.random() < 0.85:
            copy = value.copy()
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            copy[key] = spoiled(value[key])
            return copy
        return rng.choice(odd)

    served("start_episode")
    accepted = 0
    for _ in range(2000):
        field = rng.choice([*good, "observation", "observation"])
        try:
            served("log_action", step=accepted, **good | {field: spoiled(good[field])})
            accepted += 1
        except Refusal as refusal:
            assert refusal.status == 422 and len(str(refusal)) < 1000
    with pytest.raises(Refusal, match="should hold numbers"):  # as one array, these would take 400 GB
        served("get_action", step=accepted, observation=seen | {"kind": ["1" * 10**6, *[0] * 10**5]})
    served.restart()
    assert 100 < accepted < 1000 and served.agent.steps == accepted - 1


def test_a_discrete_observation_must_be_whole():
    served = Served(spaces.Discrete(4))
    served("start_episode")
    with pytest.raises(Refusal, match="whole numbers 0 to 3"):
        served("get_action", step=0, observation=1.5)


def test_an_abandoned_episode_is_cut_and_makes_room(monkeypatch):
    served = Served(limits=Server(max_episodes=1), update_horizon=3)
    served("start_episode")
    for step in range(3):
        served("get_action", step=step, observation=[step], reward=step)
    with pytest.raises(Refusal, match="max_episodes"):
        served("start_episode", "b")
    later = time.monotonic() + 601
    monkeypatch.setattr(time, "monotonic", lambda: later)
    served.batch()
    batch = all_transitions(served.agent)
    assert (batch.rewards.tolist(), batch.discounts.tolist()) == ([1 + 0.5 * 2, 2], [0.25, 0.5])
    with pytest.raises(Refusal, match="expired"):
        served("get_action", step=3, observation=[3])
    with pytest.raises(Refusal, match="started before"):
        served("start_episode")
    assert served("start_episode", "b") == {} and not served.source.episodes.count("return")


def test_fast_clients_do_not_overwrite_a_slow_one():
    """Each observation counts its episode's steps from that episode's thousand, and is paid as the reward."""
    served = Served(stack_size=3, update_horizon=2)
    rng = np.random.default_rng(0)
    steps = [0, 0, 0]
    for name in "012":
        served("start_episode", name)
    seen = set()
    for client in rng.choice(3, 2500, p=[0.977, 0.02, 0.003]).tolist():
        number = 10_000 * client + steps[client] + 1
        served("get_action", str(client), step=steps[client], observation=[number], reward=number * bool(steps[client]))
        steps[client] += 1
        if client and len(served.agent.replay):
            batch = all_transitions(served.agent)
            before = batch.observations[..., 0]
            after = batch.next_observations[..., 0]
            horizons = after[:, -1] - before[:, -1]
            for stacks in (before, after):
                expected = stacks[:, -1:] - [2, 1, 0]
                assert (stacks == np.where(expected > stacks[:, -1:] // 10_000 * 10_000, expected, 0)).all()
            assert (batch.discounts == 0.5**horizons).all()
            assert (batch.rewards == before[:, -1] + 1 + (horizons == 2) * 0.5 * after[:, -1]).all()
            assert len(served.agent.replay) > min(sum(steps), 400) * 0.6 - 6
            seen |= set(before[:, -1].tolist())
    assert {20_000 + step for step in range(1, steps[2] - 2)} <= seen and steps[2] >= 5


def test_requests_that_arrive_together_are_one_batch_and_keep_their_lanes():
    class ByLane:
        calls = 0

        def choose(self, options, rng):
            ByLane.calls += 1
            return np.arange(len(options.allowed)) % 3

    served = Served(exploration=ByLane)
    served.batch(*[("start_episode", {"episode": name}) for name in "abc"])

    def asking(names, step):
        answers = served.batch(*[("get_action", {"episode": n, "step": step, "observation": [0]}) for n in names])
        return [answer["action"] for answer in answers]

    assert (asking("abc", 0), asking("cb", 1), ByLane.calls) == ([0, 1, 2], [2, 1], 2)


def magnify_inputs(served):
    """Makes the network overflow at an observation that the server accepts, as one in float16 does."""
    kernel = served.agent.task.network.trainable_variables[0]
    kernel.assign(np.full(kernel.shape, 1e25))


def test_an_overflow_in_acting_cuts_its_episode_and_stops_only_a_run_that_has_diverged():
    served = Served(epsilon_start=0.0, **UNSCALED)
    magnify_inputs(served)
    served.batch(*[("start_episode", {"episode": name}) for name in "ab"])
    good, bad = served.batch(
        ("get_action", {"episode": "a", "step": 0, "observation": [1]}),
        ("get_action", {"episode": "b", "step": 0, "observation": [1e15]}),
    )
    assert good["action"] in range(3) and bad.status == 422 and len(served.episodes) == 1
    for variable in served.agent.task.network.trainable_variables:
        variable.assign(np.full(variable.shape, 1e25))
    with pytest.raises(UserError, match="learning rate"):
        served("get_action", step=1, observation=[1])


def test_an_evaluation_is_not_learned_from_and_an_overflow_fails_it_alone():
    served = Served(**UNSCALED)
    for variable in served.agent.task.network.trainable_variables:
        variable.assign(np.ones(variable.shape))
    magnify_inputs(served)
    served.batch(*[("start_episode", {"episode": name, "training_enabled": False}) for name in "ab"])
    observations = {"a": [1], "b": [1e15]}
    good, bad = served.batch(
        *[("get_action", {"episode": n, "step": 0, "observation": o}) for n, o in observations.items()]
    )
    served("end_episode", step=1, reward=4)
    assert good == {"action": 0} and bad.status == 422 and len(served.episodes) == 0
    assert [each.score for each in served.playing.results] == [4] and not len(served.agent.replay)


def test_images_masks_and_joint_actions_in_a_dict():
    entries = {"view": spaces.Box(0, 255, (6, 6, 2), np.uint8), "arm": spaces.Discrete(3)}
    served = Served(spaces.Dict(entries | {"action_mask": spaces.MultiBinary(4)}), spaces.MultiDiscrete([2, 2]))
    observation = {"view": np.full((6, 6, 2), 7).tolist(), "arm": 2, "action_mask": [0, 1, 1, 0]}
    served("start_episode")
    assert served("get_action", step=0, observation=observation) == {"action": [1, 0]}
    served("end_episode", step=1)
    assert (all_transitions(served.agent).observations["view"] == 7).all()


def test_listed_texts():
    served = Served(TEXT, TEXT, encoder=HashEncoder)
    served("start_episode")
    assert served("get_action", step=0, observation="a door", valid_actions=["open"]) == {"action": "open"}
    offer = {"step": 1, "observation": "a hall", "valid_actions": ["west", "east"]}
    with pytest.raises(Refusal, match="not among"):
        served("log_action", **offer, action="up")
    served("log_action", **offer, action="west")
    served("end_episode", step=2, reward=1)
    assert all_transitions(served.agent).actions.tolist() == [0, 1]


@pytest.mark.parametrize("training_enabled", [slow(True), slow(False)])
def test_written_texts(tiny_model, training_enabled):
    settings = {"TransformerEncoder.model_name": tiny_model("llama"), "Decoding.max_new_tokens": 3}
    dlm.load_gin_configs("dialogue/online.gin", bindings(settings))
    served = Served(TEXT, TEXT, update_horizon=1)
    served("start_episode", training_enabled=training_enabled)
    assert isinstance(served("get_action", step=0, observation="open")["action"], str)
    served("log_action", step=1, observation="door", action="red", reward=1)
    served("get_action", step=2, observation="door", reward=2)
    served.episodes._cut("a")
    assert served.agent.steps == len(served.agent.replay) == 2 * training_enabled
    if training_enabled:
        turns = all_transitions(served.agent)
        tokens = turns.observations.tokens[1]
        places = turns.observations.places[1]
        tokenizer = served.agent.task.model.tokenizer
        assert turns.rewards.tolist() == [1, 2] and tokens[places[0]] == tokenizer.plain_tokens("red")[0]
        first, logged = served.source.pop_samples()
        assert (first["episode"], first["turn"], first["prompt"], first["reward"]) == ("a", 1, "open", 1)
        assert [logged[name] for name in ("turn", "prompt", "completion", "kl")] == [2, "door", "red", None]
        assert served.agent.tally.count("train_cut_share") == 1


def test_dialogues_reach_replay_in_any_order_and_survive_a_text_that_the_template_refuses(tiny_model, tmp_path):
    template = shutil.copytree(tiny_model("llama"), tmp_path / "model") / "chat_template.jinja"
    refusal = "{% if not messages or messages[-1].content == 'south' %}{{ raise_exception('Not there') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    settings = {"TransformerEncoder.model_name": str(template.parent), "Decoding.max_new_tokens": 3}
    dlm.load_gin_configs("dialogue/online.gin", bindings(settings))
    served = Served(TEXT, TEXT)
    for name in "abc":
        served("start_episode", name)
    for name, step, reward in [("a", 0, 0), ("b", 0, 0), ("b", 1, 1), ("a", 1, 2)]:
        served("log_action", name, step=step, observation="door", action="open", reward=reward)
    for name, step, reward in [("b", 2, 100), ("c", 0, 0)]:
        with pytest.raises(Refusal, match=r"Not there.*has been cut"):
            served("log_action", name, step=step, observation="south", action="open", reward=reward)
    served.restart()
    assert served.agent.steps == 2 and served.rewards() == [1, 2]


def test_spaces_are_written_as_gymnasiums_arguments():
    written = {
        "view": {"type": "Box", "shape": (2, 2), "dtype": "uint8"},
        "arm": {"type": "Box", "low": [0, 1], "high": [2, 3]},
    }
    expected = {"view": spaces.Box(0, 255, (2, 2), np.uint8), "arm": spaces.Box(np.float32([0, 1]), np.float32([2, 3]))}
    assert space_of({"type": "Dict", "spaces": written}) == spaces.Dict(expected)
    for mistake, message in (({"type": "box"}, "one of Box"), ({"type": "Discrete", "size": 2}, "size")):
        with pytest.raises(UserError, match=message):
            space_of(mistake)
