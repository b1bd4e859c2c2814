"""However clients take turns, replay holds what it would if each had played alone. Each reward names its step."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from helpers import bindings, live_slots, slow
from served import NUMBER, TEXT, Served
from tiny_models import WORDS

import dopamine_lm as dlm
from dopamine_lm.networks.recurrent import RecurrentMemory
from dopamine_lm.text.hashing import HashEncoder
from dopamine_lm.text.memory import TextMemory

PACES = [30, 10, 3, 1]  # of the clients: how likely each is to send the next request
ACTIONS = spaces.Discrete(3)
GREEDY = {"epsilon_start": 0.0, "epsilon_train": 0.0}  # so that an episode gets the same answers when it is alone


def words(rng):
    return " ".join(rng.choices(WORDS[4:], k=2))


def array(rng):
    return {"observation": [rng.uniform(-1, 1)]}, rng.randrange(3)


def masked(rng):
    body, action = array(rng)
    return body | {"action_mask": [each == action or rng.random() < 0.5 for each in range(3)]}, action


def text(rng):
    return {"observation": words(rng)}, rng.randrange(3)


def text_and_array(rng):
    return {"observation": {"note": words(rng), "arm": [rng.uniform(-1, 1)]}}, rng.randrange(3)


def listed(rng):
    offer = rng.sample(WORDS[4:], rng.randint(1, 5))
    return {"observation": words(rng), "valid_actions": offer}, offer[0]


def written(rng):
    return {"observation": words(rng)}, words(rng)


# What a client sees and would do itself, its two spaces, and the agent's parts.
KINDS = {
    "arrays": (array, NUMBER, ACTIONS, GREEDY),
    "stacks": (array, NUMBER, ACTIONS, GREEDY | {"stack_size": 3}),
    "recurrent": (array, NUMBER, ACTIONS, GREEDY | {"memory": lambda: RecurrentMemory(4, 1, 2)}),
    "masks": (masked, NUMBER, ACTIONS, GREEDY),
    "text": (text, TEXT, ACTIONS, GREEDY | {"encoder": HashEncoder}),
    "text_memory": (text, TEXT, ACTIONS, GREEDY | {"encoder": HashEncoder, "memory": TextMemory}),
    "dict": (text_and_array, spaces.Dict(note=TEXT, arm=NUMBER), ACTIONS, GREEDY | {"encoder": HashEncoder}),
    "listed": (listed, TEXT, TEXT, GREEDY | {"encoder": HashEncoder}),
    "dialogue": (written, TEXT, TEXT, {}),
}


@dataclasses.dataclass
class Script:
    """An episode's requests, and the answers to those that have been sent."""

    requests: list
    answers: list = dataclasses.field(default_factory=list)

    @property
    def sent(self):
        return self.requests[: len(self.answers)]


def new_script(number, sight, rng):
    name = str(number)
    length = rng.randint(1, 6)
    requests = [("start_episode", {"episode": name, "training_enabled": rng.random() < 0.9})]
    for step in range(length + 1):
        body, action = sight(rng)
        body |= {"episode": name, "step": step, "reward": step and 10 * number + step}
        if step == length:
            requests.append(("end_episode", body | {"truncated": rng.random() < 0.5}))
        else:
            requests.append(("log_action", body | {"action": action}) if rng.random() < 0.3 else ("get_action", body))
    return Script(requests)


def play_at_random(served, sight, rng, batches):
    """Clients also send a request twice, send a bad one, fall silent, and lose their episodes to a restart."""
    scripts = []
    playing = {}
    numbers = itertools.count()
    for _ in range(batches):
        clients = list(dict.fromkeys(rng.choices(range(len(PACES)), PACES, k=rng.randint(1, 6))))
        for client in clients:
            if client not in playing:
                playing[client] = new_script(next(numbers), sight, rng)
                scripts.append(playing[client])
        requests = [playing[client].requests[len(playing[client].answers)] for client in clients]
        route, body = rng.choice(requests)
        if route != "start_episode":
            assert served.batch((route, body | {"reward": 1e20}))[0].status == 422
        *answers, again = served.batch(*requests, requests[-1])
        assert again == answers[-1] and all(isinstance(answer, dict) for answer in answers)
        for client, answer in zip(clients, answers, strict=True):
            playing[client].answers.append(answer)
            if playing[client].sent == playing[client].requests:
                del playing[client]
        if playing and rng.random() < 0.03:
            served.episodes._cut(playing.pop(rng.choice(list(playing))).requests[0][1]["episode"])
        if rng.random() < 0.015:
            served.restart()
            playing.clear()
    served.restart()
    return scripts


def expected_returns(scripts):
    """By a step's reward: its return and discount over two steps, and over one."""
    expected = {}
    for (_, start), *requests in (script.sent for script in scripts):
        steps = [(body["reward"], 0.5 * body.get("truncated", True)) for _, body in requests[1:]]
        for first, second in itertools.zip_longest(steps, steps[1:]) if start["training_enabled"] else ():
            expected[first[0]] = [(first[0] + 0.5 * second[0], 0.5 * second[1]) if second else first, first]
    return expected


def numbers_of(array):
    """A dialogue's state is a turn, which is its tokens and the length of its prompt."""
    if array.dtype != object:
        return array
    turn = array.item()
    return np.append(turn.tokens, turn.prompt_length)


def held(served):
    """By a step's reward: the arrays of its transition, and its return and discount over two steps."""
    replay = served.agent.replay
    found = {}
    for slot in live_slots(replay)[:, None]:
        one, two = (replay.transitions(slot, horizon, 0.5) for horizon in (1, 2))
        assert one.rewards.item() not in found
        arrays = [numbers_of(array) for array in tf.nest.flatten(one[:-1])]
        found[one.rewards.item()] = arrays, (two.rewards.item(), two.discounts.item())
    return found


def check(kind, seeds, capacity, batches, tiny_model):
    sight, observation_space, action_space, parts = KINDS[kind]
    if kind == "dialogue":
        model = {"TransformerEncoder.model_name": tiny_model("llama"), "Dialogue.max_turns": 1}
        decoding = {"Decoding.max_new_tokens": 3, "Decoding.temperature": 0.0}
        dlm.load_gin_configs("dialogue/online.gin", bindings(model | decoding))
    served = Served(observation_space, action_space, replay_capacity=capacity, update_horizon=2, **parts)
    assert served.learning.most_lanes >= len(PACES)
    for seed in seeds:
        served.begin_anew()
        scripts = play_at_random(served, sight, random.Random(seed), batches)
        expected = expected_returns(scripts)
        found = held(served)
        has_wrapped = served.agent.replay.live_rows("steps").start > 0
        assert served.agent.steps == len(expected)
        assert len(found) > capacity / 3 if has_wrapped else found.keys() == expected.keys()
        for reward, (_, returns) in found.items():
            assert returns in expected[reward][: 1 + has_wrapped]  # a slow client's return is cut short in a full ring
        for script in scripts:
            served.begin_anew()
            assert [served.batch(request)[0] for request in script.sent] == script.answers
            served.restart()
            for reward, (arrays, _) in held(served).items():
                for alone, among_others in zip(arrays, found[reward][0], strict=True) if reward in found else ():
                    np.testing.assert_allclose(among_others, alone, atol=1e-5)
    return has_wrapped


@pytest.mark.parametrize("kind", ["stacks", "masks", slow("listed"), slow("dialogue")])
def test_four_clients_in_a_random_order(kind, tiny_model):
    assert not check(kind, [0], 400, 40, tiny_model)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_many_orders_in_a_ring_that_goes_round(kind, tiny_model):
    assert not check(kind, [1, 2, 3], 400, 30, tiny_model)
    assert check(kind, [4, 5], 160, 250, tiny_model)
