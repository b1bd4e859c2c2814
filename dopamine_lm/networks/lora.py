"""A language model as its own Q-function, tuned through LoRA adapters (Hu et al. 2022).

With π the adapted model and p the reference, Q(s, a) = V(s) + kl_weight * (log π(a|s) - log p(a|s)). Here the
action is a whole turn. B is the batch size and W the model's width.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.lm.architectures import LINEAR_LAYERS
from dopamine_lm.lm.causal_model import Cache, Weights, positions_of
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.networks.distributions import Values
from dopamine_lm.replay.turns import EncodedTurn, Turn, blank_turn
from dopamine_lm.utils.padding import PADDING

_DEFAULT_BLOCKS = 4


class TurnScores(NamedTuple):
    """A loss finds these in the network's `features`."""

    prompt_state: tf.Tensor  # [B, W]
    advantage: tf.Tensor  # [B], kl_weight * (log π - log p)
    log_policy: tf.Tensor  # [B], log π of the completion
    lengths: tf.Tensor  # [B], of the completions


@configurable("model", "jit_compile")
class Lora(keras.layers.Layer):
    """Adapts every linear layer of the top blocks.

    Args:
        blocks: how many of the top blocks adapt. None is 4, or all of a smaller model.
        kl_weight: training maximizes the reward minus this times the KL to the reference.
    """

    def __init__(
        self,
        model: LanguageModel,
        jit_compile: bool,
        rank: PositiveCount = 8,
        blocks: PositiveCount | Literal["all"] | None = None,
        kl_weight: Positive = 0.01,
    ) -> None:
        super().__init__(autocast=False)
        self.backbone: Any = model.backbone
        total, self.kl_weight, self._jit_compile = self.backbone.num_layers, kl_weight, jit_compile
        count = total if isinstance(blocks, str) else blocks or min(total, _DEFAULT_BLOCKS)
        if count > total:
            raise UserError(f"Lora.blocks is {count}, and {self.backbone.name} has {total}.")
        if rank > self.backbone.width:
            raise UserError(f"Lora.rank is {rank}, and {self.backbone.name} is only {self.backbone.width} wide.")
        self._frozen_blocks, self._adapted_blocks = range(total - count), range(total - count, total)
        self._variables_by_name: dict[str, tf.Variable] = {}
        for name in (f"{block}/{layer}" for block in self._adapted_blocks for layer in LINEAR_LAYERS):
            if (kernel := self.backbone.model.weights.get(name)) is not None:
                (inputs, outputs), bound = kernel.shape, kernel.shape[0] ** -0.5  # PEFT's initialization
                self._add(f"{name}.a", keras.initializers.RandomUniform(-bound, bound)((inputs, rank)))
                self._add(f"{name}.b", tf.zeros((rank, outputs)))
        specs = [tf.TensorSpec([1, None], tf.int32)] * 2
        self._encode = tf.function(self._read_reference, specs, autograph=False)

    @property
    def backbone_variables(self) -> dict[str, tf.Variable]:
        return dict(self._variables_by_name)

    @property
    def adapters(self) -> Weights:
        return _under("adapters/", self._variables_by_name)

    @property
    def reference(self) -> Weights:
        """Adapters that never train. They change nothing, unless the run began from another run's."""
        return _under("reference/", self._variables_by_name)

    def start_from(self, adapters: Mapping[str, np.ndarray]) -> None:
        """Makes these adapters both the start and the reference."""
        own, reference = self.adapters, self.reference
        for name, value in adapters.items():
            if name not in own or own[name].shape != value.shape:
                raise UserError("its adapters do not fit. Use the same Lora.rank, and at least as many Lora.blocks")
            own[name].assign(value)
            reference[name].assign(value)

    def run_frozen(
        self, tokens: tf.Tensor, positions: tf.Tensor, cache: Cache | None = None
    ) -> tuple[tf.Tensor, Cache]:
        model = self.backbone.model
        return model.run(model.embed(tokens, positions), positions, cache, self._frozen_blocks, None, self._jit_compile)

    def run_adapted(
        self, states: tf.Tensor, positions: tf.Tensor, adapters: Weights, cache: Cache | None = None
    ) -> tuple[tf.Tensor, Cache]:
        """Returns the last hidden states."""
        model = self.backbone.model
        states, cache = model.run(states, positions, cache, self._adapted_blocks, adapters, self._jit_compile)
        return model.final_states(states), cache

    def encode(self, turn: Turn) -> EncodedTurn:
        """Runs what is frozen. One turn at a time, because in a batch its last bits could depend on the others."""
        length, written = len(turn.tokens), len(turn.tokens) - turn.prompt_length
        blank = blank_turn(self.backbone.width, length, written)
        blank.tokens[:length], blank.places[:written] = turn.tokens, np.arange(turn.prompt_length, length)
        states, last, log_reference = (each.numpy()[0] for each in self._encode(blank.tokens[None], blank.places[None]))
        return blank._replace(
            states=states, prompt_state=last[turn.prompt_length - 1].copy(), log_reference=log_reference
        )

    def call(self, turns: EncodedTurn) -> TurnScores:
        model = self.backbone.model  # its blocks are not compiled one by one, because an update is compiled whole
        states, _ = model.run(turns.states, positions_of(turns.tokens), None, self._adapted_blocks, self.adapters)
        log_policy = self._log_probability(model.final_states(states), turns.tokens, turns.places)
        lengths = tf.reduce_sum(tf.cast(turns.places != PADDING, tf.float32), axis=1)
        return TurnScores(turns.prompt_state, self.kl_weight * (log_policy - turns.log_reference), log_policy, lengths)

    def _read_reference(self, tokens: tf.Tensor, places: tf.Tensor) -> list[tf.Tensor]:
        positions = positions_of(tokens)
        states, _ = self.run_frozen(tokens, positions)
        last, _ = self.run_adapted(states, positions, self.reference)
        return [states, last, self._log_probability(last, tokens, places)]

    def _log_probability(self, last: tf.Tensor, tokens: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """Sums over the tokens at `places`. Each is predicted by the hidden state before it."""
        before = tf.gather(last, tf.maximum(places - 1, 0), batch_dims=1)
        written = tf.maximum(tf.gather(tokens, tf.maximum(places, 0), batch_dims=1), 0)
        logits = self.backbone.model.logits(tf.reshape(before, [-1, self.backbone.width]))
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(written, [-1]), logits)
        return -tf.reduce_sum(tf.where(places != PADDING, tf.reshape(surprise, tf.shape(places)), 0.0), axis=1)

    def _add(self, name: str, value: tf.Tensor) -> None:
        self._variables_by_name[f"adapters/{name}"] = tf.Variable(value)
        self._variables_by_name[f"reference/{name}"] = tf.Variable(tf.zeros_like(value), trainable=False)


@configurable("num_actions")
class TurnHead(keras.layers.Layer):
    """Adds the prompt's value V to the advantage. The turn that was written is the state's only action."""

    def __init__(self, num_actions: int) -> None:
        super().__init__(autocast=False)
        self.state_value = keras.layers.Dense(num_actions, kernel_initializer="zeros", name="state_value")

    def call(self, scores: TurnScores) -> Values:
        # At this length, a step of Adam moves V by about the same amount in a model of any width.
        features = tf.math.l2_normalize(scores.prompt_state, axis=1) * 32 / math.sqrt(scores.prompt_state.shape[1])
        value = self.state_value(features)
        return Values(value + scores.advantage[:, None], state_values=value[:, 0])


def saved_adapters(policy: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Picks the adapters out of a checkpoint's weights. A run without Lora has none."""
    return _under("backbone/adapters/", policy)


def _under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}
