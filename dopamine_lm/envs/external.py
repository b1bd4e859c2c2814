"""An environment that we do not step, because the user's own loop, a server's clients or a data set do."""

import gymnasium


class ExternalEnv(gymnasium.Env):
    """Returns what the user has just handed over, so that a lane checks it as it does any environment."""

    def __init__(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.outcome: tuple = ()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        """Returns `outcome`, which the caller has set to (observation, info)."""
        return self.outcome

    def step(self, action: object) -> tuple:
        """Returns `outcome`, which the caller has set to (observation, reward, terminated, truncated, info)."""
        return self.outcome
