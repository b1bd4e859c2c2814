"""Compares the Q-value of each action in evaluation with the discounted return that followed it."""

from dopamine_lm.acting.players import Decision
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.utils.tally import Tally

_LARGEST_UNSEEN_SHARE = 0.05


class ValueCheck:
    """Where an episode is cut, a step counts only if the discount has fallen to 5% by the cut."""

    def __init__(self, gamma: float, clip_rewards: bool) -> None:
        self._gamma, self._clip_rewards = gamma, clip_rewards
        self._open: dict[int, list[tuple[float, float]]] = {}  # by lane, each step's Q-value and reward
        self._tally = Tally()

    def add(self, lane: int, decision: Decision, after: TimeStep) -> None:
        reward = after.clipped_reward if self._clip_rewards else after.reward
        self._open.setdefault(lane, []).append((decision.q_values.item(decision.action), reward))
        if after.terminal or after.last:
            followed, unseen_share = 0.0, 0.0 if after.terminal else 1.0
            for predicted, reward in reversed(self._open.pop(lane)):
                followed, unseen_share = reward + self._gamma * followed, self._gamma * unseen_share
                if unseen_share <= _LARGEST_UNSEEN_SHARE:
                    self._tally.add("predicted_value", predicted)
                    self._tally.add("discounted_return", followed)

    def metrics(self) -> dict[str, float | None]:
        return {"predicted_value": None, "discounted_return": None, **self._tally.pop_means()}
