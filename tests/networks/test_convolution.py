import numpy as np
import pytest
import tensorflow as tf

from dopamine_lm.networks.encoders import NatureCNN
from dopamine_lm.networks.heads import QHead


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("convolutions", [[(4, 5, 5), (6, 5, 5)], [(4, 8, 3), (6, 7, 2), (3, 2, 3)], [(4, 12, 7)]])
@pytest.mark.parametrize("shape", [(3, 84, 84, 4), (2, 37, 50, 3), (1, 39, 36, 1)])
def test_convolutions_with_few_outputs_equal_keras_and_so_do_their_gradients(padding, convolutions, shape):
    images = tf.constant(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    encoder = NatureCNN(padding, convolutions)
    encoder(images[:1])
    for layer in encoder.convolutions:
        layer.bias.assign(np.linspace(-0.1, 0.1, layer.filters))
    with tf.GradientTape(persistent=True) as tape:
        plain = tf.cast(images, tf.float32) / 255
        for layer in encoder.convolutions:
            plain = tf.nn.relu(layer(plain))
        outputs = tf.reshape(plain, [shape[0], -1]), encoder(images)
        losses = [tf.reduce_mean(output**2) for output in outputs]
    np.testing.assert_allclose(*outputs, atol=1e-5)
    for pair in zip(*(tape.gradient(loss, encoder.trainable_variables) for loss in losses), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


@pytest.mark.parametrize(("padding", "millions"), [("same", 4.0), ("valid", 1.7)])
def test_the_network_has_the_published_size(padding, millions):
    encoder = NatureCNN(padding)
    head = QHead(6, hidden_sizes=(512,))
    head(encoder(tf.zeros([1, 84, 84, 4], tf.uint8)))
    assert round((encoder.count_params() + head.count_params()) / 1e6, 1) == millions
