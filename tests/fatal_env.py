"""CartPole that kills its process once, or waits for a file, at a chosen step."""

import os
import signal
import time
from pathlib import Path

import gin
import gymnasium

steps = 0  # of the process, on all its lanes


@gin.configurable
class Trap(gymnasium.Wrapper):
    def __init__(self, env, action="none", at_step=200):
        super().__init__(env)
        self.action = action
        self.at_step = at_step

    def step(self, action):
        global steps
        steps += 1
        if steps == self.at_step and not Path("released").exists():
            Path(f"trapped_{os.getpid()}").touch()
            if self.action == "die":
                Path("released").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            while self.action == "wait" and not Path("released").exists():
                time.sleep(0.05)
        return self.env.step(action)
