"""Writes a policy on arrays or images as a SavedModel, whose graph takes observations as the environment gives them.

It has only operations that ONNX and LiteRT have too, beside checks that their converters drop.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import tensorflow as tf

from dopamine_lm.core.attention import AttentionTask
from dopamine_lm.core.control import ControlTask
from dopamine_lm.core.recurrent import RecurrentTask
from dopamine_lm.core.task import Task
from dopamine_lm.envs.actions import NumberedActions
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.networks.encoders import flattened
from dopamine_lm.networks.q_network import Outputs
from dopamine_lm.networks.recurrent import EPISODE_START, FIRST_ACTION
from dopamine_lm.stored.graph_inputs import category_tables, converted, signature
from dopamine_lm.utils.output_files import written_whole


def export_saved_model(task: Task, output: Path) -> None:
    if not isinstance(task, ControlTask) or task.caches:
        raise UserError(
            "This agent reads text, and a SavedModel cannot hold its tokenizer. `dopamine-lm serve --no_train` "
            "lets any program use it."
        )
    graph = _Graph(task)
    module: Any = tf.Module()
    module.tables = list(graph.tables.values())
    module.initial_state = tf.function(lambda: tf.constant(graph.episode.initial), input_signature=[], autograph=False)
    module.act, module.act_masked = graph.traced(graph.on_one, is_batch=False)
    try:
        module.act_batch, module.act_batch_masked = graph.traced(graph.on_batch, is_batch=True)
    except (TypeError, ValueError):  # a user's layer needs to know the batch's size
        module.act_batch, module.act_batch_masked = graph.traced(graph.on_each, is_batch=True)
    module.weights = list(module.act.get_concrete_function().variables)
    signatures = {
        name: _as_signature(getattr(module, name)) for name in ("act_masked", "act_batch", "act_batch_masked")
    }
    signatures |= {"serving_default": _as_signature(module.act), "initial_state": module.initial_state}
    with written_whole(output) as folder:
        tf.saved_model.save(module, str(folder), signatures)


class _Graph:
    """The policy's operations, from observations to the environment's actions."""

    def __init__(self, task: ControlTask) -> None:
        self._task = task
        self._spec = task.spec
        self.episode = _episode_of(task)
        self.tables = category_tables(task.spec.layout)

    def traced(self, act: Callable[..., Outputs], is_batch: bool) -> tuple[Any, Any]:
        """Returns `act` without a mask and with one. A batch has a state only if the policy remembers something."""
        batch = [None] if is_batch else []
        observation = signature(self._spec, is_batch)
        state = tf.TensorSpec([*batch, len(self.episode.initial)], tf.float32, "state")
        mask = tf.TensorSpec([*batch, self._spec.num_actions], tf.bool, "action_mask")
        if is_batch and not self.episode.remembers:
            plain = _traced(lambda observation: act(observation), observation)
            masked = _traced(lambda observation, action_mask: act(observation, None, action_mask), observation, mask)
        else:
            plain = _traced(lambda observation, state: act(observation, state), observation, state)
            masked = _traced(act, observation, state, mask)
        return plain, masked

    def on_batch(
        self, observation: Any, state: tf.Tensor | None = None, action_mask: tf.Tensor | None = None
    ) -> Outputs:
        task = self._task
        frames = task.input.encode_tensors(converted(self._spec.layout, observation, self.tables))
        states = self.episode.states(frames, state)
        values = task.network(states)
        q_values = tf.debugging.check_numerics(values.q_values, "The Q-values are not finite")
        masks = [observation[self._spec.mask_key] != 0] if self._spec.mask_key else []
        actions = self._chosen(q_values, masks if action_mask is None else [*masks, action_mask])
        outputs = {"action": _env_actions(self._spec, actions), "q_values": q_values}
        if state is not None:
            outputs["state"] = self.episode.after(states, values, actions) if self.episode.remembers else state
        return outputs

    def on_one(self, observation: Any, state: tf.Tensor | None = None, action_mask: tf.Tensor | None = None) -> Outputs:
        inputs = _given(observation=observation, state=state, action_mask=action_mask)
        outputs = self.on_batch(**tf.nest.map_structure(lambda each: tf.expand_dims(each, 0), inputs))
        return {name: tf.gather(output, 0) for name, output in outputs.items()}

    def on_each(
        self, observation: Any, state: tf.Tensor | None = None, action_mask: tf.Tensor | None = None
    ) -> Outputs:
        inputs = _given(observation=observation, state=state, action_mask=action_mask)
        dtypes = {"action": _env_actions(self._spec, 0).dtype, "q_values": tf.float32}
        if state is not None:
            dtypes["state"] = tf.float32
        return tf.map_fn(lambda each: self.on_one(**each), inputs, fn_output_signature=dtypes)

    def _chosen(self, q_values: tf.Tensor, masks: list[tf.Tensor]) -> tf.Tensor:
        scores = q_values
        if temperature := self._task.settings.temperature:
            uniform = tf.maximum(tf.random.uniform(tf.shape(q_values)), 1e-20)
            scores -= temperature * tf.math.log(-tf.math.log(uniform))
        if masks:
            allowed = functools.reduce(tf.logical_and, masks)
            tf.debugging.Assert(tf.reduce_all(tf.reduce_any(allowed, axis=1)), ["The mask allows no action."])
            scores = tf.where(allowed, scores, tf.float32.min)
        return tf.argmax(scores, axis=1)


class _Stacked:
    """The episode's state is its last frames, flattened into one float vector."""

    def __init__(self, task: Any) -> None:
        self._kept = tf.nest.map_structure(lambda stack: stack[0, 1:], task.example_states())
        self._sizes = [each.size for each in tf.nest.flatten(self._kept)]
        self.remembers = any(self._sizes)
        self.initial = np.zeros(sum(self._sizes) or 1, np.float32)  # ONNX and LiteRT cannot take an empty tensor

    def states(self, frames: Any, state: tf.Tensor) -> Any:
        def stacked(blank: np.ndarray, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            return tf.concat([tf.cast(tf.reshape(old, [-1, *blank.shape]), blank.dtype), new], axis=1)

        newest = _as_stacks_of_one(frames)
        if not any(self._sizes):
            return newest
        parts = tf.nest.pack_sequence_as(self._kept, tf.split(state, self._sizes, axis=1))
        return tf.nest.map_structure(stacked, self._kept, parts, newest)

    def after(self, states: Any, values: Any, actions: tf.Tensor) -> tf.Tensor:
        # Flat first, because tf2onnx moves a transposition through a slice wrongly.
        stacks = [flattened(tf.cast(each, tf.float32)) for each in tf.nest.flatten(states)]
        kept = [stack[:, -size:] for stack, size in zip(stacks, self._sizes, strict=True)]
        return tf.concat(kept, axis=1)


class _StackedWithActions(_Stacked):
    """The episode's state is its last steps, and then the previous action."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.remembers = True
        self.initial = np.append(np.zeros(sum(self._sizes)), EPISODE_START).astype(np.float32)

    def states(self, frames: Any, state: tf.Tensor) -> Any:
        step = {"observation": frames, "previous_action": tf.cast(state[:, -1], tf.int32)}
        return super().states(step, state[:, :-1])

    def after(self, states: Any, values: Any, actions: tf.Tensor) -> tf.Tensor:
        steps = [super().after(states, values, actions)] if any(self._sizes) else []
        return tf.concat([*steps, _as_previous(actions)], axis=1)


class _Recurrent:
    """The episode's state is the hidden state, and then the previous action."""

    remembers = True

    def __init__(self, task: Any) -> None:
        self.initial = np.append(task.new_memory().hidden, EPISODE_START).astype(np.float32)

    def states(self, frames: Any, state: tf.Tensor) -> Any:
        step = {"observation": frames, "hidden": state[:, :-1], "previous_action": tf.cast(state[:, -1], tf.int32)}
        return _as_stacks_of_one(step)

    def after(self, states: Any, values: Any, actions: tf.Tensor) -> tf.Tensor:
        return tf.concat([values.features, _as_previous(actions)], axis=1)


def _traced(function: Callable[..., Outputs], *inputs: Any) -> Any:
    traced = tf.function(function, input_signature=inputs, autograph=False)
    traced.get_concrete_function()
    return traced


def _as_signature(act: Any) -> Any:
    """In ONNX, an output cannot have the name of an input."""

    def renamed(*inputs: Any) -> Outputs:
        return {"next_state" if name == "state" else name: output for name, output in act(*inputs).items()}

    return _traced(renamed, *act.input_signature)


def _given(**inputs: Any) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if value is not None}


def _as_stacks_of_one(frames: Any) -> Any:
    return tf.nest.map_structure(lambda each: tf.expand_dims(each, 1), frames)


def _as_previous(actions: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(tf.cast(FIRST_ACTION + actions, tf.float32), 1)


def _episode_of(task: ControlTask) -> _Stacked | _Recurrent:
    if isinstance(task, RecurrentTask):
        return _Recurrent(task)
    return _StackedWithActions(task) if isinstance(task, AttentionTask) else _Stacked(task)


def _env_actions(spec: EnvSpec, actions: tf.Tensor | int) -> tf.Tensor:
    every = [cast(NumberedActions, spec.actions).to_env(each) for each in range(spec.num_actions)]
    return tf.gather(np.array(every), actions)
