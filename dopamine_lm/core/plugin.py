"""Registers the core's own kinds of task, and the parts that only gin files name."""

# ruff: noqa: F401
from dopamine_lm.core import attention, control, recurrent, runner
from dopamine_lm.learning import dormancy, q_lambda, resets, spr
from dopamine_lm.networks import impala
