"""A stored run on an environment, or on logged steps."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import gymnasium

from dopamine_lm.context import set_to
from dopamine_lm.core.evaluation import Evaluation, play_episodes
from dopamine_lm.core.runner import Runner
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.core.task import NoTask
from dopamine_lm.core.watchers import Transcript, Watcher
from dopamine_lm.envs.factory import purpose
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.observations import logged_info
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.stored.run import StoredRun, agent_for_acting
from dopamine_lm.stored.video import Video


class EpisodeRun(StoredRun):
    """Without a stored policy, it collects by the environment's script, the untuned model or random play."""

    def for_user(self) -> SavedPolicy:
        assert self.task is not None
        return SavedPolicy(self.task)

    def _spec(self, manifest: State) -> EnvSpec:
        return EnvSpec(**manifest["environment"])

    def _play(self, runner: Runner, seeds: range, transcribe: bool, video: Path | None) -> Evaluation:
        assert self.task is not None
        with contextlib.ExitStack() as resources:
            with set_to(purpose, "video" if video else "evaluation"):  # the first lane alone is filmed
                first = runner.create_environment_fn()
            with set_to(purpose, "evaluation"):
                lanes = self._lanes(runner, first, min(runner.num_envs, len(seeds)), resources)
            transcript = Transcript(lanes.spec)
            watchers: list[Watcher] = [transcript] if transcribe else []
            camera = resources.enter_context(Video(video, first, lanes.spec).recording()) if video else None
            if camera:
                watchers.append(camera)
            look = camera.look if camera else lambda: None
            outcomes = play_episodes(self.task, lanes, seeds, self.epsilon, before_step=look, watchers=watchers)
        infos = [logged_info(outcome.last_info, runner.log_info_keys) for outcome in outcomes]
        means = {}
        for key in runner.log_info_keys:
            values = [info[key] for info in infos if key in info]
            means[f"mean_{key}"] = sum(values) / len(values) if values else None
        return Evaluation(outcomes, means, {"transcript": str(transcript)} if transcribe else {})

    def _records(
        self, runner: Runner, seeds: range, scripted: bool, epsilon: float | None
    ) -> Generator[dict[str, Any], None, None]:
        from dopamine_lm.offline.collecting import played

        with contextlib.ExitStack() as resources:
            first = runner.create_environment_fn()
            task = self.task
            spec = None
            if task is None and _lists_no_texts(first):
                spec = EnvSpec.for_writing(first)
                with contextlib.suppress(NoTask):  # which means that the configuration names no model that writes
                    task = None if scripted else agent_for_acting(spec).task
            lanes = self._lanes(runner, first, 1, resources, spec)
            yield from played(lanes, seeds, task, scripted, epsilon or 0.0)

    def _lanes(
        self,
        runner: Runner,
        first: gymnasium.Env,
        count: int,
        resources: contextlib.ExitStack,
        spec: EnvSpec | None = None,
    ) -> Lanes:
        if self.task:
            spec = self.task.spec.of_another(first)
        lanes = Lanes(runner.create_environment_fn, count, runner.max_steps_per_episode, first, spec)
        resources.callback(lanes.close)
        if self.task:
            lanes.spec.require_same(self.task.spec, "The environment", "the policy's")
        return lanes


def _lists_no_texts(env: gymnasium.Env) -> bool:
    return isinstance(env.action_space, gymnasium.spaces.Text) and env.reset(seed=0)[1].get("valid_actions") is None
