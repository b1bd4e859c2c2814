"""Gathers an agent's training experience from batches of completions."""

import collections
from typing import Any

import numpy as np

from dopamine_lm.agents.agent import DQNAgent
from dopamine_lm.envs.lanes import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.evaluation import Outcome
from dopamine_lm.generation.decoding import Completion, Sampler, padded_left, padded_length
from dopamine_lm.generation.task import Generation
from dopamine_lm.seeding import derive_seed
from dopamine_lm.tally import Tally


class CompletionCollector:
    """An episode is a completion, a step is a token, and the last one gets the reward. No episode is ever open."""

    def __init__(
        self,
        task: Generation,
        tokens: list[np.ndarray],
        sampler: Sampler,
        agent: DQNAgent,
        seed: int,
        clip_rewards: bool,
    ) -> None:
        self.tally = Tally()
        self._task, self._sampler, self._agent, self._seed = task, sampler, agent, seed
        self._clip_rewards = clip_rewards
        self._batches = 0
        self._tokens = tokens  # of each training prompt
        self._by_length = collections.defaultdict(list)
        for index, prompt in enumerate(tokens):
            self._by_length[padded_length(prompt)].append(index)

    def step(self) -> None:
        seed, sampler = derive_seed(self._seed, "completions", self._batches), self._sampler
        rng = np.random.default_rng(seed)
        # Prompts of one length fill a batch, and each is still as likely as any other.
        alike = self._by_length[padded_length(self._tokens[rng.integers(len(self._tokens))])]
        chosen = rng.choice(alike, sampler.batch_size).tolist()
        rows = [self._task.train[index] for index in chosen]
        completions = sampler.complete([row["prompt"] for row in rows], seed, keep_prefixes=True)
        rewards = self._task.reward(rows, [completion.text for completion in completions])
        self._batches += 1
        for index, completion, reward in zip(chosen, completions, rewards, strict=True):
            self._remember(self._tokens[index], completion, reward)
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

    def _remember(self, prompt: np.ndarray, completion: Completion, reward: float) -> None:
        agent, layout, prefixes = self._agent, self._sampler.decoding.layout, completion.prefixes
        if not self._sampler.model.frozen:
            context = padded_left(prompt, max(self._by_length))
            prefixes = [prefix._replace(context=context) for prefix in prefixes]
        states = [layout.pack(prefix) for prefix in prefixes]
        agent.begin(0, TimeStep(states[0]))
        for action, state in zip(completion.actions, states[1:], strict=False):
            agent.observe(0, action, TimeStep(state))
        last = TimeStep(states[-1], reward=reward, terminal=True, last=True)  # that state is never valued
        agent.observe(0, completion.actions[-1], last.clipped() if self._clip_rewards else last)
