"""`dopamine-lm evaluate`."""

import contextlib
import os
import sys

from absl import flags

from dopamine_lm import api
from dopamine_lm.cli.common import define_checkpoint_flag, define_run_flags, encodable
from dopamine_lm.configuration import Config
from dopamine_lm.utils import strict_json

SUMMARY = "Play episodes with a run, or with each run of a sweep, and print the returns as JSON."
EXAMPLE = "dopamine-lm evaluate --base_dir runs/a --checkpoint best --episodes 100"


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    flags.DEFINE_integer("episodes", None, "By default the run's evaluation_episodes.", 1, flag_values=values)
    define_checkpoint_flag(values)
    flags.DEFINE_integer("seed", 0, "Chooses the episodes.", 0, flag_values=values)
    flags.DEFINE_bool("transcript", False, "First print an episode, with its Q-values.", flag_values=values)
    flags.DEFINE_string("video", None, "Film the first episode, into an .mp4 or .gif file.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    if values.video:  # pygame would look for a screen and a sound card, and complain on a server
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    config = Config.read((), values.gin_bindings, values.trust_code)
    options = (values.checkpoint, values.episodes, values.seed, values.transcript, values.video)
    results = api.evaluations(values.base_dir, config, *options)
    while True:
        with contextlib.redirect_stdout(sys.stderr):  # an environment that prints must not spoil the JSON
            result = next(results, None)
        if result is None:
            return
        if values.transcript:
            print(encodable(result.pop("transcript")), end="\n\n")
        print(strict_json.dumps(result), flush=True)
