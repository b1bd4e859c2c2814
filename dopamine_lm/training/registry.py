"""Imports the parts that only gin files name. Importing a part registers it with gin."""

# ruff: noqa: F401
from dopamine_lm.acting import model_partner
from dopamine_lm.learning import dormancy, q_lambda, resets, schedules, spr
from dopamine_lm.networks import hashing, impala, scratch
from dopamine_lm.tasks import classifier_reward
