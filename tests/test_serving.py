"""The server's bookkeeping, without HTTP: what reaches replay, and what is refused."""

import json
import time

import numpy as np
import pytest
from gymnasium import spaces
from helpers import all_transitions, bindings, slow

import dopamine_lm as dlm
from dopamine_lm.envs.external import ExternalEnv, Server, space_of
from dopamine_lm.errors import UserError
from dopamine_lm.networks.hashing import HashEncoder
from dopamine_lm.serving.actors import Learning, Playing
from dopamine_lm.serving.episodes import Episodes
from dopamine_lm.serving.listener import Refusal
from dopamine_lm.serving.protocol import parsed

NUMBER, TEXT = spaces.Box(-np.inf, np.inf, (1,)), spaces.Text(20)


class Served:
    def __init__(self, observation_space=NUMBER, action_space=None, limits=None, **arguments):
        env = ExternalEnv(observation_space, action_space or spaces.Discrete(3))
        dqn = dlm.DQNAgent(env, **{"replay_capacity": 400, "gamma": 0.5, **arguments})
        self.agent, self.playing = dqn.online(), Playing(dqn.policy, 0.0, keeps_results=True)
        self.learning = Learning(self.agent, ["won"])
        self.episodes = Episodes(dqn.task.spec, self.learning, self.playing, limits or Server(), ["won"])

    def batch(self, *requests):
        calls = [parsed(route, json.dumps(body).encode()) for route, body in requests]
        self.episodes.answer(calls)
        return [call.answer for call in calls]

    def __call__(self, route, episode="a", **body):
        (answer,) = self.batch((route, {"episode": episode, **body}))
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def rewards(self):
        return sorted(all_transitions(self.agent).rewards.tolist())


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
    assert served.agent.episodes.state() == {"return": [12, 1], "length": [2, 1], "won": [1, 1]}


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("get_action", {"observation": [1, 2]}, 422, r"shape \(2,\)"),
        ("get_action", {"observation": [float("nan")]}, 422, "NaN"),
        ("get_action", {"observation": None}, 422, "NaN"),
        ("get_action", {"observation": {"a": 1}}, 422, "does not fit"),
        ("get_action", {"reward": float("inf")}, 422, "reward: .*finite"),
        ("get_action", {"reward": 1e39}, 422, "reward is"),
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
    assert served("start_episode", "b") == {} and not served.agent.episodes.count("return")


def test_fast_clients_do_not_overwrite_a_slow_one():
    """Each observation counts its episode's steps from that episode's thousand, and is paid as the reward."""
    served, rng, steps = Served(stack_size=3, update_horizon=2), np.random.default_rng(0), [0, 0, 0]
    for name in "012":
        served("start_episode", name)
    seen = set()
    for client in rng.choice(3, 2500, p=[0.977, 0.02, 0.003]).tolist():
        number = 10_000 * client + steps[client] + 1
        served("get_action", str(client), step=steps[client], observation=[number], reward=number * bool(steps[client]))
        steps[client] += 1
        if client and len(served.agent.replay):
            batch = all_transitions(served.agent)
            before, after = batch.observations[..., 0], batch.next_observations[..., 0]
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


def test_an_evaluation_is_not_learned_from_and_an_overflow_fails_it_alone():
    served = Served()
    for variable in served.agent.task.network.trainable_variables:
        variable.assign(np.ones(variable.shape))
    served.batch(*[("start_episode", {"episode": name, "training_enabled": False}) for name in "ab"])
    observations = {"a": [1], "b": [3e38]}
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
        tokens, places = turns.observations.tokens[1], turns.observations.places[1]
        tokenizer = served.agent.policy.writer.model.tokenizer
        assert turns.rewards.tolist() == [1, 2] and tokens[places[0]] == tokenizer.plain_tokens("red")[0]
        first, logged = served.agent.samples
        assert (first["episode"], first["turn"], first["prompt"], first["reward"]) == ("a", 1, "open", 1)
        assert [logged[name] for name in ("turn", "prompt", "completion", "kl")] == [2, "door", "red", None]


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
