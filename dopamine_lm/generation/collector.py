"""Gathers an agent's training experience from batches of completions."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from dopamine_lm.agents.agent import DQNAgent
from dopamine_lm.envs.lanes import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.evaluation import Outcome
from dopamine_lm.generation.decoding import Completion, Sampler, padded_left
from dopamine_lm.generation.task import Generation
from dopamine_lm.seeding import derive_seed
from dopamine_lm.tally import Tally


class CompletionCollector:
    """An episode is a completion, a step is a token, and the last one gets the reward. No episode is ever open."""

    def __init__(
        self,
        task: Generation,
        lengths: list[int],
        sampler: Sampler,
        agent: DQNAgent,
        seed: int,
        clip_rewards: bool,
    ) -> None:
        self.tally = Tally()
        self._task, self._sampler, self._agent, self._seed = task, sampler, agent, seed
        self._clip_rewards = clip_rewards
        self._batches = 0
        self._lengths = lengths  # of each training prompt, padded
        self._by_length = collections.defaultdict(list)
        for index, length in enumerate(lengths):
            self._by_length[length].append(index)

    def step(self) -> None:
        seed, sampler = derive_seed(self._seed, "completions", self._batches), self._sampler
        rng = np.random.default_rng(seed)
        # Prompts of one length fill a batch, and each is still as likely as any other.
        alike = self._by_length[self._lengths[rng.integers(len(self._lengths))]]
        rows = [self._task.train[index] for index in rng.choice(alike, sampler.batch_size)]
        completions = sampler.complete([row["prompt"] for row in rows], seed, keep_prefixes=True)
        rewards = self._task.reward(rows, [completion.text for completion in completions])
        self._batches += 1
        for completion, reward in zip(completions, rewards, strict=True):
            self._remember(completion, reward)
            Outcome(reward, len(completion.tokens), {}).add_to(self.tally, ())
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
        (first, *later), actions = token_steps(self._sampler, [completion], [reward], max(self._by_length))
        self._agent.begin(0, first)
        for action, step in zip(actions, later, strict=True):
            self._agent.observe(0, action, step.clipped() if self._clip_rewards else step)


def token_steps(
    sampler: Sampler, turns: Sequence[Completion], rewards: Sequence[float], prompt_length: int
) -> tuple[list[TimeStep], list[int]]:
    """Makes one episode of these turns: a step before each token, and one after the last. Returns the actions too."""
    steps, earned = [], 0.0
    for turn, reward in zip(turns, rewards, strict=True):
        for prefix in turn.prefixes:
            if not sampler.model.frozen:
                prefix = prefix._replace(context=padded_left(turn.prompt, prompt_length))
            steps.append(TimeStep(sampler.decoding.layout.pack(prefix), reward=earned))
            earned = 0.0
        earned = reward
    steps.append(steps[-1]._replace(reward=earned, terminal=True, last=True))  # its state is never valued
    return steps, [action for turn in turns for action in turn.actions]
