"""The backbone of the families that run on our own decoder."""

import functools

import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.lm.architectures import Stored, read_architecture
from dopamine_lm.lm.causal_model import CausalModel, positions_of
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.footprint import Footprint
from dopamine_lm.lm.model_files import ModelFiles, require_room
from dopamine_lm.lm.tokenizer import Tokenizer
from dopamine_lm.lm.truncation import length_limit
from dopamine_lm.lm.weight_files import OUTPUT_LAYER, WeightFiles
from dopamine_lm.utils.padding import PADDING
from dopamine_lm.utils.scope import building


class CausalBackbone:
    """A `CausalModel` with its sizes and its tokenizer. Its weights load on first use."""

    has_encoder = False

    def __init__(self, files: ModelFiles, max_length: int | None, dtype_policy: str, frozen: bool) -> None:
        self.files = files
        self.name = files.name
        self.architecture = read_architecture(files.name, files.config)
        config = self.architecture.config
        self.config = config
        self.width: int = config.hidden_size
        self.vocabulary_size: int = config.vocab_size
        self.num_layers: int = config.num_hidden_layers
        self._compute_dtype = dtype_policy.removeprefix("mixed_")
        self._matrix_dtype = tf.as_dtype(self._compute_dtype if frozen else "float32")
        require_room(files.name, self.architecture.num_weights, self._matrix_dtype.size)
        heads = self.architecture.heads
        self.footprint = Footprint(
            weight_bytes=self.architecture.num_weights * self._matrix_dtype.size,
            blocks=self.num_layers,
            width=self.width,
            heads=heads,
            key_width=getattr(config, "num_key_value_heads", heads) * self.architecture.head_width,
            vocabulary_size=self.vocabulary_size,
        )
        positions = getattr(config, "max_position_embeddings", None)
        self.limit = length_limit(files, max_length, positions, self.footprint)
        self.max_length = self.limit.tokens
        self.tokenizer = Tokenizer(files, config, self.max_length)

    @property
    def token_embeddings(self) -> tf.Variable:
        return self.model.weights["embeddings"]

    def hidden_states(self, tokens: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        model = self.model
        padded = tf.where(tf.cast(mask, tf.bool), tokens, PADDING)
        positions = positions_of(padded)
        states = model.embed(tokens, positions)
        states, _ = model.run(states, positions)
        return model.final_states(states)

    def class_logits(self, tokens: tf.Tensor, types: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """As in PyTorch, the classifier reads the last token that is not the model's padding token."""
        counts = tf.cast(mask, tf.bool)
        if self.config.pad_token_id is not None:
            counts &= tokens != self.config.pad_token_id
        places = tf.range(tf.shape(tokens)[1])
        last = tf.reduce_max(tf.where(counts, places, 0), axis=1)
        last_states = tf.gather(self.hidden_states(tokens, mask), last, batch_dims=1)
        return last_states @ self.model.weights["score"]

    def top_variables(self, layers: int | None) -> dict[str, tf.Variable]:
        weights = {name: each for name, each in self.model.weights.items() if name != "output"}
        if layers is None:
            return weights
        blocks = range(self.num_layers - layers, self.num_layers)
        top = ("final_norm", *(f"{block}/" for block in blocks))
        return {name: each for name, each in weights.items() if name.startswith(top)}

    @functools.cached_property
    def model(self) -> CausalModel:
        stored = WeightFiles(self.files)
        wanted = dict(self.architecture.tensors)
        writes = self.files.use not in (Use.ENCODE, Use.CLASSIFY)
        # Qwen3's files hold the tied output layer a second time.
        if not writes or stored.are_equal(OUTPUT_LAYER, wanted["embeddings"].name):
            wanted.pop("output", None)
        elif OUTPUT_LAYER in stored.shapes:  # PyTorch prefers it to the embeddings, whatever the config says
            wanted["output"] = wanted["embeddings"]._replace(name=OUTPUT_LAYER)
        if self.files.use is Use.CLASSIFY:
            wanted["score"] = Stored("score.weight", (self.config.num_labels, self.width), is_transposed=True)
        lacking = [each.name for each in wanted.values() if each.name not in stored.shapes]
        if lacking:
            raise UserError(
                f"The checkpoint of {self.name} lacks {len(lacking)} tensors that we use: {', '.join(lacking[:3])}"
            )
        with building():
            weights = {name: self._variable(stored, tensor) for name, tensor in wanted.items()}
        return CausalModel(self.architecture, weights, self._compute_dtype)

    def _variable(self, stored: WeightFiles, tensor: Stored) -> tf.Variable:
        if stored.shapes[tensor.name] != tensor.shape:
            raise UserError(
                f"The weights of {self.name} cannot be loaded: the tensor {tensor.name} has the shape "
                f"{stored.shapes[tensor.name]}, and its config.json needs {tensor.shape}."
            )
        value = stored.read(tensor.name)
        if not value.dtype.is_floating:
            raise UserError(f"The weights of {self.name} cannot be loaded: {tensor.name} is {value.dtype.name}.")
        if tensor.is_transposed:
            value = tf.transpose(value)
        dtype = self._matrix_dtype if len(tensor.shape) == 2 else tf.float32
        return tf.Variable(tf.cast(value, dtype))
