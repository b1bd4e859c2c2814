"""Registers the plainest kind of stored run, which is asked last."""

from dopamine_lm.stored.episodes import EpisodeRun
from dopamine_lm.stored.run import STORED_RUNS

STORED_RUNS.append(EpisodeRun)
