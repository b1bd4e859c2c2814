"""An environment whose actions a language model writes, a turn at a time."""

import dataclasses
import functools
from typing import Any

from dopamine_lm.acting.turn_recorder import TurnRecorder
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.core.task import Task, TaskSettings
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.writing.lora.conversation import Conversation, Dialogue
from dopamine_lm.writing.lora.generator import LoraPolicy
from dopamine_lm.writing.lora.policy import DialoguePolicy
from dopamine_lm.writing.lora.task import Turns, turns_task
from dopamine_lm.writing.task import SAMPLING_IGNORES, decoding_and_model


def dialogue_task(spec: EnvSpec, settings: TaskSettings, seed: int) -> Task:
    report_ignored("DQNAgent", SAMPLING_IGNORES, "a language model samples by Decoding")
    decoding, model = decoding_and_model(uses_lora=True)
    task = turns_task(Turns(model, decoding), settings, seed)
    writer = LoraPolicy(model, task.network, decoding, in_dialogue=True)
    new_memory: Any = functools.partial(Conversation, model, Dialogue().max_turns)
    return dataclasses.replace(
        task,
        spec=spec,
        new_memory=new_memory,
        new_policy=lambda task, temperature, jit_compile: DialoguePolicy(writer, task),
        new_recorder=lambda replay, new_memory, clip_rewards, novelty: TurnRecorder(replay, new_memory, clip_rewards),
    )
