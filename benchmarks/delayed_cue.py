"""A task that only a long memory solves."""

import gymnasium
import numpy as np

CUES = 4
DELAY = 30


class DelayedCue(gymnasium.Env):
    """Shows one of four cues, and then noise. 30 steps later it pays 1 if the action names the cue.

    With `answers_at_once`, the action that counts is the first, and only the reward is late.
    """

    observation_space = gymnasium.spaces.Box(-1, 1, (CUES + 2,))
    action_space = gymnasium.spaces.Discrete(CUES)

    def __init__(self, answers_at_once=False):
        self.answer_step = 0 if answers_at_once else DELAY

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(CUES)
        self.actions = []
        return self._observation(), {}

    def step(self, action):
        self.actions.append(action)
        has_ended = len(self.actions) > DELAY
        reward = float(has_ended and self.actions[self.answer_step] == self.cue)
        return self._observation(), reward, has_ended, False, {}

    def _observation(self):
        cue = np.eye(CUES)[self.cue] * (not self.actions)
        return np.float32([*cue, self.np_random.uniform(-1, 1), len(self.actions) == DELAY])


gymnasium.register("DelayedCue-v0", DelayedCue)
