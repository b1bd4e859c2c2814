"""Gathers an agent's training experience from batches of completions."""

from typing import Any

import numpy as np

from dopamine_lm.acting.decoding import Completion, TokenSampler
from dopamine_lm.errors import UserError
from dopamine_lm.tasks.generation import Generation
from dopamine_lm.tasks.prompt_batches import PromptBatches
from dopamine_lm.tasks.writing import Writing
from dopamine_lm.training.agent import Agent
from dopamine_lm.training.evaluation import EpisodeResult
from dopamine_lm.utils.seeding import derive_seed
from dopamine_lm.utils.tally import Tally


class CompletionCollector:
    """An episode is a completion and a step is a token. The last token gets the reward."""

    def __init__(
        self,
        task: Generation,
        prompts: PromptBatches,
        writing: Writing,
        sampler: TokenSampler,
        agent: Agent,
        seed: int,
        clip_rewards: bool,
    ) -> None:
        self.tally = Tally()
        self._task, self._sampler, self._agent, self._seed = task, sampler, agent, seed
        self._prompts, self._writing, self._clip_rewards = prompts, writing, clip_rewards
        self._batches = 0

    def step(self) -> None:
        seed, sampler = derive_seed(self._seed, "completions", self._batches), self._sampler
        rows = self._prompts.draw(sampler.batch_size, np.random.default_rng(seed))
        completions = sampler.complete([row["prompt"] for row in rows], seed, keep_prefixes=True)
        rewards = self._task.score(rows, completions)
        self._batches += 1
        for completion, reward in zip(completions, rewards, strict=True):
            self._remember(completion, reward)
            EpisodeResult(reward, len(completion.tokens), {}).add_to(self.tally, ())
            self._agent.tally.add("train_kl", completion.kl)
        self._agent.learn()

    def state(self) -> dict[str, Any]:
        return {"tally": self.tally.state(), "batches": self._batches, "prompts": self._task.digest}

    def restore(self, state: dict[str, Any]) -> list[str]:
        if state["prompts"] != self._task.digest:
            raise UserError(
                "The run was made with other prompts. Restore them to continue it, or use a new base_dir; "
                "Runner.init_from starts that from this run's weights."
            )
        self.tally, self._batches = Tally(state["tally"]), state["batches"]
        return []

    def _remember(self, completion: Completion, reward: float) -> None:
        (first, *later), actions = self._writing.episode([completion], [reward])
        self._agent.begin(0, first)
        for action, step in zip(actions, later, strict=True):
            self._agent.observe(0, action, step.clipped() if self._clip_rewards else step)
