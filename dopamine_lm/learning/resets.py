"""BBF's two hooks (Schwarzer et al. 2023): resets by shrink and perturb, and schedules for n and gamma."""

import numpy as np

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Decay, Fraction, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.learning.learner import Learner
from dopamine_lm.learning.reinitialization import Reinitializer
from dopamine_lm.networks.variables import Variable, variables_of
from dopamine_lm.replay.buffer import Replay


@configurable()
class ShrinkAndPerturb:
    """Makes the head anew, and moves the other weights part of the way to new ones (Ash and Adams 2020).

    The target network changes likewise, and a loss's attribute `head` counts as a head. As in BBF, the optimizer
    starts afresh for every weight: old moments under a new count of steps would make Adam's steps far too small.

    Args:
        period: agent steps between resets.
        shrink: the share that the other weights keep of their value.
        last_step: no reset comes later, so that the agent recovers before the run ends.
    """

    def __init__(
        self, period: PositiveCount = 20_000, shrink: Fraction = 0.5, last_step: PositiveCount | None = None
    ) -> None:
        self._period = period
        self._shrink = shrink
        self._last_step = last_step

    def begin_training(self, learner: Learner, replay: Replay) -> None:
        """Notes the first weights and the new optimizer's state."""
        self._weights = Reinitializer(learner)
        # One number fills each variable of a new optimizer. It is not always 0, as with Dopamine's RMSprop.
        self._optimizer_fills = [np.ravel(variable.numpy())[0] for variable in learner.optimizer.variables]

    def after_updates(self, learner: Learner, previous_step: int, step: int) -> None:
        """Resets the weights and the optimizer, if a period ended between these two agent steps."""
        due_at = step - step % self._period
        latest = step if self._last_step is None else self._last_step
        if not previous_step < due_at <= latest:
            return
        self._reset_weights(learner, np.random.default_rng([learner.seed, step]))
        for variable, fill in zip(learner.optimizer.variables, self._optimizer_fills, strict=True):
            variable.assign(np.full(variable.shape, fill))

    def _reset_weights(self, learner: Learner, rng: np.random.Generator) -> None:
        online = learner.online
        target = learner.target
        heads = [online.head, getattr(learner.loss, "head", None)]
        head_ids = {id(variable) for variable in variables_of(heads)}
        copies = {id(each): target.variables[name] for name, each in online.variables.items()} if target else {}
        for variable in learner.trainable:
            new = self._weights.draw(variable, rng)
            kept = 0.0 if id(variable) in head_ids else self._shrink
            _interpolate(variable, new, kept)
            if id(variable) in copies:
                _interpolate(copies[id(variable)], new, kept)


def _interpolate(variable: Variable, new: np.ndarray, kept: float) -> None:
    variable.assign(kept * np.array(variable.numpy()) + (1 - kept) * new)


@configurable()
class AnnealReturns:
    """Moves n and 1 - gamma exponentially, from DQNAgent's `update_horizon` and `gamma` to their final values.

    Args:
        updates: how long that takes. It counts the optimizer's steps, so it begins again after a ShrinkAndPerturb.
    """

    def __init__(
        self,
        final_horizon: PositiveCount | None = None,
        final_gamma: Decay | None = None,
        updates: PositiveCount = 10_000,
    ) -> None:
        self._final_horizon = final_horizon
        self._final_gamma = final_gamma
        self._updates = updates

    def begin_training(self, learner: Learner, replay: Replay) -> None:
        """Notes the first n and gamma, and checks the final ones against them."""
        self._horizon = learner.horizon
        self._gamma = learner.gamma
        if self._final_horizon is None and self._final_gamma is None:
            raise UserError("AnnealReturns has nothing to do. Set its final_horizon, its final_gamma or both.")
        if self._final_horizon is not None and self._final_horizon > self._horizon:
            raise UserError(f"AnnealReturns.final_horizon cannot be above DQNAgent.update_horizon, {self._horizon}.")
        if self._final_gamma is not None and self._gamma == 1:
            raise UserError("AnnealReturns scales 1 - gamma, so DQNAgent.gamma must be below 1.")

    def after_updates(self, learner: Learner, previous_step: int, step: int) -> None:
        """Sets the learner's n and gamma for the optimizer's count of steps."""
        progress = min(1.0, int(learner.optimizer.iterations.numpy()) / self._updates)
        if self._final_horizon is not None:
            learner.horizon = round(self._horizon * (self._final_horizon / self._horizon) ** progress)
        if self._final_gamma is not None:
            learner.gamma = 1 - (1 - self._gamma) ** (1 - progress) * (1 - self._final_gamma) ** progress
