"""The Runner's parameters, and the checks that they fit together."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from dopamine_lm.config.settings import report_ignored
from dopamine_lm.errors import UserError


@dataclasses.dataclass(frozen=True)
class Plan:
    create_agent_fn: Callable[..., Any] | None
    create_environment_fn: Callable[[], Any]
    num_iterations: int
    training_steps: int
    evaluation_episodes: int
    evaluation_steps: int | None
    max_steps_per_episode: int
    num_envs: int
    clip_rewards: bool
    checkpoint_period: int | None
    keep_every: int | None
    init_from: Any
    init_checkpoint: str | int
    fork_from: Any
    log_info_keys: Sequence[str]
    log_samples_every: int | None
    callbacks: Sequence[Any]
    seed: int | None
    generation: Callable[[], Any] | None
    dataset: Any
    num_workers: int
    ray_address: str | None
    worker_timeout: float

    def __post_init__(self) -> None:
        if self.ray_address and not self.num_workers:
            raise UserError("Runner.ray_address says where the workers run. Set Runner.num_workers too.")
        if self.init_from is not None and self.fork_from is not None:
            raise UserError("Runner.fork_from takes the weights too. Set Runner.init_from to None.")
        if taken := {"return", "length", "episodes"}.intersection(self.log_info_keys):
            raise UserError(f"Runner.log_info_keys cannot hold {taken.pop()!r}, which names a metric of ours.")
        for callback in self.callbacks:
            if not any(map(callable, (callback, getattr(callback, "start", None), getattr(callback, "end", None)))):
                raise UserError(
                    f"Each item of Runner.callbacks must be a class or function (in gin: @Name), not {callback!r}."
                )

    @property
    def most_evaluation_episodes(self) -> int:
        return self.evaluation_episodes if self.evaluation_steps is None else self.evaluation_steps

    def check_for_own_lanes(self) -> None:
        """Refuses what does not fit the lanes, and names what has no effect.

        Under a server or a user's own loop, `num_envs` limits nothing, so those do not call it.
        """
        self._require_fit_with_lanes()
        if not self.num_workers:
            report_ignored("Runner", ["worker_timeout"], "Runner.num_workers is 0")
        if self.evaluation_steps is not None:
            report_ignored("Runner", ["evaluation_episodes"], "Runner.evaluation_steps replaces it")
        if self.init_from is None:
            report_ignored("Runner", ["init_checkpoint"], "there is no Runner.init_from")
        if self.generation:
            if self.create_agent_fn or self.evaluation_steps is not None or self.log_info_keys:
                raise UserError("Runner.generation takes no create_agent_fn, evaluation_steps or log_info_keys.")
            report_ignored("Runner", ["create_environment_fn", "max_steps_per_episode"], "this run generates text")

    def _require_fit_with_lanes(self) -> None:
        if self.training_steps < self.num_envs and self.dataset is None:
            raise UserError(
                f"Runner.training_steps, {self.training_steps}, counts all lanes, and is below num_envs, "
                f"{self.num_envs}."
            )
        if self.num_workers > self.num_envs:
            raise UserError(
                f"Runner.num_workers is {self.num_workers}, and there are {self.num_envs} lanes (num_envs)."
            )
