import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_transitions, collecting, run_steps
from toy_envs import Fork

from dopamine_lm.learning.augmentation import RandomShift
from dopamine_lm.networks.encoders import MLP, NatureCNN
from dopamine_lm.networks.impala import ImpalaCNN, adaptive_max_pool
from dopamine_lm.networks.pooling import segment_max
from dopamine_lm.networks.weights import SpectralNorm

SEED = tf.constant([3, 4], tf.int64)


def test_spectral_norm_divides_by_the_largest_singular_value_and_passes_its_gradient():
    layer = SpectralNorm(keras.layers.Dense(2))
    layer(tf.eye(2))
    layer.layer.set_weights([np.diag([4.0, 1.0]), np.array([10.0, 20.0])])
    for _ in range(20):
        layer(tf.eye(2), training=True)
    with tf.GradientTape() as tape:
        outputs = layer(tf.eye(2))
        total = tf.linalg.trace(outputs)
    assert outputs.numpy() == pytest.approx(np.array([[11, 20], [10, 20.25]]))
    # The trace is 1 + b / a for the diagonal (a, b).
    assert tape.gradient(total, layer.layer.kernel).numpy() == pytest.approx(np.diag([-1 / 16, 1 / 4]), abs=1e-6)


def test_input_bounds_scale_each_observation_of_a_stack():
    stacked = tf.constant([[[0.0, 10.0], [-2.0, 1.0]]])
    assert MLP((), [(0, 10), (-2, 2)])(stacked).numpy().tolist() == [[-1, 1, -1, 0.5]]


def test_adaptive_pooling_shares_the_pixels_on_a_border():
    image = tf.reshape(tf.range(15.0), [1, 3, 5, 1])
    assert adaptive_max_pool(image, 2)[0, ..., 0].numpy().tolist() == [[7, 9], [12, 14]]


@pytest.mark.parametrize(
    ("encoder", "features", "convolutions"),
    [
        (lambda: ImpalaCNN(), 11 * 11 * 32, 15),
        (lambda: ImpalaCNN((32, 64, 64), True, True, 6), 6 * 6 * 64, 15),
        (lambda: NatureCNN("valid", [(32, 5, 5), (64, 5, 5)], layer_norm=True), 3 * 3 * 64, 2),
        (lambda: NatureCNN("valid", [(8, 3, 2)]), 41 * 41 * 8, 1),
    ],
)
def test_image_encoders_have_their_papers_shapes(encoder, features, convolutions):
    layer = encoder()
    assert [layer(tf.zeros([2, 84, 84, 4], tf.uint8)).shape for _ in ("builds", "runs")] == [(2, features)] * 2
    assert sum(len(weight.shape) == 4 for weight in layer.weights) == convolutions


def test_a_shift_moves_all_frames_of_a_state_alike_and_repeats_the_edge():
    image = np.arange(25, dtype=np.uint8).reshape(5, 5)
    shifted = RandomShift(1, brightness=0).augment(tf.constant(np.tile(image, (200, 2, 1, 1))), SEED).numpy()
    crops = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (5, 5)).reshape(9, 5, 5)
    assert (shifted[:, 0] == shifted[:, 1]).all()
    assert {state[0].tobytes() for state in shifted} == {crop.tobytes() for crop in crops}


def test_brightness_scales_a_whole_state_and_never_wraps_around():
    states = tf.constant(np.tile(np.array([100, 255], np.uint8), (500, 2, 1, 1)))
    grey, white = RandomShift(0).augment(states, SEED).numpy()[:, :, 0].T
    assert (grey[0] == grey[1]).all() and (grey.min(), grey.max()) == (90, 110) and white.min() >= 229


def test_the_loss_sees_augmented_states_and_replay_keeps_the_real_ones():
    def loss(online, target, batch, seed):
        peaks = [tf.reduce_max(states, axis=[1, 2, 3]) for states in (batch.observations, batch.next_observations)]
        changed = [tf.reduce_mean(tf.cast((peak != 250) & (peak != 0), tf.float32)) for peak in peaks]
        return tf.constant(0.0), batch.rewards, {"now": changed[0], "next": changed[1]}

    agent, source = collecting(lambda: Fork(8), loss=loss, augmentation=RandomShift, min_replay_history=20)
    run_steps(agent, source, 40)
    means = agent.tally.pop_means()
    assert means["now"] > 0.1 and means["next"] > 0.1
    assert set(np.unique(all_transitions(agent).observations)) == {0, 250}


def test_a_segments_largest_shares_its_gradient_with_one_that_rounding_has_lowered():
    values = tf.constant([[3.0], [2.9999998], [1.0], [9.0], [-2.0], [5.0]])
    with tf.GradientTape() as tape:
        tape.watch(values)
        largest = segment_max(values, tf.constant([0, 0, 0, -1, 1, 3]), 4, floor=0.0)
    assert largest.numpy().ravel().tolist() == [3, 0, 0, 5]
    assert tape.gradient(largest, values).numpy().ravel().tolist() == [0.5, 0.5, 0, 0, 0, 1]
