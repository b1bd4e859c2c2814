"""Writes with the adapted model itself, over its whole vocabulary. B is the batch size and V the vocabulary's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.lm.causal_model import Cache, positions_of
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.prefix_cache import CHUNK_LENGTH, Chunk, joined
from dopamine_lm.utils.padding import bucket, close_bucket
from dopamine_lm.writing.decoding import Completion, Decoding, Request
from dopamine_lm.writing.generator import Begun, Generator, padded_prompts, require_finite_logits
from dopamine_lm.writing.lora.network import Lora, TurnNetwork

Names = tuple[str, ...]  # of the sets of adapters that a call needs
Passed = tuple[dict[str, tf.Tensor], list[Cache]]  # each set's newest states; the frozen blocks' cache, then each set's


class LoraGenerator(Generator):
    """The frozen blocks run once for each token. The top ones run once for each set of adapters that is needed.

    Args:
        in_dialogue: whether prompts continue earlier ones. Then only their new ends are read.
    """

    def __init__(self, model: LanguageModel, network: TurnNetwork, decoding: Decoding, in_dialogue: bool) -> None:
        is_transcript = in_dialogue and not model.tokenizer.has_chat_template
        super().__init__(Endings(model.tokenizer, decoding.stop_strings, ends_with_line=is_transcript))
        self._network = network
        self._lora: Lora = network.encoder
        self._top_k = decoding.top_k
        self._in_dialogue = in_dialogue
        self._traced = functools.cache(self._trace)

    def _begin(self, batch: Sequence[Completion], rngs: Sequence[np.random.Generator], request: Request) -> Begun:
        rows = min(request.batch_size, bucket(len(batch), 1))
        uniforms = np.zeros((request.max_new_tokens, rows))
        uniforms[:, : len(batch)] = np.transpose([rng.random(request.max_new_tokens) for rng in rngs])
        names, strength = self._plan(request)
        read_prompts, choose, loop = self._traced(names)
        request.before_step()
        if self._in_dialogue:
            states, caches = self._continue(names, [each.prompt for each in batch], rows, request.max_new_tokens)
        else:
            longest = max(len(each.prompt) for each in batch)
            prompts = padded_prompts(batch, rows, close_bucket(longest))
            states, caches = read_prompts(prompts, close_bucket(request.max_new_tokens))
        first = choose(states, uniforms[0], strength, request.temperature)
        go_on = functools.partial(loop, uniforms, strength, request.temperature)
        tokens = first[0]
        return Begun(rows, go_on, (tokens, caches), first)

    def _keep(self, completion: Completion, records: Sequence[np.ndarray], request: Request) -> None:
        _, kl, log_likelihood = records
        require_finite_logits(kl + log_likelihood)
        completion.kl += float(kl)
        completion.log_likelihood += float(log_likelihood)

    def _plan(self, request: Request) -> tuple[Names, float]:
        """Returns the sets of adapters to run, and how strongly the values steer."""
        if "critic" in self._lora.tops:
            return ("adapters", "critic"), self._network.tilt(request.beta)
        strength = 1.0
        if request.beta is not None and request.beta != "auto":
            strength = request.beta * self._lora.price_of_a_nat(self._network.scaling.rewards.unit)
        if request.measures or strength != 1:
            return ("adapters", "reference"), strength
        return ("adapters",), strength

    def _trace(self, names: Names) -> list[Any]:
        """Traces once for all shapes. Only the shared block is compiled for each."""

        def traced(function: Any, *specs: Any) -> Any:
            return tf.function(function, autograph=False).get_concrete_function(*specs)

        tokens = tf.TensorSpec([None, None], tf.int32)
        count = tf.TensorSpec([], tf.int32)
        begin = traced(functools.partial(self._read_prompts, names), tokens, count)

        states, caches = tf.nest.map_structure(tf.TensorSpec.from_tensor, begin.structured_outputs)
        uniform = tf.TensorSpec([None], tf.float64)
        number = tf.TensorSpec([])
        choose = traced(functools.partial(self._choose), states, uniform, number, number)

        uniforms = tf.TensorSpec([None, None], tf.float64)
        span = tf.TensorSpec([2], tf.int32)
        done = tf.TensorSpec([None], tf.bool)
        carry = (tf.TensorSpec([None], tf.int32), caches)
        loop = traced(functools.partial(self._loop, names), uniforms, number, number, span, done, carry)
        return [begin, choose, loop]

    def _read_prompts(self, names: Names, prompts: tf.Tensor, room: tf.Tensor) -> Passed:
        no_caches = [None] * (1 + len(names))
        states, caches = self._pass(names, prompts, positions_of(prompts), no_caches)
        return states, [cache.with_room(room) for cache in caches]

    def _continue(self, names: Names, prompts: list[np.ndarray], rows: int, room: int) -> Passed:
        """Like `_read_prompts`, from the chunks of earlier turns. Rows past the prompts' end repeat the first."""
        below = self._lora.frozen.read(prompts)
        tops = {name: self._lora.tops[name].read(prompts, below) for name in names}
        order = list(range(len(prompts))) + [0] * (rows - len(prompts))

        def newest_state(texts: list[list[Chunk]], row: int) -> tf.Tensor:
            last_chunk = texts[row][-1]
            place = (len(prompts[row]) - 1) % CHUNK_LENGTH
            return last_chunk.states[0, place]

        states = {name: tf.stack([newest_state(texts, row) for row in order]) for name, texts in tops.items()}
        slots_used = [sum(chunk.states.shape[1] for chunk in chunks) for chunks in below]
        length = close_bucket(max(slots_used) + room)
        caches = [joined([texts[row] for row in order], length) for texts in (below, *tops.values())]
        return states, caches

    def _loop(
        self,
        names: Names,
        uniforms: tf.Tensor,
        strength: tf.Tensor,
        temperature: tf.Tensor,
        span: tf.Tensor,
        done: tf.Tensor,
        carry: tuple[tf.Tensor, list[Cache]],
    ) -> Any:
        def step(index: tf.Tensor, state: tuple[tf.Tensor, list[Cache]]) -> tuple[list[tf.Tensor], Any]:
            tokens, caches = state
            states, new = self._pass(names, tokens[:, None], caches[0].next_positions(), caches)
            records = self._choose(states, uniforms[index], strength, temperature)
            chosen, kl, _ = records
            caches = [cache.written(own, after=kl) for cache, own in zip(caches, new, strict=True)]
            return records, (chosen, caches)

        return self.token_loop(step, [tf.int32, tf.float32, tf.float32], span, done, carry)

    def _pass(self, names: Names, tokens: tf.Tensor, positions: tf.Tensor, caches: list[Any]) -> Passed:
        frozen, below = self._lora.frozen.run(tokens, positions, caches[0])
        tops = {name: self._lora.tops[name].run(frozen, positions, caches[1 + i]) for i, name in enumerate(names)}
        newest = {name: states[:, -1] for name, (states, _) in tops.items()}
        top_caches = [cache for _, cache in tops.values()]
        return newest, [below, *top_caches]

    def _scores(self, states: dict[str, tf.Tensor], strength: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the [B, V] logits to sample from, and those that the KL is measured against."""
        logits_of = self._lora.backbone.model.logits
        if "reference" in states:  # together, so that the output layer is read once
            both = tf.concat([states["adapters"], states["reference"]], axis=0)
            tuned, reference = tf.split(logits_of(both), 2)
            return reference + strength * (tuned - reference), reference
        logits = logits_of(states["adapters"])
        if "critic" in states:
            return self._network.head.steered(logits, states["critic"], strength), logits
        return logits, logits

    def _choose(self, states: Any, uniform: tf.Tensor, strength: tf.Tensor, temperature: tf.Tensor) -> Any:
        """Returns the tokens, the KL to the reference at this temperature, and the reference's log-probabilities."""
        scores, reference = self._scores(states, strength)
        divisor = tf.where(temperature > 0, tf.maximum(temperature, 1e-6), 1.0)
        log_policy = tf.nn.log_softmax(scores / divisor)
        # In float32, the running sum would not register the rarest tokens.
        shares = tf.cast(tf.exp(log_policy), tf.float64)
        if self._top_k:
            lowest_kept = tf.math.top_k(scores, self._top_k).values[:, -1:]
            shares = tf.where(scores >= lowest_kept, shares, 0)
        sums = tf.cumsum(shares, axis=1)
        drawn = uniform[:, None] * sums[:, -1:]
        sampled = tf.searchsorted(sums, drawn, side="right")[:, 0]
        tokens = tf.where(temperature > 0, sampled, tf.argmax(scores, axis=1, output_type=tf.int32))
        tokens = tf.minimum(tokens, scores.shape[1] - 1)  # NaN sorts past the end, and is reported by the caller
        policy = tf.exp(log_policy)
        log_ratio = log_policy - tf.nn.log_softmax(reference / divisor)
        kl = tf.reduce_sum(policy * log_ratio, axis=1)
        log_likelihood = tf.gather(tf.nn.log_softmax(reference), tokens, batch_dims=1)
        return tokens, kl, log_likelihood
