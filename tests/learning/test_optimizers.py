"""Each option that we pass on to Keras changes what an agent learns."""

import functools
import inspect

import numpy as np
import pytest
from helpers import collecting, run_steps, slow
from toy_envs import Bandit

from dopamine_lm.learning.optimizers import Adam, RMSprop
from dopamine_lm.networks.encoders import MLP

EMA = {"use_ema": True, "ema_overwrite_frequency": 2}
CHANGES = {
    **dict.fromkeys(("learning_rate", "beta_1", "beta_2", "rho", "momentum", "epsilon", "weight_decay"), 0.5),
    **dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm"), 1e-6),
    **{"amsgrad": True, "centered": True, "initial_mean_square": 1.0, "gradient_accumulation_steps": 2},
    **{"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3},
}
QUICK = {(Adam, "use_ema"), (RMSprop, "initial_mean_square")}
OPTIONS = [(kind, name) for kind in (Adam, RMSprop) for name in inspect.signature(kind).parameters]


@functools.cache
def learned(kind, **options):
    settings = {"min_replay_history": 4, "update_period": 1, "batch_size": 4, "jit_compile": False}
    optimizer = kind(**{"learning_rate": 0.1} | options)
    agent, source = collecting(Bandit, encoder=functools.partial(MLP, (4,)), optimizer=optimizer, **settings)
    run_steps(agent, source, 30)
    return np.concatenate([weights.ravel() for weights in agent.task.network.weights().values()])


@pytest.mark.parametrize(("kind", "name"), [option if option in QUICK else slow(*option) for option in OPTIONS])
def test_each_option_takes_effect(kind, name):
    before = learned(kind, **(EMA if name.startswith("ema") else {}))
    assert learned(kind, **(EMA if "ema" in name else {}) | {name: CHANGES[name]}) != pytest.approx(before, abs=1e-5)
