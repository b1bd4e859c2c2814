"""Writes with the adapted model itself, over its whole vocabulary. B is the batch size and V the vocabulary's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dopamine_lm.lm.causal_model import Cache
from dopamine_lm.lm.endings import Endings
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.prefix_cache import CHUNK_LENGTH, joined, slots_in, states_of
from dopamine_lm.utils.padding import bucket, close_bucket
from dopamine_lm.writing.decoding import Completion, Decoding, Request
from dopamine_lm.writing.generator import Begun, Generator, require_finite_logits
from dopamine_lm.writing.lora.network import Lora, TurnNetwork
from dopamine_lm.writing.reading import Reading, prompt_summary

Names = tuple[str, ...]  # of the sets of adapters that a call needs
# States, openings and caches have the frozen blocks' first, and then each set's.
States = dict[str, tf.Tensor]  # the newest, [B, W]. The frozen blocks' have the name 'frozen'.
Openings = list[Cache | None]  # of one row, where all the prompts begin alike
Carry = tuple[tf.Tensor, tf.Tensor, list[Cache]]  # the newest [B] tokens, the [B, new tokens] noise, and the caches


class LoraGenerator(Generator):
    """The frozen blocks run once for each token. The top ones run once for each set of adapters that is needed.

    Prompts are read in cached chunks, so a beginning that they share with each other or an earlier turn is read once.
    """

    def __init__(self, model: LanguageModel, network: TurnNetwork, decoding: Decoding, in_dialogue: bool) -> None:
        is_transcript = in_dialogue and not model.tokenizer.has_chat_template
        super().__init__(Endings(model.tokenizer, decoding.stop_strings, ends_with_line=is_transcript))
        self._network = network
        self._lora: Lora = network.encoder
        self._top_k = decoding.top_k
        self._traced = functools.cache(self._trace)

    def write(self, batch: Sequence[Completion], rngs: Sequence[np.random.Generator], request: Request) -> None:
        super().write(batch, rngs, request)
        if request.for_replay:
            self._add_readings(batch)

    def _begin(self, batch: Sequence[Completion], rngs: Sequence[np.random.Generator], request: Request) -> Begun:
        rows = min(request.batch_size, bucket(len(batch), 1))
        uniforms = np.zeros((rows, request.max_new_tokens))
        uniforms[: len(batch)] = [rng.random(request.max_new_tokens) for rng in rngs]
        names, strength = self._plan(request)
        request.before_step()
        states, caches, openings = self._read_prompts(names, batch, rows, request)
        choose, loop = self._traced(names, has_opening=openings[0] is not None)
        first = choose(states, uniforms[:, 0], strength, request.temperature)
        go_on = functools.partial(loop, openings, strength, request.temperature)
        tokens = first[0]
        return Begun(rows, go_on, (tokens, uniforms, caches), first, can_narrow=True)

    def _keep(self, completion: Completion, records: Sequence[np.ndarray], request: Request) -> None:
        _, kl, log_likelihood, surprise, frozen_state, reference_state = records
        require_finite_logits(kl + log_likelihood)
        completion.kl += float(kl)
        completion.log_likelihood += float(log_likelihood)
        completion.surprise += float(surprise)
        if request.for_replay:
            completion.prefixes.append({"frozen": frozen_state, "reference": reference_state})

    def _add_readings(self, batch: Sequence[Completion]) -> None:
        for completion in batch:
            frozen = np.stack([prefix["frozen"] for prefix in completion.prefixes])
            reference = np.stack([prefix["reference"] for prefix in completion.prefixes])
            assert completion.prompt_summary is not None
            summary = self._lora.summary(completion.prompt_summary, reference, completion.tokens)
            completion.reading = Reading(frozen[1:], completion.log_likelihood, summary, completion.surprise)
            completion.prefixes.clear()

    def _plan(self, request: Request) -> tuple[Names, float]:
        """Returns the sets of adapters to run, and how strongly the values steer."""
        if "critic" in self._lora.tops:
            return ("adapters", "critic"), self._network.tilt(request.beta)
        strength = 1.0
        if request.beta is not None and request.beta != "auto":
            strength = request.beta * self._lora.price_of_a_nat(self._network.scaling.rewards.unit)
        if request.measures or request.for_replay or strength != 1:
            return ("adapters", "reference"), strength
        return ("adapters",), strength

    def _trace(self, names: Names, has_opening: bool) -> list[Any]:
        """Traces once for all shapes. Only the shared block is compiled for each."""

        def traced(function: Any, *specs: Any) -> Any:
            return tf.function(function, autograph=False).get_concrete_function(*specs)

        states = dict.fromkeys(["frozen", *names], tf.TensorSpec([None, self._lora.backbone.width]))
        number = tf.TensorSpec([])
        choose = traced(self._choose, states, tf.TensorSpec([None], tf.float64), number, number)

        span = tf.TensorSpec([2], tf.int32)
        done = tf.TensorSpec([None], tf.bool)
        caches = [self._lora.frozen.cache_spec(), *(self._lora.tops[name].cache_spec() for name in names)]
        carry = (tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, None], tf.float64), caches)
        openings = caches if has_opening else [None] * len(caches)
        loop = traced(functools.partial(self._loop, names), openings, number, number, span, done, carry)
        return [choose, loop]

    def _read_prompts(
        self, names: Names, batch: Sequence[Completion], rows: int, request: Request
    ) -> tuple[States, list[Cache], Openings]:
        """Rows past the batch's end repeat the first."""
        prompts = [completion.prompt for completion in batch]
        below = self._lora.frozen.read(prompts)
        read = {"frozen": below} | {name: self._lora.tops[name].read(prompts, below) for name in names}
        if request.for_replay:
            for completion, chunks in zip(batch, read["reference"], strict=True):
                completion.prompt_summary = prompt_summary(states_of(chunks))

        order = list(range(len(batch))) + [0] * (rows - len(batch))
        states = {name: np.stack([texts[row][-1].states[-1] for row in order]) for name, texts in read.items()}

        shared = self._lora.frozen.shared_chunks(prompts)
        shared_slots = slots_in(below[0][:shared])
        openings: Openings = [None] * len(read)
        if rows > 1 and shared_slots >= CHUNK_LENGTH:
            openings = [joined([texts[0][:shared]], close_bucket(shared_slots)) for texts in read.values()]
        else:
            shared = 0
        length = close_bucket(max(slots_in(chunks[shared:]) for chunks in below) + request.max_new_tokens)
        caches = [joined([texts[row][shared:] for row in order], length) for texts in read.values()]
        return states, caches, openings

    def _loop(
        self,
        names: Names,
        openings: Openings,
        strength: tf.Tensor,
        temperature: tf.Tensor,
        span: tf.Tensor,
        done: tf.Tensor,
        carry: Carry,
    ) -> Any:
        def step(index: tf.Tensor, state: Carry) -> tuple[list[tf.Tensor], Carry]:
            tokens, uniforms, caches = state
            states, new = self._pass(names, tokens[:, None], caches, openings)
            records = self._choose(states, uniforms[:, index], strength, temperature)
            chosen, kl, *_ = records
            caches = [cache.written(own, after=kl) for cache, own in zip(caches, new, strict=True)]
            return records, (chosen, uniforms, caches)

        return self.token_loop(step, [tf.int32, *[tf.float32] * 5], span, done, carry)

    def _pass(
        self, names: Names, tokens: tf.Tensor, caches: list[Cache], openings: Openings
    ) -> tuple[States, list[Cache]]:
        positions = caches[0].next_positions()
        frozen, below = self._lora.frozen.run(tokens, positions, caches[0], openings[0])
        newest = {"frozen": frozen[:, 0]}
        new_caches = [below]
        for name, cache, opening in zip(names, caches[1:], openings[1:], strict=True):
            states, new = self._lora.tops[name].run(frozen, positions, cache, opening)
            newest[name] = states[:, 0]
            new_caches.append(new)
        return newest, new_caches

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
        """Returns the tokens, the KL to the reference at this temperature, and the reference's log-probabilities.

        Then come the policy's own -log π, and the frozen blocks' and the reference's states before the tokens.
        """
        scores, reference = self._scores(states, strength)
        divisor = tf.where(temperature > 0, tf.maximum(temperature, 1e-6), 1.0)
        log_policy = tf.nn.log_softmax(scores / divisor)
        policy = tf.exp(log_policy)
        shares = tf.cast(policy, tf.float64)  # in float32, the running sum would not register the rarest tokens
        if self._top_k:
            lowest_kept = tf.math.top_k(scores, self._top_k).values[:, -1:]
            shares = tf.where(scores >= lowest_kept, shares, 0)
        sums = tf.cumsum(shares, axis=1)
        drawn = uniform[:, None] * sums[:, -1:]
        sampled = tf.searchsorted(sums, drawn, side="right")[:, 0]
        tokens = tf.where(temperature > 0, sampled, tf.argmax(scores, axis=1, output_type=tf.int32))
        tokens = tf.minimum(tokens, scores.shape[1] - 1)  # NaN sorts past the end, and is reported by the caller
        log_reference = tf.nn.log_softmax(reference)
        tempered = tf.cond(divisor == 1, lambda: log_reference, lambda: tf.nn.log_softmax(reference / divisor))
        kl = tf.reduce_sum(policy * (log_policy - tempered), axis=1)
        log_likelihood = tf.gather(log_reference, tokens, batch_dims=1)
        surprise = -tf.gather(log_policy, tokens, batch_dims=1)
        return tokens, kl, log_likelihood, surprise, states["frozen"], states.get("reference", states["adapters"])
