"""Writing, where the state is the prompt and the tokens so far, and an action is one of the likeliest next tokens."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dopamine_lm.core.memory import FrameStack
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError
from dopamine_lm.lm.language_model import LanguageModel, Prefix
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.replay.stores import ArrayStore, DictStore
from dopamine_lm.writing.decoding import Completion, Decoding, padded_left


class Writing(NamedTuple):
    """Takes an environment's place when an agent is built."""

    model: LanguageModel
    decoding: Decoding
    prompt_length: int  # the states of a model with trainable layers hold the prompt, padded to this

    def blank(self) -> Prefix:
        model, decoding = self.model, self.decoding
        context = np.zeros(2 * model.backbone.width, "f4") if model.frozen else np.zeros(self.prompt_length, "i4")
        candidates = np.zeros(decoding.top_k or 0, np.int32)
        return Prefix(np.zeros(decoding.max_new_tokens, np.int32), candidates, candidates.astype(np.float32), context)

    def episode(self, turns: Sequence[Completion], rewards: Sequence[float]) -> tuple[list[TimeStep], list[int]]:
        """Returns the steps and actions of an episode of these turns: a step before each token, and one at the end.

        A cut dialogue has one turn more than rewards. It ends in the state before that turn, which keeps its value.
        """
        steps, earned = [], 0.0
        for turn, reward in itertools.zip_longest(turns, rewards):
            for prefix in turn.prefixes:
                if not self.model.frozen:
                    prefix = prefix._replace(context=padded_left(turn.prompt, self.prompt_length))
                steps.append(TimeStep(prefix._asdict(), reward=earned))
                earned = 0.0
            earned = reward
        if len(turns) == len(rewards):
            steps.append(steps[-1]._replace(reward=earned, terminal=True))  # its state is never valued
        steps[-1] = steps[-1]._replace(last=True)
        return steps, [action for turn in turns[: len(rewards)] for action in turn.actions]

    def steps(self, turn: Completion) -> int:
        return len(turn.tokens)


def writing_task(writing: Writing, settings: TaskSettings, seed: int) -> Task:
    if settings.memory:
        raise UserError("DQNAgent.memory needs an environment with text observations. Set it to None.")
    assert settings.encoder is not None
    blank, top_k = writing.blank()._asdict(), writing.decoding.top_k or 0
    new_network = functools.partial(QNetwork, settings.encoder, settings.head, top_k, _as_prefix)
    return Task(
        None,
        top_k,
        1,
        new_network(seed),
        new_network,
        lambda: DictStore({name: ArrayStore(array) for name, array in blank.items()}),
        functools.partial(FrameStack, (blank,), np.ones(top_k, bool), None),
        supports=frozenset(["longest_random_repeat"]),  # which a run that writes reports as having no effect
    )


def _as_prefix(states: dict[str, Any]) -> Prefix:
    return Prefix(**{name: stack[:, 0] for name, stack in states.items()})
