"""Imports the parts that only gin files name. Importing a part registers it with gin."""

# ruff: noqa: F401
from dopamine_lm.learning import dormancy, q_lambda, resets, schedules, spr
from dopamine_lm.networks import impala
from dopamine_lm.text import hashing, scratch
from dopamine_lm.writing import partner as model_partner
from dopamine_lm.writing.rewards import classifier as classifier_reward
