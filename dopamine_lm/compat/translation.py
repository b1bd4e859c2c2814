"""Translates a configuration from Dopamine's gin names into ours, and reports settings that have no counterpart."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from dopamine_lm.compat import jax_names, rules, tf_names, vocabulary
from dopamine_lm.compat.recognition import (
    dopamine_name,
    is_dopamine_import,
    is_dopamines_alone,
    require_known_module,
    without_dopamines_imports,
    without_macros,
)
from dopamine_lm.compat.rules import Derived, Fixed, Ignored, OneOf, Refused, ours
from dopamine_lm.config import state
from dopamine_lm.config.statements import Binding, Import, Origin, Reference, Statement
from dopamine_lm.errors import UserError, did_you_mean, warn

_DEFAULTS = Origin("Dopamine's defaults", implied=True)
_AGENTS = ("DQNAgent", "RainbowAgent", "ImplicitQuantileAgent", *jax_names.AGENTS)
_ATARI_KWARGS = {
    "sticky_actions": ["create_atari_environment"],
    "terminal_on_life_loss": ["AtariPreprocessing"],
    "screen_size": ["AtariPreprocessing"],
    "max_noops": list(jax_names.RUNNERS),
}
# Where a config names no agent, the first of these parts that it binds decides.
_TELLING_PARTS = {
    "ImplicitQuantileAgent": "implicit_quantile",
    "RainbowAgent": "rainbow",
    "Atari100kRainbowAgent": jax_names.ATARI_100K,
    "JaxFullRainbowAgent": "full_rainbow",
    "JaxImplicitQuantileAgent": "jax_implicit_quantile",
    "JaxQuantileAgent": "jax_quantile",
    "JaxRainbowAgent": "jax_rainbow",
    "JaxDQNAgent": "jax_dqn",
}


def in_our_names(given: Sequence[Statement], stored: Sequence[Statement]) -> list[Statement]:
    """Translates the `given` statements, which override the `stored` ones of an existing run."""
    if not any(map(is_dopamines_alone, given)):
        return list(given)
    imports = [statement for statement in given if isinstance(statement, Import)]
    for statement in filter(is_dopamine_import, imports):
        require_known_module(statement)
    bindings = without_macros([statement for statement in given if isinstance(statement, Binding)])
    # Dopamine's defaults apply only to a whole Dopamine config, not to a few of its names added to one of ours.
    has_our_config = any(b.origin.shipped or b.name == "create_environment.name" for b in bindings)
    imports_dopamine = any(statement.module.startswith("dopamine.") for statement in imports)
    is_whole = not stored and (imports_dopamine or not has_our_config)
    dopamine_files = {statement.origin.file for statement in given if is_dopamines_alone(statement)} - {None}
    stored_bindings = [statement for statement in stored if isinstance(statement, Binding)]
    translation = _Translation(bindings, stored_bindings, is_whole, dopamine_files)
    return [*without_dopamines_imports(imports), *translation.result()]


class _Translation:
    """Translates one configuration's bindings, each in the light of the others."""

    def __init__(self, bindings: list[Binding], stored: list[Binding], is_whole: bool, dopamine_files: set[Any]):
        self._stored = stored
        self._is_whole = is_whole
        self._dopamine_files = dopamine_files
        self._bindings = [self._unqualified(binding) for binding in bindings]
        self._agent = self._agent_name() if is_whole else None
        environment = self._last(["Runner", "TrainRunner"], "create_environment_fn")
        self._environment = _referred_to(environment) or "create_atari_environment"
        self._in_force = self._bindings
        self._idle = {id(binding): self._why_idle(binding) for binding in self._bindings}
        self._in_force = [binding for binding in self._bindings if self._idle[id(binding)] is None]
        self._has_optimizer = any(binding.parameter == "optimizer" for binding in self._in_force)

    def result(self) -> list[Binding]:
        translated = list(self._implied())
        for binding in self._bindings:
            reason = self._why_optimizer_is_idle(binding) or self._idle.get(id(binding))
            if reason:
                _warn_ignored(binding, reason)
            elif reason is None:
                translated += self._translated(binding)
        # Gin files often keep one scope for each of several agents.
        in_force = {binding.name: binding for binding in translated}.values()
        idle_scopes = _scopes_in(self._bindings) - _scopes_in(in_force)
        for binding in translated:
            if binding.scope in idle_scopes:
                _warn_ignored(binding, "this run's agent does not use that scope")
        return [binding for binding in translated if binding.scope not in idle_scopes]

    def _implied(self) -> Iterable[Binding]:
        uses_tf1 = any(_referred_to(binding.value) in tf_names.OPTIMIZERS for binding in self._bindings)
        defaults: dict[str, Any] = {}
        if self._agent in tf_names.AGENT_PARTS or (uses_tf1 and not self._stored):
            defaults |= tf_names.TF1_OPTIMIZER_DEFAULTS
        if self._agent in jax_names.AGENT_PARTS:
            defaults |= jax_names.defaults(self._agent, self._lookup)
        elif self._agent:
            defaults |= tf_names.AGENT_DEFAULTS[self._agent]
            if not self._has_optimizer:
                defaults |= tf_names.DQN_OPTIMIZER if self._agent == "dqn" else tf_names.RAINBOW_OPTIMIZER
        if self._agent and self._environment == "create_gym_environment":
            # Dopamine removes Gymnasium's time limit, which leaves Runner.max_steps_per_episode.
            defaults["create_environment.kwargs"] = {"max_episode_steps": -1}
        elif self._agent == jax_names.ATARI_100K:
            defaults["create_environment.kwargs"] = self._atari_kwargs("")
        return _as_bindings(defaults, "", _DEFAULTS)

    def _why_idle(self, binding: Binding) -> str | None:
        """Returns the reason why Dopamine would ignore a binding, or None. An empty reason needs no warning."""
        part = binding.part
        parameter = binding.parameter
        if not self._agent or parameter not in vocabulary.PARTS.get(part, ()):
            return None
        read = vocabulary.ENVIRONMENTS.get(self._environment, ())
        if part not in read and any(part in parts for parts in vocabulary.ENVIRONMENTS.values()):
            return "Runner.create_environment_fn makes another kind of environment"
        if part == "DQNAgent" and binding.origin.file not in self._dopamine_files:
            return None  # outside Dopamine's files, DQNAgent is our name for every kind of agent
        is_agents = any(part in parts for parts in vocabulary.AGENT_PARTS.values())
        if is_agents and part not in vocabulary.AGENT_PARTS[self._agent]:
            return f"Dopamine's {self._agent!r} agent does not read it"
        if self._agent in jax_names.AGENT_PARTS:
            return jax_names.why_idle(self._agent, part, parameter, self._lookup)
        if self._agent == "implicit_quantile" and part == "RainbowAgent":
            if parameter == "network":
                return "Dopamine's 'implicit_quantile' agent does not read it"
            if parameter == "replay_scheme" and binding.value == "prioritized":
                return "Dopamine's IQN never sets a priority. Bind DQNAgent.sampler = @PrioritizedSampler for that"
        return None

    def _why_optimizer_is_idle(self, binding: Binding) -> str | None:
        is_idle = self._is_whole and binding.part in tf_names.OPTIMIZERS and not self._has_optimizer
        return "the agent's `optimizer` is not bound, so it has Dopamine's default one" if is_idle else None

    def _translated(self, binding: Binding) -> list[Binding]:
        rule = vocabulary.PARTS.get(binding.part, {}).get(binding.parameter)
        if rule is None:  # the parameter is ours or the user's, and needs no translation
            if self._is_whole and binding.name == "Runner.evaluation_episodes":
                return [binding, *_as_bindings({"Runner.evaluation_steps": None}, "", _DEFAULTS)]
            return [binding]
        origin = binding.origin
        if rule != f"{binding.part}.{binding.parameter}":
            origin = dataclasses.replace(origin, label=f"{origin.label}, as {binding.name}")
        return _as_bindings(self._meaning(binding, rule), binding.scope, origin)

    def _meaning(self, binding: Binding, rule: Any) -> dict[str, Any]:
        match rule:
            case str():
                return {rule: binding.value}
            case OneOf(options):
                return options[_one_of(binding, options)]
            case Derived(function):
                try:
                    return function(binding.value, self._lookup)
                except (Refused, TypeError) as error:
                    _refuse(binding, str(error))
            case Fixed(value) if binding.value != value:
                _refuse(binding, f"It is always {value!r} here.")
            case Ignored(reason, harmless) if binding.value not in harmless:
                _warn_ignored(binding, reason)
            case rules.BY_CONTEXT:
                return self._meaning_by_context(binding)
        return {}

    def _meaning_by_context(self, binding: Binding) -> dict[str, Any]:
        match binding.parameter:
            case "optimizer":
                return {"DQNAgent.optimizer": _renamed(binding, tf_names.OPTIMIZERS)}
            case "create_environment_fn":
                factories = dict.fromkeys(vocabulary.ENVIRONMENTS, "create_environment")
                return {"Runner.create_environment_fn": _renamed(binding, factories)}
            case "epsilon_fn":
                is_constant = _one_of(binding, vocabulary.EPSILON_FUNCTIONS) == "identity_epsilon"
                unbound = 0.1 if self._agent == "jax_quantile" else 0.01
                settings = [f"{agent}.epsilon_train" for agent in _AGENTS]
                final = self._lookup(*settings, default=unbound)
                return {"DQNAgent.epsilon_start": final if is_constant else 1.0}
            case name if name in _ATARI_KWARGS:
                return {"create_environment.kwargs": self._atari_kwargs(binding.scope)}
            case "environment_name" | "version":
                return {"create_environment.name": self._gym_id(binding)}
            case "tf_device" if not _is_where_tensorflow_computes(binding.value):
                _warn_ignored(
                    binding, "TensorFlow uses its first GPU, if any. CUDA_VISIBLE_DEVICES chooses or hides it"
                )
            case "agent_name" if not self._is_whole:
                _refuse(binding, "This run has a config of ours, which chooses the agent: see `dopamine-lm configs`.")
        return {}

    def _atari_kwargs(self, scope: str) -> dict[str, Any]:
        kwargs = {"noop_max": 30} if self._agent == jax_names.ATARI_100K else {}
        kwargs |= self._last(["create_environment"], "kwargs", scope) or {}
        for name, parts in _ATARI_KWARGS.items():
            setting = self._last(parts, name, scope)
            if setting is not None:
                kwargs[name.replace("max_noops", "noop_max")] = setting
        return kwargs

    def _gym_id(self, binding: Binding) -> str:
        name = self._last([binding.part], "environment_name", binding.scope)
        version = self._last([binding.part], "version", binding.scope)
        if name is None:
            _refuse(binding, "Bind create_gym_environment.environment_name too.")
        if name == "LunarLander" and version == "v2":
            if binding.parameter == "version":
                warn("Gymnasium has retired LunarLander-v2, so this run uses LunarLander-v3.")
            version = "v3"
        return f"{name}-{version or 'v0'}"

    def _agent_name(self) -> str:
        chosen = [binding for binding in self._bindings if binding.name == "create_agent.agent_name"]
        if chosen:
            agent_names = [name for name in vocabulary.AGENT_PARTS if name != jax_names.ATARI_100K]
            return _one_of(chosen[-1], agent_names)
        bound = {binding.part for binding in self._bindings}
        for part, agent in _TELLING_PARTS.items():
            if part in bound:
                return agent
        return "dqn"

    def _lookup(self, *names: str, default: Any = None) -> Any:
        values = [binding.value for binding in (*self._stored, *self._in_force) if binding.name in names]
        return values[-1] if values else default

    def _last(self, parts: Iterable[str], parameter: str, scope: str = "") -> Any:
        """Returns a parameter's last bound value in `scope`, or else its last unscoped one, or else None."""
        matches = [b for b in (*self._stored, *self._bindings) if b.part in parts and b.parameter == parameter]
        for level in (scope, ""):
            values = [binding.value for binding in matches if binding.scope == level]
            if values:
                return values[-1]
        return None

    @staticmethod
    def _unqualified(binding: Binding) -> Binding:
        part = dopamine_name(binding.part) if binding.parameter else None
        if part is None:
            is_hidden = binding.part in vocabulary.PARTS  # a user's configurable shadows Dopamine's name
            selectors = state.registry.matching_selectors(binding.part) if is_hidden else []
            return dataclasses.replace(binding, part=selectors[0]) if len(selectors) == 1 else binding
        if part not in vocabulary.PARTS:
            _refuse(binding, f"We have no counterpart of {part}.{did_you_mean(part, vocabulary.PARTS)}")
        if part not in tf_names.SHARED_PARTS and binding.parameter not in vocabulary.PARTS[part]:
            known = vocabulary.PARTS[part]
            advice = did_you_mean(binding.parameter, known) or f" It has: {', '.join(known)}."
            _refuse(binding, advice.strip())
        return dataclasses.replace(binding, part=part)


def _as_bindings(values: dict[str, Any], scope: str, origin: Origin) -> list[Binding]:
    bindings = []
    for name, value in values.items():
        part, parameter = name.split(".")
        bindings.append(Binding(scope, part, parameter, value, origin))
    return bindings


def _referred_to(value: Any) -> str | None:
    return dopamine_name(value.name) if isinstance(value, Reference) else None


def _one_of(binding: Binding, options: Iterable[str]) -> str:
    choice = _referred_to(binding.value) or binding.value
    if not isinstance(choice, str) or choice not in options:
        known = ", ".join(options)
        _refuse(binding, f"We have: {known}. docs/reference/agents.md shows how to write parts of your own.")
    return choice


def _renamed(binding: Binding, names: dict[str, str]) -> Any:
    """Translates a reference to a Dopamine configurable, keeping its scope. Other values are returned unchanged."""
    if _referred_to(binding.value) is None:
        return binding.value
    scope, slash, _ = binding.value.name.rpartition("/")
    our_name = names[_one_of(binding, names)]
    return ours(f"{scope}{slash}{our_name}")


def _scopes_in(bindings: Iterable[Binding]) -> set[str]:
    references = [binding.value for binding in bindings if isinstance(binding.value, Reference)]
    scopes = {reference.name.rpartition("/")[0] for reference in references}
    return scopes - {""}


def _is_where_tensorflow_computes(device: Any) -> bool:
    import tensorflow as tf

    device = str(device).lower()
    # Dopamine falls back from '/gpu:0' to the CPU, as TensorFlow 2 does by itself.
    return device.endswith("gpu:0") or ("cpu" in device and not tf.config.get_visible_devices("GPU"))


def _warn_ignored(binding: Binding, reason: str) -> None:
    warn(f"{binding.name} (in {binding.origin.label}) has no effect: {reason}.")


def _refuse(binding: Binding, advice: str) -> NoReturn:
    value = f"@{binding.value.name}" if isinstance(binding.value, Reference) else repr(binding.value)
    raise UserError(f"In {binding.origin.label}: we cannot honour {binding.name} = {value}. {advice}")
