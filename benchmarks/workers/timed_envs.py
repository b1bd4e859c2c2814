"""Environments that exist to be timed."""

import os
import time

import gymnasium

_THINGS = ("apple", "key", "lamp", "sock", "map", "knife", "coin", "towel", "book", "cup", "rope", "hat")
_PLACES = ("kitchen", "garden", "cellar", "hall", "attic", "shed", "study", "pantry")


class NovelText(gymnasium.Env):
    """Describes a room in about 25 tokens, in one of a million ways."""

    observation_space = gymnasium.spaces.Text(200)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self._text(), {}

    def step(self, action: int) -> tuple:
        return self._text(), float(action == 0), self.np_random.random() < 0.02, False, {}

    def _text(self) -> str:
        things = self.np_random.choice(_THINGS, 4)
        places = self.np_random.choice(_PLACES, 2)
        return "You are in the {}. You see a {}, a {} and a {}. You carry a {} to the {}.".format(
            places[0], *things, places[1]
        )


class Waiting(gymnasium.Wrapper):
    def step(self, action: int) -> tuple:
        time.sleep(0.005)
        return super().step(action)


class FirstStep(gymnasium.Wrapper):
    def step(self, action: int) -> tuple:
        print(time.time(), flush=True)
        os._exit(0)


gymnasium.register("NovelText-v0", NovelText, disable_env_checker=True)
