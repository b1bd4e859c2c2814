"""Imports the parts that only gin files name. Importing a part registers it with gin."""

from dopamine_lm.acting import model_partner
from dopamine_lm.learning import schedules
from dopamine_lm.networks import hashing, impala, scratch
from dopamine_lm.tasks import classifier_reward

__all__ = ["classifier_reward", "hashing", "impala", "model_partner", "schedules", "scratch"]
