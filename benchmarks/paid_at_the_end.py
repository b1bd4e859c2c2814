"""A control for learning across turns: the learner gets the whole episode's return, and nothing sooner."""

import gymnasium


class PaidAtTheEnd(gymnasium.Wrapper):
    """A time limit ends the episode too, so that nothing is bootstrapped."""

    def reset(self, **arguments):
        self._earned = 0.0
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self._earned += reward
        ended = terminated or truncated
        return observation, self._earned * ended, ended, False, info
