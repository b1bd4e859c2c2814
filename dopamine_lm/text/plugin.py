"""Plugs the agents that read into the core."""

# ruff: noqa: F401
from dopamine_lm.core import plugin  # first, so that our task is asked before the core's
from dopamine_lm.core.forking import FIXED_IN_A_FORK
from dopamine_lm.core.inputs import INPUTS
from dopamine_lm.text import hashing, scratch, task
from dopamine_lm.text.reader import task as reader_task

INPUTS["text"] = task.TextInput
FIXED_IN_A_FORK += [
    "TransformerEncoder.revision",
    "TransformerEncoder.max_length",
    "TransformerEncoder.pooling",
    "TransformerEncoder.trainable_layers",
    "HashEncoder.",
    "ScratchTransformer.",
    "CrossEncoder.encoder",
    "TextMemory.length",
    "Reader.width",
    "Reader.hops",
]
