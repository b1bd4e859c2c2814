"""The gin names of Dopamine 4.1.2's JAX agents of the DQN family, and their counterparts here."""

import functools
from typing import Any

from dopamine_lm.compat import tf_names
from dopamine_lm.compat.rules import BY_CONTEXT, Derived, Fixed, Ignored, Lookup, OneOf, Refused, ours
from dopamine_lm.compat.tf_names import LOGGING, convolutional, dense
from dopamine_lm.errors import warn

MODULES = {
    *(
        f"jax.agents.{name}.{name}_agent"
        for name in ("dqn", "rainbow", "full_rainbow", "quantile", "implicit_quantile")
    ),
    *(f"jax.replay_memory.{name}" for name in ("replay_buffer", "samplers", "accumulator", "elements")),
    *(f"labs.atari_100k.{name}" for name in ("atari_100k_rainbow_agent", "atari_100k_runner", "eval_run_experiment")),
    *("jax.networks", "jax.losses", "labs.environments.minatar.minatar_env"),
}

_MINATAR_CHANNELS = {"asterix": 4, "breakout": 4, "freeway": 7, "seaquest": 10, "space_invaders": 6}
_BOARDS = {f"minatar_env.{game.upper()}_SHAPE": (10, 10, channels) for game, channels in _MINATAR_CHANNELS.items()}
CONSTANTS: dict[str, Any] = {
    **_BOARDS,
    "minatar_env.DTYPE": "float",
    **{f"jax_networks.{task}_OBSERVATION_DTYPE": "float" for task in tf_names.OBSERVATION_SIZES},
    **{f"jax_networks.{task}_MIN_VALS": tuple(low for low, _ in bounds) for task, bounds in tf_names.BOUNDS.items()},
    **{f"jax_networks.{task}_MAX_VALS": tuple(high for _, high in bounds) for task, bounds in tf_names.BOUNDS.items()},
}


def _on_boards(variance: float | None) -> dict[str, Any]:
    return convolutional(variance) | {"NatureCNN.convolutions": ((16, 3, 1),), "QHead.hidden_sizes": ()}


CLASSIC_NETWORKS = ("ClassicControlDQNNetwork", "ClassicControlRainbowNetwork")
NETWORKS = {
    **{name: tf_names.NETWORKS[name] for name in ("NatureDQNNetwork", "RainbowNetwork", "ImplicitQuantileNetwork")},
    "QuantileNetwork": convolutional(3**-0.5),
    "FullRainbowNetwork": convolutional(None) | {"QHead.shared_sizes": (512,), "QHead.hidden_sizes": ()},
    "MinatarDQNNetwork": _on_boards(None),
    "MinatarRainbowNetwork": _on_boards(None),
    "MinatarQuantileNetwork": _on_boards(3**-0.5),
}


def _classic_network(name: str, _: Any, last: Lookup) -> dict[str, Any]:
    lows = last(f"{name}.min_vals") or ()
    highs = last(f"{name}.max_vals") or ()
    if len(lows) != len(highs):
        raise Refused("min_vals and max_vals must have the same length.")
    hidden_units = last(f"{name}.hidden_units", default=512)
    num_layers = last(f"{name}.num_layers", default=2)
    bounds = zip(lows, highs, strict=True)
    return dense(*bounds) | {"MLP.hidden_sizes": (hidden_units,) * num_layers}


def _network(reference: Any, last: Lookup) -> dict[str, Any]:
    name = bare_name(reference)
    if name in NETWORKS:
        return NETWORKS[name]
    if name in CLASSIC_NETWORKS:
        return _classic_network(name, None, last)
    raise Refused(f"We have: {', '.join([*NETWORKS, *CLASSIC_NETWORKS])}.")


def bare_name(reference: Any) -> str:
    name = str(getattr(reference, "name", reference))
    return name.rpartition(".")[2]


# AdamW without decay is Optax's Adam, which adds epsilon after the bias correction.
_OPTIMIZERS = {"adam": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}
_ADAM = {"learning_rate": "learning_rate", "beta1": "beta_1", "beta2": "beta_2", "eps": "epsilon"}
_OPTIMIZER_PARAMETERS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "RMSprop": {"learning_rate": "learning_rate", "beta2": "rho", "eps": "epsilon", "centered": "centered"},
    "SGD": {"learning_rate": "learning_rate"},
}
_OPTIMIZER_DEFAULTS = {"learning_rate": 6.25e-5, "beta1": 0.9, "beta2": 0.999, "eps": 1.5e-4, "centered": False}


def _optimizer_setting(parameter: str, value: Any, last: Lookup) -> dict[str, Any]:
    settings = [f"{agent}.optimizer" for agent in ("DQNAgent", *AGENTS)]
    chosen = bare_name(last(*settings, default="adam"))
    optimizer = _OPTIMIZERS.get(chosen, chosen)
    if optimizer not in _OPTIMIZER_PARAMETERS:
        raise Refused(f"The optimizer is {chosen}, and we have: {', '.join(_OPTIMIZERS)}.")
    if name := _OPTIMIZER_PARAMETERS[optimizer].get(parameter):
        return {f"{optimizer}.{name}": value}
    warn(f"create_optimizer.{parameter} has no effect: {chosen} does not read it.")
    return {}


def _is_distributional(value: Any, last: Lookup) -> dict[str, Any]:
    if not value and last("JaxFullRainbowAgent.num_atoms", default=51) != 1:
        raise Refused("Dopamine would add up num_atoms outputs for each Q-value. Set num_atoms = 1.")
    return {"QHead.distribution": ours("Categorical") if value else None}


def _atom_count(count: Any, last: Lookup) -> dict[str, Any]:
    return {"Categorical.num_atoms": count} if last("JaxFullRainbowAgent.distributional", default=True) else {}


def _minatar_game(game: Any, _: Lookup) -> dict[str, Any]:
    if not isinstance(game, str) or game not in _MINATAR_CHANNELS:
        raise Refused(f"MinAtar has: {', '.join(_MINATAR_CHANNELS)}.")
    return {"create_environment.name": f"MinAtar/{game.title().replace('_', '')}-v0"}  # v0 has all six actions


def _priority_exponent(exponent: Any, _: Lookup) -> dict[str, Any]:
    if not isinstance(exponent, int | float):
        raise Refused("It must be a number.")
    return {"PrioritizedSampler.priority_exponent": exponent / 2}  # it is applied to the square root of the loss


_SQUARED = {"QLearningLoss.huber_delta": None, "QLearningLoss.scale": 2.0}
_HUBER = {"QLearningLoss.huber_delta": 1.0, "QLearningLoss.scale": 1.0}
_MSE_LOSS = Derived(lambda is_squared, _: _SQUARED if is_squared else _HUBER)
_TF_RAINBOW = tf_names.PARTS["RainbowAgent"]
_ATOMS = {name: _TF_RAINBOW[name] for name in ("num_atoms", "vmin", "vmax")}
_EVERY_AGENT = {"network": Derived(_network), "seed": "Runner.seed"}
_AGENT = {
    **{name: _TF_RAINBOW[name] for name in (*tf_names.SAME_IN_AGENT, "observation_dtype", "allow_partial_reload")},
    **_EVERY_AGENT,
    "observation_shape": Ignored(
        "shapes come from the environment", (*_TF_RAINBOW["observation_shape"].harmless, *_BOARDS.values())
    ),
    "epsilon_fn": BY_CONTEXT,
    "optimizer": OneOf({name: {"DQNAgent.optimizer": ours(optimizer)} for name, optimizer in _OPTIMIZERS.items()}),
    "summary_writing_frequency": LOGGING,
    "use_new_replay_buffer": Ignored("there is one replay", (False, True)),
}
_SAMPLING = {"replay_scheme": _TF_RAINBOW["replay_scheme"]}
AGENTS: dict[str, dict[str, Any]] = {
    "JaxDQNAgent": {
        **_AGENT,
        "loss_type": OneOf({"mse": _SQUARED, "huber": _HUBER}),
        "eval_mode": Fixed(False),
        "preprocess_fn": Fixed(None),
        "collector_allowlist": LOGGING,
    },
    "JaxRainbowAgent": {**_AGENT, **_ATOMS, **_SAMPLING},
    "JaxQuantileAgent": {
        **_AGENT,
        **_SAMPLING,
        "num_atoms": "Quantiles.num_quantiles",
        # Dopamine does not divide this agent's loss by kappa.
        "kappa": Derived(lambda kappa, _: {"QLearningLoss.huber_delta": kappa, "QLearningLoss.scale": kappa}),
    },
    "JaxImplicitQuantileAgent": {
        **tf_names.PARTS["ImplicitQuantileAgent"],
        **_AGENT,
        "replay_scheme": Ignored("Dopamine's IQN always samples uniformly", ("uniform",)),
    },
    "JaxFullRainbowAgent": {
        **_EVERY_AGENT,
        **_ATOMS,
        **_SAMPLING,
        "num_atoms": Derived(_atom_count),
        "noisy": "QHead.noisy",
        "dueling": "QHead.dueling",
        "double_dqn": "QLearningLoss.double",
        "distributional": Derived(_is_distributional),
        "mse_loss": _MSE_LOSS,
        "num_updates_per_train_step": "DQNAgent.updates_per_period",
        "epsilon_fn": BY_CONTEXT,
        "preprocess_fn": Fixed(None),
    },
    "Atari100kRainbowAgent": {
        **_EVERY_AGENT,
        "data_augmentation": Derived(
            lambda is_on, _: {"DQNAgent.augmentation": ours("RandomShift") if is_on else None}
        ),
        "mse_loss": _MSE_LOSS,
    },
}
OLD_BUFFERS = ("OutOfGraphReplayBuffer", "OutOfGraphPrioritizedReplayBuffer")
_EVALUATION = {"num_eval_episodes": "Runner.evaluation_episodes", "max_noops": BY_CONTEXT}
RUNNERS = {
    "MaxEpisodeEvalRunner": _EVALUATION,
    "DataEfficientAtariRunner": {
        **_EVALUATION,
        "game_name": "create_environment.name",
        "num_train_envs": Fixed(1),
        "num_eval_envs": Ignored("evaluation has Runner.num_envs lanes"),
    },
}
PARTS: dict[str, dict[str, Any]] = {
    **AGENTS,
    **RUNNERS,
    **{name: {each: f"DQNAgent.{each}" for each in ("replay_capacity", "batch_size")} for name in OLD_BUFFERS},
    "ReplayBuffer": {
        "max_capacity": "DQNAgent.replay_capacity",
        "batch_size": "DQNAgent.batch_size",
        "compress": Ignored("images are always compressed", (True,)),
        "checkpoint_duration": Ignored("two checkpoints are kept"),
    },
    "PrioritizedSamplingDistribution": {
        "max_capacity": Derived(lambda *_: {}),  # the size of its tree, which ours takes from replay
        "priority_exponent": Derived(_priority_exponent),
    },
    "create_optimizer": {
        **{name: Derived(functools.partial(_optimizer_setting, name)) for name in _OPTIMIZER_DEFAULTS},
        "anneal_learning_rate": Fixed(False),
    },
    "create_minatar_env": {"game_name": Derived(_minatar_game), "sticky_actions": Fixed(False)},
    **{
        name: dict.fromkeys(
            ("min_vals", "max_vals", "num_layers", "hidden_units"), Derived(functools.partial(_classic_network, name))
        )
        for name in CLASSIC_NETWORKS
    },
}

# For each agent_name, the parts that Dopamine builds. The Atari 100k files name no agent: their script does.
ATARI_100K = "atari_100k"
_PRIORITIZED = {"ReplayBuffer", "PrioritizedSamplingDistribution", OLD_BUFFERS[1], "create_optimizer"}
_UNIFORM = {"ReplayBuffer", OLD_BUFFERS[0], "create_optimizer"}
AGENT_PARTS = {
    "jax_dqn": {"JaxDQNAgent", *_UNIFORM},
    "jax_rainbow": {"JaxRainbowAgent", *_PRIORITIZED},
    "jax_quantile": {"JaxQuantileAgent", *_PRIORITIZED},
    "jax_implicit_quantile": {"JaxImplicitQuantileAgent", *_UNIFORM},
    "full_rainbow": {"JaxFullRainbowAgent", "JaxDQNAgent", *_PRIORITIZED},
    ATARI_100K: {"Atari100kRainbowAgent", "JaxFullRainbowAgent", "JaxDQNAgent", *RUNNERS, *_PRIORITIZED},
}
_FULL_RAINBOW = {
    **NETWORKS["FullRainbowNetwork"],
    "QHead.distribution": ours("Categorical"),
    "QHead.dueling": True,
    "QHead.noisy": True,
    "QHead.initial_noise": 0.1,
    "QLearningLoss.double": True,
    "DQNAgent.sampler": ours("PrioritizedSampler"),
}
_AGENT_DEFAULTS = {
    "jax_dqn": NETWORKS["NatureDQNNetwork"] | _SQUARED,
    "jax_rainbow": tf_names.AGENT_DEFAULTS["rainbow"],
    "jax_implicit_quantile": tf_names.AGENT_DEFAULTS["implicit_quantile"],
    "jax_quantile": {
        **NETWORKS["QuantileNetwork"],
        "QHead.distribution": ours("Quantiles"),
        "DQNAgent.sampler": ours("PrioritizedSampler"),
        "PrioritizedSampler.importance_exponent": 0.0,  # Dopamine logs this agent's weights, and never applies them
        "DQNAgent.min_replay_history": 50_000,
        "DQNAgent.target_update_period": 10_000,
        "DQNAgent.epsilon_train": 0.1,
        "DQNAgent.epsilon_eval": 0.05,
        "DQNAgent.epsilon_decay_period": 1_000_000,
    },
    "full_rainbow": _FULL_RAINBOW,
    ATARI_100K: _FULL_RAINBOW | {"Runner.evaluation_steps": None, "Runner.evaluation_episodes": 100},
}


def defaults(agent: str, last: Lookup) -> dict[str, Any]:
    optimizers = {
        f"{optimizer}.{name}": _OPTIMIZER_DEFAULTS[parameter]
        for optimizer in _OPTIMIZERS.values()
        for parameter, name in _OPTIMIZER_PARAMETERS[optimizer].items()
    }
    adam = {"DQNAgent.optimizer": ours("AdamW"), "AdamW.weight_decay": 0.0}
    greedy = {"DQNAgent.epsilon_start": 0.0, "DQNAgent.epsilon_train": 0.0} if _is_noisy(agent, last) else {}
    return tf_names.PROTOCOL | optimizers | adam | _AGENT_DEFAULTS[agent] | greedy


def why_idle(agent: str, part: str, parameter: str, last: Lookup) -> str | None:
    """Returns why Dopamine would ignore a parameter of one of the agent's parts. An empty reason needs no warning."""
    value = last(f"{part}.{parameter}")
    if part in OLD_BUFFERS:
        newer = last(f"ReplayBuffer.{parameter.replace('replay_', 'max_')}")
        if newer is None:
            return None
        return "" if newer == value else "Dopamine now reads ReplayBuffer's"
    if part in CLASSIC_NETWORKS:
        network = last(*(f"{name}.network" for name in AGENTS))
        if bare_name(network) != part:
            return "the agent has another network"
    if agent == ATARI_100K and parameter == "evaluation_steps":
        return "Atari 100k evaluates num_eval_episodes episodes"
    if "JaxFullRainbowAgent" not in AGENT_PARTS[agent]:
        return None
    overridden: dict[str, tuple[str, ...]] = {"JaxDQNAgent": ("network", "epsilon_fn", "seed", "loss_type")}
    if agent == ATARI_100K:
        overridden["JaxFullRainbowAgent"] = ("network", "seed", "mse_loss")
    if parameter in overridden.get(part, ()):
        return f"Dopamine's {agent!r} agent does not read it"
    if _is_noisy(agent, last) and parameter in ("epsilon_fn", "epsilon_train", "epsilon_decay_period"):
        return "with noisy layers, Dopamine's agent trains with an epsilon of 0"
    if parameter in ("vmin", "vmax") and not last("JaxFullRainbowAgent.distributional", default=True):
        return "the agent is not distributional"
    return None


def _is_noisy(agent: str, last: Lookup) -> bool:
    return "JaxFullRainbowAgent" in AGENT_PARTS[agent] and bool(last("JaxFullRainbowAgent.noisy", default=True))
