"""A language model as its own Q-function, tuned through LoRA adapters (Hu et al. 2022).

With π the adapted model and p the reference, Q(s, a) = V(s) + kl_weight * (log π(a|s) - log p(a|s)). Here the
action is a whole turn. B is the batch size, T the count of its tokens, and W the model's width.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import cachetools
import keras
import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import Count, Positive, PositiveCount
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.lm.architectures import LINEAR_LAYERS
from dopamine_lm.lm.causal_model import Weights, positions_of
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.prefix_cache import CachedBlocks, Cuts, states_of
from dopamine_lm.networks.distributions import Values
from dopamine_lm.networks.q_network import Outputs
from dopamine_lm.networks.scaling import Auto, in_units
from dopamine_lm.utils.compiled import reporting_exhaustion
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.writing.lora.store import EncodedTurn, Turn, blank_turn, encoded_batch
from dopamine_lm.writing.reading import Reading, prompt_summary, turn_summary
from dopamine_lm.writing.task import WritingNetwork

SAVED_ADAPTERS = "backbone/adapters/"  # begins their names in a checkpoint
DEFAULT_RANK = 8
_DEFAULT_BLOCKS = 4
_CACHE_BYTES = 2**30


class TurnScores(NamedTuple):
    """A loss finds these in the network's `features`."""

    summary: tf.Tensor  # [B, SUMMARY_PARTS, W]
    advantage: tf.Tensor  # [B], kl_weight * (log π - log p)
    log_policy: tf.Tensor  # [B], log π of the completion
    lengths: tf.Tensor  # [B], of the completions
    tokens: Any = None  # [B, T], the completions, padded on the right
    critic_states: Any = ()  # [B, T, W], before each of those tokens, with a critic. Keras 3.10 cannot pass on a None.
    unit: Any = 1.0  # of rewards. The advantage is in the user's units, and a head puts out reward units.


@configurable("model", "jit_compile", "has_critic")
class Lora(keras.layers.Layer):
    """Adapts every linear layer of the top blocks.

    Args:
        has_critic: whether a second set of adapters learns values, so that they do not disturb the policy's.
        blocks: how many of the top blocks adapt. None is 4, or all of a smaller model. 'third' is no fewer.
        kl_weight: training maximizes the reward minus this times the KL to the reference. 'auto' is 0.01 reward units.
    """

    read_spaces = EnvSpec.for_writing  # so that an agent with this encoder writes a Text space's actions

    def __init__(
        self,
        model: LanguageModel,
        jit_compile: bool,
        has_critic: bool,
        rank: PositiveCount = DEFAULT_RANK,
        blocks: PositiveCount | Literal["all", "third"] | None = None,
        kl_weight: Positive | Auto = "auto",
    ) -> None:
        super().__init__(autocast=False)
        self.backbone: Any = model.backbone
        self.kl_weight = kl_weight
        total = self.backbone.num_layers
        count = count_blocks(blocks, total)
        if count > total:
            raise UserError(f"Lora.blocks is {count}, and {self.backbone.name} has {total}.")
        if rank > self.backbone.width:
            raise UserError(f"Lora.rank is {rank}, and {self.backbone.name} is only {self.backbone.width} wide.")
        self._adapted_blocks = range(total - count, total)
        self._sets = ("adapters", "critic") if has_critic else ("adapters",)
        self._variables_by_name: dict[str, tf.Variable] = {}
        for block in self._adapted_blocks:
            for layer in LINEAR_LAYERS:
                self._adapt(f"{block}/{layer}", rank)
        cuts = Cuts(model.tokenizer)
        self.frozen = CachedBlocks(self.backbone.model, range(total - count), None, cuts, jit_compile)
        self.tops = {
            name: CachedBlocks(self.backbone.model, self._adapted_blocks, self._set(name), cuts, jit_compile)
            for name in (*self._sets, "reference")
        }
        specs = [tf.TensorSpec([1, None, self.backbone.width]), tf.TensorSpec([1, None], tf.int32)]
        self._traced_log_probability = tf.function(self._log_probability, specs, autograph=False)
        self._readings = cachetools.LRUCache[tuple[bytes, int], Reading](
            _CACHE_BYTES, getsizeof=lambda each: each.nbytes
        )

    @property
    def description(self) -> str:
        return self.backbone.name

    @property
    def num_blocks(self) -> int:
        """How many blocks adapt."""
        return len(self._adapted_blocks)

    @property
    def backbone_variables(self) -> dict[str, tf.Variable]:
        return dict(self._variables_by_name)

    @property
    def adapters(self) -> Weights:
        return self._set("adapters")

    @property
    def reference(self) -> Weights:
        """Adapters that never train. They change nothing, unless the run began from another run's."""
        return self._set("reference")

    def start_from(self, adapters: Mapping[str, np.ndarray]) -> None:
        """Makes these adapters both the start and the reference. Those of a lower rank fill the first places."""
        own = self.adapters
        reference = self.reference
        for name, value in adapters.items():
            width_axis = 0 if name.endswith(".a") else 1
            is_same_layer = name in own and own[name].shape[width_axis] == value.shape[width_axis]
            if not is_same_layer or value.size > own[name].shape.num_elements():
                raise UserError("its adapters do not fit. Use their model, and no less of Lora.rank and Lora.blocks")
            filled = own[name].numpy()
            filled[: value.shape[0], : value.shape[1]] = value
            own[name].assign(filled)
            reference[name].assign(filled)

    def encode(self, turn: Turn, shared: int = 0) -> EncodedTurn:
        """Returns what is frozen, with the first `shared` tokens as the opening.

        That depends on this turn alone, down to its last bits, whatever the caches hold.
        """
        reading = self.reading(turn)
        read = turn.tokens[: turn.prompt_length] if turn.reading else turn.tokens  # the text whose chunks were cached
        prompt_states = self.frozen.states(read)[: turn.prompt_length]
        length = len(turn.tokens) - shared
        start = turn.prompt_length - shared
        blank = blank_turn(prompt_states[:shared], length, length - start)
        blank.tokens[:length] = turn.tokens[shared:]
        blank.places[: length - start] = np.arange(start, length)
        blank.states[:start] = prompt_states[shared:]
        blank.states[start : length - 1] = reading.states
        return blank._replace(summary=reading.summary, log_reference=np.array(reading.log_reference, np.float32))

    def reading(self, turn: Turn) -> Reading:
        """Returns what sampling found. A turn that someone else wrote is read now, unless it has been before."""
        if turn.reading:
            return turn.reading
        key = (turn.tokens.tobytes(), turn.prompt_length)
        if key not in self._readings:
            with reporting_exhaustion("Lower TransformerEncoder.max_length."):
                self._readings[key] = self._read(turn)
        return self._readings[key]

    def summary(self, of_prompt: np.ndarray, reply_states: np.ndarray, reply: list[int]) -> np.ndarray:
        embeddings = self.backbone.model.token_embeddings(tf.constant(reply))
        return turn_summary(of_prompt, reply_states, embeddings.numpy())

    def price_of_a_nat(self, unit: Any) -> Any:
        return in_units(self.kl_weight, 0.01, unit)

    def call(self, turns: EncodedTurn, unit: Any = 1.0) -> TurnScores:
        is_written = turns.places != PADDING
        at_places = tf.gather(turns.tokens, tf.maximum(turns.places, 0), batch_dims=1)
        written = tf.where(is_written, at_places, PADDING)
        states = {name: self._states_before_tokens(turns, name) for name in self._sets}
        log_policy = self._log_probability(states["adapters"], written)
        advantage = self.price_of_a_nat(unit) * (log_policy - turns.log_reference)
        lengths = tf.reduce_sum(tf.cast(is_written, tf.float32), axis=1)
        critic_states = states.get("critic", ())
        return TurnScores(
            turns.summary, advantage, log_policy, lengths, written, critic_states, tf.convert_to_tensor(unit)
        )

    def _read(self, turn: Turn) -> Reading:
        start = turn.prompt_length
        reply = turn.tokens[start:]
        below = self.frozen.read([turn.tokens])
        (reference,) = self.tops["reference"].read([turn.tokens], below)
        last_states = states_of(reference)
        before = last_states[start - 1 : -1]
        log_reference = self._traced_log_probability(before[None], reply[None])
        summary = self.summary(prompt_summary(last_states[:start]), before, reply.tolist())
        return Reading(states_of(below[0])[start:-1].copy(), float(log_reference[0]), summary)

    def _states_before_tokens(self, turns: EncodedTurn, name: str) -> tf.Tensor:
        model = self.backbone.model  # its blocks are not compiled one by one, because an update is compiled whole
        adapters = self._set(name)
        shared = turns.opening.shape[1]
        opening = None
        if shared:
            _, opening = model.run(turns.opening[:1], tf.range(shared)[None], None, self._adapted_blocks, adapters)
        positions = tf.where(turns.tokens == PADDING, PADDING, shared + positions_of(turns.tokens))
        before = tf.maximum(turns.places - 1, 0)
        states, _ = model.run(
            turns.states, positions, None, self._adapted_blocks, adapters, places=before, opening=opening
        )
        return model.final_states(states)

    def _log_probability(self, before: tf.Tensor, written: tf.Tensor) -> tf.Tensor:
        """Sums over the [B, T] written tokens. Each is predicted by the hidden state `before` it."""
        logits = self.backbone.model.logits(tf.reshape(before, [-1, self.backbone.width]))
        labels = tf.reshape(tf.maximum(written, 0), [-1])
        surprise = tf.reduce_logsumexp(logits, axis=1) - tf.gather(logits, labels, batch_dims=1)
        is_written = written != PADDING
        surprise = tf.reshape(surprise, tf.shape(written))
        return -tf.reduce_sum(tf.where(is_written, surprise, 0.0), axis=1)

    def _set(self, name: str) -> Weights:
        return _under(f"{name}/", self._variables_by_name)

    def _adapt(self, name: str, rank: int) -> None:
        """Gives a linear layer its two matrices in each set, if the model's family has that layer."""
        kernel = self.backbone.model.weights.get(name)
        if kernel is None:
            return
        outputs, inputs = kernel.shape
        bound = inputs**-0.5  # PEFT's initialization
        initializer = keras.initializers.RandomUniform(-bound, bound)
        self._add(f"{name}.a", initializer((inputs, rank)))
        self._add(f"{name}.b", tf.zeros((rank, outputs)))

    def _add(self, name: str, value: tf.Tensor) -> None:
        for learner in self._sets:
            self._variables_by_name[f"{learner}/{name}"] = tf.Variable(value)
        self._variables_by_name[f"reference/{name}"] = tf.Variable(tf.zeros_like(value), trainable=False)


@configurable("num_actions")
class TurnHead(keras.layers.Layer):
    """Adds the prompt's value V to the advantage. The turn that was written is the state's only action.

    Args:
        hidden_size: of a layer that V reads beside the reference's last hidden state. With 0, V is linear.
    """

    def __init__(self, num_actions: int, hidden_size: Count = 0) -> None:
        super().__init__(autocast=False)
        self.hidden = keras.layers.Dense(hidden_size, "relu", name="hidden") if hidden_size else None
        self.state_value = keras.layers.Dense(num_actions, kernel_initializer="zeros", name="state_value")

    @property
    def named_layers(self) -> list[keras.layers.Layer]:
        """The layers whose weights are saved by name."""
        return [self.hidden, self.state_value] if self.hidden else [self.state_value]

    def call(self, scores: TurnScores) -> Values:
        # At this length, a step of Adam moves V by about the same amount in a model of any width.
        prompt_state = scores.summary[:, 0]
        features = tf.math.l2_normalize(prompt_state, axis=1) * 32 / math.sqrt(prompt_state.shape[1])
        if self.hidden:
            features = tf.concat([features, self.hidden(features)], axis=1)
        value = self.state_value(features)
        q_values = value + scores.advantage[:, None] / scores.unit
        return Values(q_values, state_values=value[:, 0])


class TurnNetwork(WritingNetwork):
    """Its states are whole turns. Replay has their tokens, and what sampling made of them."""

    has_one_shape = False

    def __init__(self, encoder: Callable[[], Lora], head: Callable[[int], keras.layers.Layer], seed: int) -> None:
        super().__init__(encoder, head, num_actions=1, seed=seed)
        self.frozen_stage = functools.partial(encoded_batch, self.encoder.encode, self.encoder.backbone.width)

    def _head_inputs(self, states: EncodedTurn, seed: tf.Tensor | None, training: bool) -> tuple[TurnScores, Outputs]:
        rewards = self.scaling.rewards
        if not rewards.is_applied:
            return self.encoder(states, training=training), {}
        return self.encoder(states, training=training, unit=rewards.tensors()[0]), {}


def count_blocks(blocks: int | str | None, total: int) -> int:
    """Returns how many blocks a value of Lora.blocks stands for."""
    usual = min(total, _DEFAULT_BLOCKS)
    named = {None: usual, "third": max(usual, total // 3), "all": total}
    return blocks if isinstance(blocks, int) else named[blocks]


def saved_adapters(policy: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Picks the adapters out of a checkpoint's weights. A run without Lora has none."""
    return _under(SAVED_ADAPTERS, policy)


def _under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}
