"""The stored runs of a model that writes: on prompts, and in dialogues."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, cast

from dopamine_lm.config import parts
from dopamine_lm.config.settings import Settings
from dopamine_lm.core.evaluation import Evaluation
from dopamine_lm.core.runner import Runner
from dopamine_lm.core.task import Task
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.export import export_merged
from dopamine_lm.lm.families import Use
from dopamine_lm.networks.q_network import Weights
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.stored.episodes import EpisodeRun
from dopamine_lm.stored.run import StoredRun, agent_for_acting
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.writing.decoding import Decoding
from dopamine_lm.writing.evaluation import evaluate_completions
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.lora.network import saved_adapters
from dopamine_lm.writing.lora.task import TurnTask
from dopamine_lm.writing.sampling import PromptSampler, TunedModel
from dopamine_lm.writing.task import PROMPTS, WritingTask

_BATCHES_AT_ONCE = 16
_REPLIES_AT_ONCE = 8


class PromptRun(StoredRun):
    """Without a stored policy, it collects from the untuned model."""

    @classmethod
    def accepts(cls, settings: Settings) -> bool:
        return settings.get("Runner.generation", "None") != "None"

    def export(self, output: Path) -> None:
        _export(self._manifest, self._weights, output)

    def task_to_serve(self) -> Task:
        raise UserError("This run tunes a model on prompts, and has no episodes. Use generate or export.")

    def generate(self, prompts: list[str], chat: bool | None, **sampling: Any) -> list[str]:
        if chat is None and cast(WritingTask, self.agent.task).model.tokenizer.has_chat_template:
            warn("The prompt is continued as plain text. Add --chat to send it as a user's message, or --nochat.")
        sent = [[{"role": "user", "content": text}] if chat else text for text in prompts]
        return self.for_user().generate(sent, **sampling)

    def for_user(self) -> TunedModel:
        with parts.only_bound("Runner", ["num_envs"]):
            return TunedModel(self._sampler(Runner(Path())))

    def _spec(self, manifest: State) -> EnvSpec:
        return PROMPTS

    def _play(self, runner: Runner, seeds: range, transcribe: bool, video: Path | None) -> Evaluation:
        if video:
            raise UserError("--video needs an environment, and this run generates text. Use --transcript.")
        return evaluate_completions(_generation(runner), self._sampler(runner), seeds)

    def _records(
        self, runner: Runner, seeds: range, scripted: bool, epsilon: float | None
    ) -> Generator[dict[str, Any], None, None]:
        """Samples completions of the training prompts, in turn."""
        if scripted or epsilon is not None:
            raise UserError("--scripted and --epsilon are for environments. A language model samples by itself.")
        generation = _generation(runner)
        sampler = self._sampler(runner)
        at_once = _BATCHES_AT_ONCE * sampler.batch_size
        for start in range(0, len(seeds), at_once):
            own = seeds[start : start + at_once]
            rows = [generation.train[seed % len(generation.train)] for seed in own]
            completions = sampler.complete([row["prompt"] for row in rows], own[0], beta=None if self._manifest else 0)
            for row, completion, reward in zip(rows, completions, generation.score(rows, completions), strict=True):
                if reward is not None:
                    yield {"prompt": row["prompt"], "completion": completion.text, "reward": reward}

    def _sampler(self, runner: Runner) -> PromptSampler:
        agent = self.agent if self._manifest else agent_for_acting(PROMPTS)
        return PromptSampler(cast(WritingTask, agent.task), runner.num_envs)


class DialogueRun(EpisodeRun):
    """A run in which a model writes an environment's actions."""

    @classmethod
    def accepts(cls, settings: Settings) -> bool:
        return settings.get("DQNAgent.encoder") == "@Lora"

    def export(self, output: Path) -> None:
        _export(self._manifest, self._weights, output)

    def generate(self, prompts: list[str], chat: bool | None, **sampling: Any) -> list[str]:
        """Each text is an episode's first observation, which the model reads as it did in training."""
        if chat is False:
            raise UserError("In a dialogue, the prompt is always the user's first message. Leave out --nochat.")
        task = cast(TurnTask, self.agent.task)
        openings = []
        for text in prompts:
            conversation = task.new_memory()
            conversation.see(TimeStep(text))
            openings.append(conversation.prompt)
        replies = TunedModel(PromptSampler(task, _REPLIES_AT_ONCE)).generate(openings, **sampling)
        return [reply.strip() for reply in replies]


def _export(manifest: State | None, weights: Weights, output: Path) -> None:
    """Writes a Hugging Face folder of the configured model, with a checkpoint's adapters merged in."""
    if manifest is None or manifest["settings"].get("DQNAgent.head") not in ("@TurnHead", "@TurnCritic"):
        raise UserError(
            "This run steers a model with a head of ours, which no Hugging Face folder can express. A run of "
            "generation/lora.gin, dialogue/online.gin or dialogue/cloning.gin tunes the model's own weights, and can "
            "be exported."
        )
    decoding = Decoding()
    if decoding.beta not in (None, "auto") or decoding.stop_strings:
        warn("An exported model is the adapted one as it is, without Decoding.beta and Decoding.stop_strings.")
    export_merged(TransformerEncoder(use=Use.ADAPT).files, saved_adapters(weights), output)


def _generation(runner: Runner) -> Generation:
    assert runner.generation is not None
    return cast(Generation, runner.generation())
