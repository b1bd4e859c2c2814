"""Writes a policy on arrays or images as a SavedModel, whose graph takes observations as the environment gives them."""

from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorflow as tf

from dopamine_lm.core.attention import AttentionTask
from dopamine_lm.core.control import ControlTask
from dopamine_lm.core.recurrent import RecurrentTask
from dopamine_lm.core.task import Task
from dopamine_lm.envs.actions import NumberedActions
from dopamine_lm.envs.observations import Layout
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.networks.recurrent import EPISODE_START, FIRST_ACTION
from dopamine_lm.utils.output_files import written_whole


def export_saved_model(task: Task, output: Path) -> None:
    if not isinstance(task, ControlTask) or task.caches:
        raise UserError(
            "This agent reads text, and a SavedModel cannot hold its tokenizer. `dopamine-lm serve --no_train` "
            "lets any program use it."
        )
    spec = task.spec
    temperature = task.settings.temperature
    episode = _episode_of(task)

    def act_masked(observation: Any, state: tf.Tensor, action_mask: tf.Tensor) -> dict[str, tf.Tensor]:
        if spec.mask_key:
            action_mask &= observation[spec.mask_key] != 0
        states = episode.states(task.input.encode_tensors(_converted(spec.layout, observation)), state)
        values = task.network(states)
        q_values = tf.debugging.check_numerics(values.q_values[0], "The Q-values are not finite")
        tf.debugging.Assert(tf.reduce_any(action_mask), ["The mask allows no action."])
        noise = -tf.math.log(-tf.math.log(tf.random.uniform(q_values.shape, 1e-20))) if temperature else 0.0
        action = tf.argmax(tf.where(action_mask, q_values + temperature * noise, -np.inf))
        after = episode.after(states, values, action)
        return {"action": _env_action(spec, action), "q_values": q_values, "state": after}

    def act(observation: Any, state: tf.Tensor) -> dict[str, tf.Tensor]:
        return act_masked(observation, state, tf.ones(spec.num_actions, tf.bool))

    observation = _signature(spec.layout, "observation")
    if spec.mask_key:
        observation[spec.mask_key] = tf.TensorSpec([spec.num_actions], tf.float32, f"observation_{spec.mask_key}")
    inputs = [observation, tf.TensorSpec(episode.initial.shape, tf.float32, "state")]
    mask = tf.TensorSpec([spec.num_actions], tf.bool, "action_mask")
    module: Any = tf.Module()
    module.initial_state = tf.function(lambda: tf.constant(episode.initial), input_signature=[], autograph=False)
    module.act = tf.function(act, input_signature=inputs, autograph=False)
    module.act_masked = tf.function(act_masked, input_signature=[*inputs, mask], autograph=False)
    module.weights = list(module.act.get_concrete_function().variables)
    signatures = {"serving_default": module.act, "act_masked": module.act_masked, "initial_state": module.initial_state}
    with written_whole(output) as folder:
        tf.saved_model.save(module, str(folder), signatures)


class _Stacked:
    """The episode's state is its last frames, flattened into one float vector."""

    def __init__(self, task: Any) -> None:
        self._kept = tf.nest.map_structure(lambda stack: stack[0, 1:], task.example_states())
        self._sizes = [each.size for each in tf.nest.flatten(self._kept)]
        self.initial = np.zeros(sum(self._sizes), np.float32)

    def states(self, frame: Any, state: tf.Tensor) -> Any:
        def stacked(blank: np.ndarray, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            return tf.concat([tf.cast(tf.reshape(old, blank.shape), blank.dtype), new[None]], axis=0)[None]

        parts = tf.nest.pack_sequence_as(self._kept, tf.split(state, self._sizes))
        return tf.nest.map_structure(stacked, self._kept, parts, frame)

    def after(self, states: Any, values: Any, action: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.cast(tf.reshape(each[0, 1:], [-1]), tf.float32) for each in tf.nest.flatten(states)], 0)


class _StackedWithActions(_Stacked):
    """The episode's state is its last steps, and then the previous action."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.initial = np.append(self.initial, np.float32(EPISODE_START))

    def states(self, frame: Any, state: tf.Tensor) -> Any:
        step = {"observation": frame, "previous_action": tf.cast(state[-1], tf.int32)}
        return super().states(step, state[:-1])

    def after(self, states: Any, values: Any, action: tf.Tensor) -> tf.Tensor:
        return tf.concat([super().after(states, values, action), [tf.cast(FIRST_ACTION + action, tf.float32)]], axis=0)


class _Recurrent:
    """The episode's state is the hidden state, and then the previous action."""

    def __init__(self, task: Any) -> None:
        self.initial = np.append(task.new_memory().hidden, EPISODE_START).astype(np.float32)

    def states(self, frame: Any, state: tf.Tensor) -> Any:
        step = {"observation": frame, "hidden": state[:-1], "previous_action": tf.cast(state[-1], tf.int32)}
        return tf.nest.map_structure(lambda each: each[None, None], step)

    def after(self, states: Any, values: Any, action: tf.Tensor) -> tf.Tensor:
        return tf.concat([values.features[0], [tf.cast(FIRST_ACTION + action, tf.float32)]], axis=0)


def _episode_of(task: ControlTask) -> _Stacked | _Recurrent:
    if isinstance(task, RecurrentTask):
        return _Recurrent(task)
    return _StackedWithActions(task) if isinstance(task, AttentionTask) else _Stacked(task)


def _signature(layout: Layout, name: str) -> Any:
    """A text that reaches here is one that the DictEncoder hides, and is left out."""
    if layout["kind"] == "array":
        return tf.TensorSpec(layout["shape"], layout["dtype"], name)
    if layout["kind"] == "one_hot":
        return tf.TensorSpec(None, tf.int64, name)
    parts = {key: _signature(part, f"{name}_{key}") for key, part in layout["parts"] if part["kind"] != "text"}
    return tuple(parts.values()) if list(parts) == list(range(len(layout["parts"]))) else parts


def _converted(layout: Layout, raw: Any) -> Any:
    """Does in the graph what `checked_observation` does."""
    if layout["kind"] == "array":
        if raw.dtype.is_floating:  # a ReLU may turn NaN into 0
            raw = tf.debugging.check_numerics(raw, "The observation is not finite")
        return tf.reshape(raw, layout["shape"] or [1])
    if layout["kind"] == "one_hot":
        digits = tf.reshape(raw, [len(layout["sizes"])]) - layout["starts"]
        tf.debugging.Assert(tf.reduce_all((digits >= 0) & (digits < layout["sizes"])), ["Outside its space:", raw])
        return tf.concat([tf.one_hot(digits[index], size) for index, size in enumerate(layout["sizes"])], axis=0)
    parts = {key: _converted(part, raw[key]) for key, part in layout["parts"] if part["kind"] != "text"}
    if layout["kind"] == "joined":
        return tf.concat([tf.reshape(each, [-1]) for each in parts.values()], axis=0)
    entries: dict[str, tf.Tensor] = {}
    for key, inner in parts.items():
        entries |= {f"{key}/{name}": each for name, each in inner.items()} if type(inner) is dict else {str(key): inner}
    return entries


def _env_action(spec: EnvSpec, action: tf.Tensor) -> tf.Tensor:
    return tf.gather(
        np.array([cast(NumberedActions, spec.actions).to_env(each) for each in range(spec.num_actions)], np.int64),
        action,
    )
