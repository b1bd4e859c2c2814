"""The stored runs of a model that writes: on prompts, and in dialogues."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, cast

from dopamine_lm.config import parts
from dopamine_lm.config.settings import Settings
from dopamine_lm.core.evaluation import Evaluation
from dopamine_lm.core.runner import Runner
from dopamine_lm.core.task import Task
from dopamine_lm.envs.spec import CHATS, EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, warn
from dopamine_lm.lm.chats import PlainPrompt, Prompt, as_conversation, as_plain
from dopamine_lm.lm.export import Usage, export_adapters, export_merged
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.q_network import Weights
from dopamine_lm.runs.checkpoint import State
from dopamine_lm.stored.episodes import EpisodeRun
from dopamine_lm.stored.run import StoredRun, agent_for_acting
from dopamine_lm.text.transformer import TransformerEncoder
from dopamine_lm.writing.decoding import Completion, Decoding
from dopamine_lm.writing.evaluation import evaluate_completions
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.lora.network import saved_adapters
from dopamine_lm.writing.lora.task import TurnTask
from dopamine_lm.writing.sampling import PromptSampler
from dopamine_lm.writing.task import PROMPTS, WritingTask
from dopamine_lm.writing.tools.rollouts import Rollout
from dopamine_lm.writing.tuned_model import TunedModel

_BATCHES_AT_ONCE = 16
_REPLIES_AT_ONCE = 8


class PromptRun(StoredRun):
    """Without a stored policy, it collects from the untuned model."""

    @classmethod
    def accepts(cls, settings: Settings) -> bool:
        return settings.get("Runner.generation", "None") != "None"

    def export(self, output: Path, adapter: bool) -> None:
        _export(self._manifest, self._weights, output, adapter, in_dialogue=False)

    def task_to_serve(self) -> Task:
        if not (self._manifest and saved_adapters(self._weights)):
            raise UserError("This run steers a frozen model's likeliest tokens, and has no episodes. Use generate.")
        return self._agent_for(CHATS).task

    def generate(self, prompts: list[str], chat: bool | None, **sampling: Any) -> list[str]:
        if chat is None and cast(WritingTask, self.agent.task).model.tokenizer.has_chat_template:
            warn("The prompt is continued as plain text. Add --chat to send it as a user's message, or --nochat.")
        sent = [[{"role": "user", "content": text}] if chat else text for text in prompts]
        return self.for_user().generate(sent, **sampling)

    def for_user(self) -> TunedModel:
        settings = self._manifest["settings"] if self._manifest else {}
        offered = (settings.get(f"Generation.{name}") for name in ("tools", "environment_factory"))
        had_tools = any(value not in (None, "None", "()") for value in offered)
        with parts.only_bound("Runner", ["num_envs"]):
            return TunedModel(self._sampler(Runner(Path())), had_tools)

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
            completions = generation.complete(sampler, rows, own[0], beta=None if self._manifest else 0)
            for row, completion, reward in zip(rows, completions, generation.score(rows, completions), strict=True):
                if reward is not None:
                    yield _record(row["prompt"], completion) | {"reward": reward}

    def _sampler(self, runner: Runner) -> PromptSampler:
        agent = self.agent if self._manifest else agent_for_acting(PROMPTS)
        return PromptSampler(cast(WritingTask, agent.task), runner.num_envs)


class DialogueRun(EpisodeRun):
    """A run in which a model writes an environment's actions."""

    @classmethod
    def accepts(cls, settings: Settings) -> bool:
        return settings.get("DQNAgent.encoder") == "@Lora"

    def export(self, output: Path, adapter: bool) -> None:
        _export(self._manifest, self._weights, output, adapter, in_dialogue=True)

    def generate(self, prompts: list[str], chat: bool | None, **sampling: Any) -> list[str]:
        """Each text is an episode's first observation, which the model reads as it did in training."""
        if chat is False:
            raise UserError("In a dialogue, the prompt is always the user's first message. Leave out --nochat.")
        task = cast(TurnTask, self.agent.task)
        openings = []
        for text in prompts:
            conversation = task.new_memory()
            conversation.see(TimeStep(text))
            openings.append(as_plain(conversation.prompt))
        replies = TunedModel(PromptSampler(task, _REPLIES_AT_ONCE)).generate(openings, **sampling)
        return [reply.strip() for reply in replies]


def _record(prompt: Prompt, completion: Completion) -> dict[str, Any]:
    written: PlainPrompt = completion.text
    if isinstance(completion, Rollout):
        prompt = completion.opening
        written = completion.messages
    return {"prompt": as_plain(prompt), "completion": written, **as_conversation(prompt).options()}


def _export(manifest: State | None, weights: Weights, output: Path, adapter: bool, in_dialogue: bool) -> None:
    """Writes a checkpoint's adapters, or the configured model with them merged in."""
    if manifest is None or manifest["settings"].get("DQNAgent.head") not in ("@TurnHead", "@TurnCritic"):
        raise UserError(
            "This run steers a model with a head of ours, which no Hugging Face folder can express. A run of "
            "generation/lora.gin, dialogue/online.gin or dialogue/cloning.gin tunes the model's own weights, and can "
            "be exported."
        )
    decoding = Decoding()
    if decoding.beta not in (None, "auto"):
        warn("An exported model is the adapted one as it is, without Decoding.beta.")
    transformer = TransformerEncoder(use=Use.ADAPT)
    tokenizer = LanguageModel(transformer.backbone, decoding.max_new_tokens).tokenizer
    ends_with_line = in_dialogue and not tokenizer.has_chat_template
    sampling = _generation_config(decoding, ends_with_line) | {"eos_token_id": tokenizer.end_tokens or None}
    write = export_adapters if adapter else export_merged
    write(transformer.files, saved_adapters(weights), Usage(tokenizer.template.exported(), sampling), output)


def _generation_config(decoding: Decoding, ends_with_line: bool) -> dict[str, Any]:
    """Says how the run sampled, in transformers' words. Its own default is a top_k of 50."""
    config: dict[str, Any] = {"do_sample": decoding.temperature > 0, "max_new_tokens": decoding.max_new_tokens}
    if decoding.temperature:
        config |= {"temperature": decoding.temperature, "top_k": decoding.top_k or 0, "top_p": 1.0}
    stop_strings = ["\n", *decoding.stop_strings] if ends_with_line else list(decoding.stop_strings)
    return config | {"stop_strings": stop_strings} if stop_strings else config


def _generation(runner: Runner) -> Generation:
    assert runner.generation is not None
    return cast(Generation, runner.generation())
