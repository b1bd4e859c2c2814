"""Environments and rewards that misbehave in a worker. They import no TensorFlow."""

import asyncio
import os
import random
import sys
import time
from pathlib import Path

import gin
import gymnasium


@gin.configurable
class Mishap(gymnasium.Wrapper):
    """Notes its process in `folder`. At its 25th step, one copy takes the file `mishap` there, and does as it says."""

    def __init__(self, env, folder=None, is_noisy=False):
        super().__init__(env)
        self.folder = Path(folder)
        self.is_noisy = is_noisy
        self.steps = 0
        (self.folder / f"{os.getpid()}.pid").write_text(str("tensorflow" in sys.modules))

    def step(self, action):
        self.steps += 1
        if self.steps >= 25:
            suffer(self.folder)
        observation, *others = super().step(action)
        return observation + self.is_noisy * random.SystemRandom().random(), *others


def suffer(folder):
    try:
        kind = (folder / "mishap").rename(folder / "taken").read_text()
    except FileNotFoundError:
        return
    if kind == "always die":
        (folder / "mishap").write_text(kind)
    if "die" in kind:
        os._exit(9)
    if kind == "hang":
        time.sleep(1000)
    raise KeyError("the simulator broke")


@gin.configurable
def counts_letters(completions, log_metric, letter="x", folder=None, **others):
    if others["trainer_state"].global_step == 1:
        suffer(Path(folder))
    (Path(folder) / f"{os.getpid()}.pid").touch()
    log_metric("constant", 3)
    return [text.count(letter) for text in completions]


def paid(completions, log_extra, folder):
    """Notes each text in the file `paid`. A text can make it wait or hang, or die the first time."""
    for text in completions:
        with (folder / "paid").open("a") as file:
            file.write(text + "\n")
        if "die" in text and (folder / "paid").read_text().splitlines().count(text) == 1:
            os._exit(9)
        time.sleep({"wait": 0.1, "hang": 1000}.get(text[:4], 0))
    log_extra("text", completions)
    return [len(text) for text in completions]


_one_at_a_time = asyncio.Semaphore()


async def paid_in_turn(completions, log_extra, folder):
    async with _one_at_a_time:
        return await asyncio.to_thread(paid, completions, log_extra, folder)


class Sluggish(gymnasium.Env):
    """Whatever it does takes a tenth of a second."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        time.sleep(0.1)

    def reset(self, seed=None):
        time.sleep(0.1)
        return 0, {}

    def step(self, action):
        time.sleep(0.1)
        return 0, 0.0, False, False, {}

    def close(self):
        time.sleep(0.1)


def is_killed(host):
    os.kill(os.getpid(), 9)
