"""The gin names of Dopamine 4.1.2's Runner, environments and TensorFlow agents, and their counterparts here."""

import math
from typing import Any

from dopamine_lm.compat.rules import BY_CONTEXT, Fixed, Ignored, OneOf, ours

MODULES = {
    *(f"discrete_domains.{name}" for name in ("run_experiment", "atari_lib", "gym_lib", "legacy_networks")),
    *(f"discrete_domains.{name}" for name in ("checkpointer", "logger", "iteration_statistics")),
    *(f"agents.{name}.{name}_agent" for name in ("dqn", "rainbow", "implicit_quantile")),
    *(f"replay_memory.{name}_replay_buffer" for name in ("circular", "prioritized")),
}

OBSERVATION_SIZES = {"CARTPOLE": 4, "ACROBOT": 6, "LUNAR": 8, "MOUNTAINCAR": 2}
CONSTANTS: dict[str, Any] = {
    f"gym_lib.{task}_{name}": value
    for task, size in OBSERVATION_SIZES.items()
    for name, value in (("OBSERVATION_SHAPE", (size, 1)), ("OBSERVATION_DTYPE", "float"), ("STACK_SIZE", 1))
}


def convolutional(variance: float | None) -> dict[str, Any]:
    return {
        "DQNAgent.encoder": ours("NatureCNN"),
        "NatureCNN.initial_variance": variance,
        "QHead.hidden_sizes": (512,),
        "QHead.initial_variance": variance,
    }


def dense(*bounds: tuple[float, float]) -> dict[str, Any]:
    return {
        "DQNAgent.encoder": ours("MLP"),
        "MLP.hidden_sizes": (512, 512),
        "MLP.input_bounds": bounds,
        "QHead.hidden_sizes": (),
        "QHead.initial_variance": None,
    }


BOUNDS = {
    "CARTPOLE": [(-limit, limit) for limit in (2.4, 5.0, math.pi / 12, 2 * math.pi)],
    "ACROBOT": [(-limit, limit) for limit in (1.0, 1.0, 1.0, 1.0, 5.0, 5.0)],
    "MOUNTAINCAR": [(-1.2, 0.6), (-0.07, 0.07)],
}
_CARTPOLE = dense(*BOUNDS["CARTPOLE"])
_ACROBOT = dense(*BOUNDS["ACROBOT"])
NETWORKS = {
    "NatureDQNNetwork": convolutional(None),
    "RainbowNetwork": convolutional(3**-0.5),
    "ImplicitQuantileNetwork": convolutional(3**-0.5),
    "CartpoleDQNNetwork": _CARTPOLE,
    "CartpoleRainbowNetwork": _CARTPOLE,
    "AcrobotDQNNetwork": _ACROBOT,
    "AcrobotRainbowNetwork": _ACROBOT,
    "LunarLanderDQNNetwork": dense(),
    "MountainCarDQNNetwork": dense(*BOUNDS["MOUNTAINCAR"]),
}
OPTIMIZERS = {"AdamOptimizer": "Adam", "RMSPropOptimizer": "RMSprop"}

SAME_IN_AGENT = (
    *("gamma", "update_horizon", "min_replay_history", "update_period", "target_update_period", "stack_size"),
    *("epsilon_train", "epsilon_eval", "epsilon_decay_period"),
)
_SAME_IN_RUNNER = ("num_iterations", "training_steps", "evaluation_steps", "max_steps_per_episode", "clip_rewards")
LOGGING = Ignored("metrics.jsonl and TensorBoard get a row for each iteration")
_STAGING = Ignored("batches always reach the update in one way", (False,))
_AGENT = {
    **{name: f"DQNAgent.{name}" for name in SAME_IN_AGENT},
    "optimizer": BY_CONTEXT,
    "epsilon_fn": BY_CONTEXT,
    "tf_device": BY_CONTEXT,
    "network": OneOf(NETWORKS),
    "observation_shape": Ignored(
        "shapes come from the environment", ((84, 84), *((size, 1) for size in OBSERVATION_SIZES.values()))
    ),
    "observation_dtype": Ignored("dtypes come from the environment", ("float",)),
    "eval_mode": Fixed(False),
    "use_staging": _STAGING,
    "summary_writing_frequency": LOGGING,
    "max_tf_checkpoints_to_keep": Ignored("two checkpoints are kept, and Runner.keep_every keeps more policies"),
    "allow_partial_reload": Ignored("a run continues whole, and Runner.init_from takes weights alone", (False,)),
}
_RUNNER = {
    **{name: f"Runner.{name}" for name in _SAME_IN_RUNNER},
    "create_environment_fn": BY_CONTEXT,
    "checkpoint_file_prefix": Ignored("the run folder's file names are fixed"),
    **dict.fromkeys(("logging_file_prefix", "log_every_n", "use_legacy_logger"), LOGGING),
    "fine_grained_print_to_console": Ignored("a progress bar is always shown"),
}
_REPLAY = {
    "replay_capacity": "DQNAgent.replay_capacity",
    "batch_size": "DQNAgent.batch_size",
    "use_staging": _STAGING,
    "max_sample_attempts": Ignored("sampling never fails"),
}
_GYM_API = {"use_legacy_gym": Ignored("environments come from Gymnasium", (False,))}

PARTS: dict[str, dict[str, Any]] = {
    "DQNAgent": _AGENT,
    "RainbowAgent": {
        **_AGENT,
        **{name: f"Categorical.{name}" for name in ("num_atoms", "vmin", "vmax")},
        "replay_scheme": OneOf(
            {
                "uniform": {"DQNAgent.sampler": ours("UniformSampler")},
                "prioritized": {"DQNAgent.sampler": ours("PrioritizedSampler")},
            }
        ),
    },
    "ImplicitQuantileAgent": {
        "kappa": "QLearningLoss.huber_delta",
        "double_dqn": "QLearningLoss.double",
        "num_tau_samples": "ImplicitQuantiles.num_samples",
        "num_tau_prime_samples": "ImplicitQuantiles.num_target_samples",
        "num_quantile_samples": "ImplicitQuantiles.num_acting_samples",
        "quantile_embedding_dim": "ImplicitQuantiles.embedding_size",
        "network": OneOf(NETWORKS),
        "summary_writing_frequency": LOGGING,
    },
    "Runner": _RUNNER,
    "TrainRunner": _RUNNER,
    "create_runner": {"schedule": "create_runner.schedule"},
    "create_agent": {"agent_name": BY_CONTEXT, "debug_mode": Ignored("the loss is always logged", (False, True))},
    "create_atari_environment": {"game_name": "create_environment.name", "sticky_actions": BY_CONTEXT, **_GYM_API},
    "AtariPreprocessing": {"terminal_on_life_loss": BY_CONTEXT, "frame_skip": Fixed(4), "screen_size": BY_CONTEXT},
    "create_gym_environment": {"environment_name": BY_CONTEXT, "version": BY_CONTEXT, **_GYM_API},
    "WrappedReplayBuffer": _REPLAY,
    "WrappedPrioritizedReplayBuffer": _REPLAY,
    "AdamOptimizer": {
        "learning_rate": "Adam.learning_rate",
        "epsilon": "Adam.epsilon",
        "beta1": "Adam.beta_1",
        "beta2": "Adam.beta_2",
    },
    "RMSPropOptimizer": {
        **{name: f"RMSprop.{name}" for name in ("learning_rate", "momentum", "epsilon", "centered")},
        "decay": "RMSprop.rho",
    },
}
SHARED_PARTS = ("DQNAgent", "Runner", "create_runner")
SHARED_PARAMETERS = {*SAME_IN_AGENT, *_SAME_IN_RUNNER, "optimizer", "create_environment_fn", "schedule"}

# For each agent_name: the parts that Dopamine builds, and its defaults where they are not ours.
AGENT_PARTS = {
    "dqn": {"DQNAgent", "WrappedReplayBuffer"},
    "rainbow": {"RainbowAgent", "WrappedPrioritizedReplayBuffer"},
    "implicit_quantile": {"ImplicitQuantileAgent", "RainbowAgent", "WrappedPrioritizedReplayBuffer"},
}
PROTOCOL = {
    "DQNAgent.stack_size": 4,
    "DQNAgent.scale_rewards": False,
    "DQNAgent.scale_observations": False,
    "QLearningLoss.huber_delta": 1.0,
    "Categorical.vmax": 10.0,
    "Runner.clip_rewards": True,
    "Runner.evaluation_steps": 125_000,
}
AGENT_DEFAULTS = {
    "dqn": {**PROTOCOL, **NETWORKS["NatureDQNNetwork"]},
    "rainbow": {
        **PROTOCOL,
        **NETWORKS["RainbowNetwork"],
        "QHead.distribution": ours("Categorical"),
        "DQNAgent.sampler": ours("PrioritizedSampler"),
    },
    "implicit_quantile": {
        **PROTOCOL,
        **NETWORKS["ImplicitQuantileNetwork"],
        "QHead.distribution": ours("ImplicitQuantiles"),
        "ImplicitQuantiles.num_samples": 32,
        "ImplicitQuantiles.num_target_samples": 32,
    },
}
TF1_OPTIMIZER_DEFAULTS = {"Adam.epsilon": 1e-8, "RMSprop.epsilon": 1e-10, "RMSprop.initial_mean_square": 1.0}
# Dopamine's default optimizers, used when the config binds none.
DQN_OPTIMIZER = {
    "DQNAgent.optimizer": ours("RMSprop"),
    "RMSprop.learning_rate": 2.5e-4,
    "RMSprop.rho": 0.95,
    "RMSprop.epsilon": 1e-5,
    "RMSprop.centered": True,
}
RAINBOW_OPTIMIZER = {"DQNAgent.optimizer": ours("Adam"), "Adam.learning_rate": 2.5e-4, "Adam.epsilon": 3.125e-4}
