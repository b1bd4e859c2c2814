"""Plugs the agents that write into the core."""

# ruff: noqa: F401
from dopamine_lm.core.forking import FIXED_IN_A_FORK
from dopamine_lm.core.runner import SOURCE_BUILDERS
from dopamine_lm.core.starting import OTHER_STARTS
from dopamine_lm.stored.run import STORED_RUNS
from dopamine_lm.writing import partner, source, stored
from dopamine_lm.writing.lora import advantage, starting
from dopamine_lm.writing.lora import logs as lora_logs
from dopamine_lm.writing.rewards import classifier
from dopamine_lm.writing.top_k import logs as top_k_logs

SOURCE_BUILDERS["generation"] = source.build_source
OTHER_STARTS.append(starting.peft_folder)
STORED_RUNS[:0] = [stored.PromptRun, stored.DialogueRun]
FIXED_IN_A_FORK += ["Decoding.top_k", "Decoding.max_new_tokens", "Decoding.temperature"]
