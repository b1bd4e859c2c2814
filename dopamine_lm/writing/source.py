"""Gathers an agent's training experience from batches of completions."""

import dataclasses
from typing import Any

import numpy as np

from dopamine_lm.core.agent import Agent
from dopamine_lm.core.evaluation import EpisodeResult
from dopamine_lm.core.starting import TO_CONTINUE
from dopamine_lm.errors import UserError
from dopamine_lm.runs.stopping import waiting_for
from dopamine_lm.tasks.prompt_batches import PromptBatches
from dopamine_lm.training.cut_share import count_cut
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.writing.decoding import Sampler
from dopamine_lm.writing.generation import Generation
from dopamine_lm.writing.lora.task import Turns
from dopamine_lm.writing.top_k.task import Writing


@dataclasses.dataclass
class CompletionCollector:
    """An episode is a completion. A step is a token, of which the last gets the reward; or with Lora, all of them."""

    task: Generation
    prompts: PromptBatches
    writing: Writing | Turns
    sampler: Sampler
    agent: Agent
    seed: int
    batches: int = 0
    is_whole: bool = False  # whether the run can be saved, after `step` has raised

    def step(self) -> None:
        seed, agent = derive_seed(self.seed, "completions", self.batches), self.agent
        self.is_whole = True  # nothing changes until the batch has its rewards
        rows = self.prompts.draw(self.sampler.batch_size, np.random.default_rng(seed))
        completions = self.sampler.complete([row["prompt"] for row in rows], seed, keeps_prefixes=True)
        with waiting_for("the reward function"):
            rewards = self.task.score(rows, completions)
        self.is_whole = False
        self.batches += 1
        self.task.reward.progress.global_step = self.batches
        for name, mean in self.task.reward.metrics.pop_means().items():
            agent.tally.add(f"train_{name}", mean)
        self.task.reward.tally_parts(agent.tally, "train_")
        agent.tally.add("train_cut_share", count_cut(self.sampler, completions), len(completions))
        samples = self.task.samples(rows, completions, rewards)
        for completion, reward, sample in zip(completions, rewards, samples, strict=True):
            agent.steps += self.writing.steps(completion)
            agent.samples.append({"step": agent.steps, "phase": "train", **sample})
            if reward is None:
                continue
            agent.recorder.add_episode(*self.writing.episode([completion], [reward]))
            EpisodeResult(reward, len(completion.tokens), {}).add_to(agent.episodes, ())
            agent.tally.add("train_kl", completion.kl)
        agent.learn()

    def state(self) -> dict[str, Any]:
        return {"batches": self.batches, "prompts": self.task.digest, "reward": self.task.reward_record.state()}

    def restore(self, state: dict[str, Any]) -> list[str]:
        if state.get("prompts", self.task.digest) != self.task.digest:
            raise UserError(f"The run was made with other prompts. Restore them {TO_CONTINUE}")
        if "reward" in state and (differences := self.task.reward_record.restore(state["reward"])):
            raise UserError(f"The run was made with another reward: {'; '.join(differences)}. Restore it {TO_CONTINUE}")
        self.batches = self.task.reward.progress.global_step = state["batches"]
        return []
