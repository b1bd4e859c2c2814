"""Small environments with known answers, registered as toy/<Class>-v0."""

import itertools
import os
import random
import signal

import gymnasium
import numpy as np
from gymnasium import spaces


class Toy(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init_subclass__(cls):
        gymnasium.register(f"toy/{cls.__name__}-v0", cls)


class Endless(Toy):
    """One state and a reward of 1. It really ends after `ends_after` steps, if ever."""

    def __init__(self, ends_after=None):
        self.ends_after = ends_after

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return [1.0], {}

    def step(self, action):
        self.steps += 1
        return [1.0], 1.0, self.steps == self.ends_after, False, {}


class Scripted(Toy):
    """Pays `rewards` in turn and ends. The observation is 100 * episode + step."""

    def __init__(self, rewards=(1, 1)):
        self.rewards = rewards
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1
        self.steps = 0
        return [100 * self.episode], {}

    def step(self, action):
        self.steps += 1
        done = self.steps == len(self.rewards)
        return [100 * self.episode + self.steps], self.rewards[self.steps - 1], done, False, {"won": done}


class Bandit(Toy):
    """Shows one of two observations, and pays 1 for the first action on the first, the last on the second."""

    def __init__(self, observations=([0.0], [1.0]), observation_space=None, action_space=None, mask=None):
        self.observations = observations
        self.info = {} if mask is None else {"action_mask": mask}
        self.observation_space = spaces.Text(99) if isinstance(observations[0], str) else self.observation_space
        self.observation_space = self.observation_space if observation_space is None else observation_space
        self.action_space = action_space or self.action_space
        self.actions_seen = set()

    def reset(self, *, seed=None, options=None):
        self.shown = seed % 2
        return self.observations[self.shown], self.info

    def step(self, action):
        self.actions_seen.add(action)
        right = self.action_space.start + self.shown * (self.action_space.n - 1)
        return self.observations[self.shown], action == right, True, False, {}


class Fork(Toy):
    """Two steps, and only the second pays: 1 if the first action named the cue, 1 three times in ten if not."""

    def __init__(self, side=None):
        shape = (side, side) if side else (3,)
        self.observation_space = spaces.Box(0, 255, shape, np.uint8) if side else spaces.Box(0, 1, shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = seed % 2  # the cues are places 0 and 1; 2 follows the right action, and 3 the wrong one
        return self.view(self.place), {}

    def step(self, action):
        if self.place < 2:
            self.place = 2 if action == self.place else 3
            return self.view(self.place), 0.0, False, False, {}
        return self.view(self.place), float(self.place == 2 or self.np_random.random() < 0.3), True, False, {}

    def view(self, place):
        if len(self.observation_space.shape) == 1:
            return np.eye(4)[place, :3]
        y, x = np.indices(self.observation_space.shape)
        return ([x, y, x + y, 0 * x][place] // 2 % 2 * 250).astype(np.uint8)  # stripes, which a shift leaves legible


class Faulty(Toy):
    """Does one thing wrong at an episode's third step."""

    def __init__(self, fault):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return [0.0], {}

    def step(self, action):
        self.steps += 1
        if self.steps < 3:
            return [0.0], 0.0, False, False, {}
        if self.fault == "raises":
            return 1 / 0
        return {
            "nan_reward": ([0.0], float("nan"), False, False, {}),
            "no_reward": ([0.0], None, False, False, {}),
            "nan_observation": ([np.nan], 0.0, False, False, {}),
            "new_shape": ([0.0, 0.0], 0.0, False, False, {}),
            "text": ("north", 0.0, False, False, {}),
            "old_gym": ([0.0], 0.0, False, {}),
            "empty_mask": ([0.0], 0.0, False, False, {"action_mask": [0, 0]}),
            "ragged_mask": ([0.0], 0.0, False, False, {"action_mask": [1, [0, 1]]}),
            "ended_array": ([0.0], 0.0, np.array([True, False]), False, {}),
            "ended_dict": ([0.0], 0.0, {"__all__": False}, False, {}),
            "cut_text": ([0.0], 0.0, False, "False", {}),
            "huge_reward": ([0.0], 10**400, False, False, {}),
            "huge_observation": ([10**400], 0.0, False, False, {}),
            "short_mask": ([0.0], 0.0, False, False, {"action_mask": [1]}),
        }[self.fault]


class Unseeded(Toy):
    """Only its rewards ignore the seed, and each episode is one step, so an open episode shows nothing."""

    rewards = (1 / count for count in itertools.count(1))

    def reset(self, *, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        return [0.0], next(self.rewards), True, False, {}


class NovelText(Toy):
    """Texts that never repeat, of 1 to `longest` words."""

    observation_space = spaces.Text(10_000)

    def __init__(self, longest=8):
        self.longest = longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._text(), {}

    def step(self, action):
        return self._text(), float(action), self.np_random.random() < 0.1, False, {}

    def _text(self):
        words = self.np_random.choice(["go", "north", "south", "red", "blue"], self.np_random.integers(self.longest))
        return " ".join([*words, str(self.np_random.integers(10**9))])


class Alarm(gymnasium.Wrapper):
    """Sends this process a signal when `Alarm.countdown` steps have passed, in any lane."""

    countdown = -1
    number = signal.SIGINT

    def step(self, action):
        Alarm.countdown -= 1
        if Alarm.countdown == 0:
            os.kill(os.getpid(), Alarm.number)
        return super().step(action)


class Menu(Toy):
    """Two steps among shuffled strings. The first must name the cue, and then only "finish" pays.

    The second step offers one more action after the wrong start, and `extras` never pay.
    """

    observation_space = action_space = spaces.Text(99)

    def __init__(self, cues=("red", "blue"), extras=0):
        self.cues = cues
        self.extras = [f"door {number}" for number in range(extras)]

    def reset(self, *, seed=None, options=None):
        self.cue = self.cues[seed % 2]
        self.started = None
        return self.cue, self.info([f"go {cue}" for cue in self.cues])

    def step(self, action):
        assert action in self.offered
        if self.started is None:
            self.started = action == f"go {self.cue}"
            return "south", 0.0, False, False, self.info(["finish", "wait", *([] if self.started else ["open"])])
        return "the end", float(self.started and action == "finish"), True, False, {}

    def info(self, actions):
        self.offered = actions + self.extras
        return {"valid_actions": random.sample(self.offered * 2, 2 * len(self.offered))}  # not by the episode's seed


class Corridor(Toy):
    """A cue at step `cue_at`, the same text for the rest, and after `length` steps a choice that must name the cue."""

    observation_space = spaces.Text(99)

    def __init__(self, length, cue_at=0, before="", after="", listed=True):
        self.length = length
        self.cue_at = cue_at
        self.around = (before, after)
        self.action_space = spaces.Text(9) if listed else spaces.Discrete(2)
        self.listed = listed

    def reset(self, *, seed=None, options=None):
        self.cue = seed % 2
        self.steps = 0
        return self.sight()

    def step(self, action):
        self.steps += 1
        observation, info = self.sight()
        won = self.steps > self.length and action in (self.cue, ("red", "blue")[self.cue])
        return observation, float(won), self.steps > self.length, False, info

    def sight(self):
        observation = ("red", "blue")[self.cue].join(self.around) if self.steps == self.cue_at else "the door"
        choosing = self.steps == self.length
        if self.listed:
            return observation, {"valid_actions": ["red", "blue"] if choosing else ["go"]}
        return observation, {"action_mask": [1, choosing]}


class Offering(Toy):
    """Always the same text, with these offers in turn, of which the last repeats. "open" ends it."""

    observation_space = action_space = spaces.Text(99)

    def __init__(self, offers=(("go", "north", "open", "south"),), reward=0.0):
        self.offers = offers
        self.reward = reward
        self.history = []

    def reset(self, *, seed=None, options=None):
        self.taken = []
        self.history.append(self.taken)
        return "the door", {"valid_actions": self.offers[0]}

    def step(self, action):
        self.taken.append(action)
        offer = self.offers[min(len(self.taken), len(self.offers) - 1)]
        return "the door", self.reward, action == "open", False, {"valid_actions": offer}


class Password(gymnasium.Env):
    """Only the first message counts. If it has the word 'red', the fourth turn earns 1."""

    observation_space = action_space = gymnasium.spaces.Text(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.said = []
        return "open", {}

    def step(self, action):
        assert type(action) is str
        self.said.append(action)
        ended = len(self.said) == 4
        return "door", float(ended and "red" in self.said[0].split()), ended, False, {}


gymnasium.register("Password-v0", Password, disable_env_checker=True)


class Recall(Toy):
    """Shows a cue, then `delay` blanks, and pays 1 if the last action names the cue."""

    def __init__(self, delay=3, side=None):
        self.delay = delay
        self.side = side
        if side:
            self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.cue = seed % 2
        self.steps = 0
        return self.view(2.0 * self.cue - 1), {}

    def view(self, level):
        if not self.side:
            return [level]
        return np.full((self.side, self.side, 3), [255 * (level < 0), 255 * (level > 0), 0], np.uint8)

    def step(self, action):
        self.steps += 1
        done = self.steps > self.delay
        return self.view(0.0), float(done and action == self.cue), done, False, {}
