"""A stored run on an environment, or on logged steps."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import gymnasium

from dopamine_lm.config.settings import Settings
from dopamine_lm.context import set_to
from dopamine_lm.core.evaluation import Evaluation, play_episodes
from dopamine_lm.core.runner import Runner
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.core.task import NoTask, Task
from dopamine_lm.core.watchers import Transcript, Watcher
from dopamine_lm.envs.factory import purpose
from dopamine_lm.envs.lanes import Lanes
from dopamine_lm.envs.observations import logged_info
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError, warn
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.stored.run import StoredRun, agent_for_acting
from dopamine_lm.stored.saved_model import export_saved_model
from dopamine_lm.stored.video import Video


class EpisodeRun(StoredRun):
    """Without a stored policy, it collects by the environment's script, the untuned model or random play."""

    @classmethod
    def accepts(cls, settings: Settings) -> bool:
        return True

    def for_user(self) -> SavedPolicy:
        return SavedPolicy(self.agent.task)

    def export(self, output: Path, adapter: bool) -> None:
        if adapter:
            raise UserError("--adapter writes a language model's LoRA adapters, and this run has none.")
        export_saved_model(self.agent.task, output)
        if self._manifest and self._manifest["settings"].get("create_environment.wrappers", "()") not in ("()", "[]"):
            warn("The model reads observations as create_environment.wrappers give them. It holds no wrapper.")

    def _spec(self, manifest: State) -> EnvSpec:
        return EnvSpec(**manifest["environment"])

    def _play(self, runner: Runner, seeds: range, transcribe: bool, video: Path | None) -> Evaluation:
        task = self.agent.task
        with contextlib.ExitStack() as resources:
            with set_to(purpose, "video" if video else "evaluation"):  # the first lane alone is filmed
                first = runner.create_environment_fn()
            with set_to(purpose, "evaluation"):
                lanes = self._lanes(runner, first, min(runner.num_envs, len(seeds)), task, resources)
            transcript = Transcript(lanes.spec)
            watchers: list[Watcher] = [transcript] if transcribe else []
            camera = resources.enter_context(Video(video, first, lanes.spec).recording()) if video else None
            if camera:
                watchers.append(camera)
            look = camera.look if camera else lambda: None
            epsilon = self.agent.epsilon_eval
            outcomes = play_episodes(task, lanes, seeds, epsilon, before_step=look, watchers=watchers)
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
            task = self.agent.task if self._manifest else None
            lanes = self._lanes(runner, first, 1, task, resources)
            if task is None and not scripted and lanes.spec.writes_actions:
                with contextlib.suppress(NoTask):  # which means that the configuration names no model that writes
                    task = agent_for_acting(lanes.spec).task
            yield from played(lanes, seeds, task, scripted, epsilon or 0.0)

    def _lanes(
        self, runner: Runner, first: gymnasium.Env, count: int, task: Task | None, resources: contextlib.ExitStack
    ) -> Lanes:
        spec = task.spec.of_another(first) if task else _spec_of(first)
        lanes = Lanes(runner.create_environment_fn, count, runner.max_steps_per_episode, first, spec)
        resources.callback(lanes.close)
        if task:
            spec.require_same(task.spec, "The environment", "the policy's")
        return lanes


def _spec_of(env: gymnasium.Env) -> EnvSpec:
    """With no agent to say so, the actions are written if they are text and the environment lists none."""
    is_text = isinstance(env.action_space, gymnasium.spaces.Text)
    if is_text and env.reset(seed=0)[1].get("valid_actions") is None:
        return EnvSpec.for_writing(env)
    return EnvSpec.of(env)
