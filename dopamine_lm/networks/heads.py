"""The Q-network's head, which maps an encoder's features to a value for each action.

B is the batch size, A the number of actions, F that of features, and K that of atoms or quantiles.
"""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from dopamine_lm.config.parts import configurable, instance
from dopamine_lm.config.settings import report_ignored
from dopamine_lm.config.values import Positive, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.networks.distributions import Categorical, HLGauss, ImplicitQuantiles, Quantiles, Values
from dopamine_lm.networks.noise import NoisyDense, draw_noise, fold_in
from dopamine_lm.networks.pooling import masked_mean
from dopamine_lm.networks.q_network import Layer
from dopamine_lm.networks.units import relu
from dopamine_lm.networks.weights import kernel_initializer


@configurable("num_actions")
class QHead(keras.layers.Layer):
    """Dense layers that end in Q-values.

    Args:
        hidden_sizes: ReLU layers before the output. Each dueling stream has its own.
        dueling: a state value plus centred advantages (Wang et al. 2016).
        noisy: explore through noise on the weights.
        initial_noise: the initial scale of the noise, sigma zero in Fortunato et al. 2018.
        distribution: None for plain Q-values, or @Categorical, @HLGauss, @Quantiles or @ImplicitQuantiles.
        layer_norm: applies layer normalization before each hidden layer's ReLU.
        initial_variance: kernels that are not noisy start with this variance divided by their fan-in. None uses Glorot.
        shared_sizes: ReLU layers that come first, and that both dueling streams read.
    """

    reads_only_its_own = True  # variables, so the network need not trace it to look for others

    def __init__(
        self,
        num_actions: int,
        hidden_sizes: Sequence[PositiveCount] = (),
        dueling: bool = False,
        noisy: bool = False,
        initial_noise: Positive = 0.5,
        distribution: Callable[[], object] | Categorical | HLGauss | Quantiles | ImplicitQuantiles | None = None,
        layer_norm: bool = False,
        initial_variance: Positive | None = None,
        shared_sizes: Sequence[PositiveCount] = (),
    ) -> None:
        super().__init__()
        if layer_norm and not (hidden_sizes or shared_sizes):
            raise UserError("QHead.layer_norm has nothing to normalize, because QHead.hidden_sizes is empty.")
        if not noisy:
            report_ignored("QHead", ["initial_noise"], "QHead.noisy is False")
        self.num_actions = num_actions
        self.noisy = noisy
        self.initial_variance = initial_variance
        self.distribution = instance(distribution, "QHead.distribution", "width") if distribution else None
        self.width = self.distribution.width if self.distribution else 1

        self.has_hidden_layer = bool(hidden_sizes or shared_sizes)

        def stream(name: str, *widths: int) -> list[keras.layers.Layer]:
            sizes = {f"{name}_{index}": size for index, size in enumerate(widths)}
            if noisy:
                return [NoisyDense(size, initial_noise, name) for name, size in sizes.items()]
            return [self._dense(size, name) for name, size in sizes.items()]

        self.shared = stream("shared", *shared_sizes)
        self.action_stream = stream("action", *hidden_sizes, num_actions * self.width)
        self.state_stream = stream("state", *hidden_sizes, self.width) if dueling else []
        hidden = [*self.shared, *self.action_stream[:-1], *self.state_stream[:-1]] if layer_norm else []
        self.norms = {layer.name: keras.layers.LayerNormalization(name=f"{layer.name}_norm") for layer in hidden}

    @property
    def named_layers(self) -> list[keras.layers.Layer]:
        """The layers whose weights are saved by name, so that another head can start from them."""
        embedding = [self.fraction_embedding] if isinstance(self.distribution, ImplicitQuantiles) else []
        return [*self.shared, *self.action_stream, *self.state_stream, *self.norms.values(), *embedding]

    @property
    def input_layers(self) -> list[keras.layers.Layer]:
        """The linear layers that read the features."""
        return [self.shared[0]] if self.shared else self._stream_starts

    @property
    def _stream_starts(self) -> list[keras.layers.Layer]:
        return [*self.action_stream[:1], *self.state_stream[:1]]

    def build(self, shape: tuple[int, ...]) -> None:
        """Makes IQN's embedding of fractions, which is as wide as the features."""
        if isinstance(self.distribution, ImplicitQuantiles):
            self.fraction_embedding = self._dense(shape[-1], "fraction_embedding")

    def call(
        self,
        features: tf.Tensor,
        seed: tf.Tensor | None = None,
        training: bool = False,
        pairs: tf.Tensor | None = None,
        offered: tf.Tensor | None = None,
    ) -> Values:
        """Maps features [B, F] to Q-values [B, A], and to their distribution if there is one.

        For text actions, `pairs` [B, A, F] holds state-action features, and `offered` [B, A] is False at padding.
        """
        noises = self._noises(features.shape[-1], seed)
        if not isinstance(self.distribution, ImplicitQuantiles):
            outputs = self._outputs(features, pairs, offered, noises)
            return self.distribution.values(outputs) if self.distribution else Values(outputs[..., 0])
        fraction_seed = None if seed is None else fold_in(seed, 0)
        batch_size = keras.ops.shape(features)[0]  # a tensor in an exported graph
        mean_fractions, fractions = self.distribution.fractions(batch_size, fraction_seed, training)
        # TensorFlow prunes from the graph whichever of these two outputs the caller does not use.
        for_mean = self._quantiles_at(mean_fractions, features, pairs, offered, noises)
        quantiles = self._quantiles_at(fractions, features, pairs, offered, noises)
        return Values(tf.reduce_mean(for_mean, axis=-1), quantiles=quantiles, fractions=fractions)

    def _dense(self, units: int, name: str) -> keras.layers.Dense:
        return keras.layers.Dense(units, kernel_initializer=kernel_initializer(self.initial_variance), name=name)

    def _quantiles_at(
        self,
        fractions: tf.Tensor,
        features: tf.Tensor,
        pairs: tf.Tensor | None,
        offered: tf.Tensor | None,
        noises: dict[str, tf.Tensor],
    ) -> tf.Tensor:
        """Maps fractions [B, K] to the quantiles at them, [B, A, K]."""
        assert self.distribution is not None
        cosines = self.distribution.cosines(fractions)
        gains = tf.nn.relu(self.fraction_embedding(cosines))  # [B, K, F]
        if pairs is not None:
            pairs = tf.reshape(pairs[:, None] * gains[:, :, None], [-1, *pairs.shape[1:]])
            offered = tf.repeat(offered, fractions.shape[1], axis=0)
        features = tf.reshape(features[:, None] * gains, [-1, features.shape[-1]])
        outputs = self._outputs(features, pairs, offered, noises)  # [B * K, A, 1]
        outputs = tf.reshape(outputs, [-1, fractions.shape[1], outputs.shape[1]])
        return tf.transpose(outputs, [0, 2, 1])

    def _outputs(
        self, features: tf.Tensor, pairs: tf.Tensor | None, offered: tf.Tensor | None, noises: dict[str, tf.Tensor]
    ) -> tf.Tensor:
        """Returns [B, A, width]: the action stream, joined with the state stream if the head is dueling."""
        features = self._through(self.shared, features, noises, self._stream_starts)
        inputs = features
        if pairs is not None:
            inputs = tf.reshape(pairs, [-1, pairs.shape[-1]])
            inputs = self._through(self.shared, inputs, noises, self._stream_starts)
        count = self.num_actions if pairs is None else pairs.shape[1]
        outputs = self._through(self.action_stream, inputs, noises)
        outputs = tf.reshape(outputs, [-1, count, self.width])
        if self.state_stream:
            state_values = self._through(self.state_stream, features, noises)
            centre = tf.reduce_mean(outputs, axis=1) if pairs is None else masked_mean(outputs, offered)
            outputs += state_values[:, None] - centre[:, None]
        return outputs

    def _through(
        self, stream: list[Layer], features: tf.Tensor, noises: dict[str, tf.Tensor], read_by: Sequence[Layer] = ()
    ) -> tf.Tensor:
        """Applies the layers with ReLUs between them. The last has one too if its outputs are `read_by` others."""
        for index, layer in enumerate(stream):
            features = layer(features, noises[layer.name]) if noises else layer(features)
            is_last = index == len(stream) - 1
            readers = read_by if is_last else [stream[index + 1]]
            if readers:
                norms = [self.norms[layer.name]] if self.norms else []
                features = relu(features, layer, norms, readers)
        return features

    def _noises(self, feature_count: int, seed: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Returns each noisy layer's noise by its name, with a number for each input and each unit."""
        if not self.noisy or seed is None:
            return {}
        sizes: dict[str, int] = {}
        for stream in ([*self.shared, *self.action_stream], [*self.shared, *self.state_stream]):
            inputs = feature_count
            for layer in stream:
                sizes[layer.name] = inputs + layer.units
                inputs = layer.units
        noises = draw_noise(list(sizes.values()), seed)
        return dict(zip(sizes, noises, strict=True))
