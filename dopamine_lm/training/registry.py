"""Imports the parts that only gin files name. Importing a part registers it with gin."""

from dopamine_lm.acting import model_partner
from dopamine_lm.learning import dormancy, q_lambda, resets, schedules, spr
from dopamine_lm.networks import hashing, impala, scratch
from dopamine_lm.tasks import classifier_reward

__all__ = [
    "classifier_reward",
    "dormancy",
    "hashing",
    "impala",
    "model_partner",
    "q_lambda",
    "resets",
    "schedules",
    "scratch",
    "spr",
]
