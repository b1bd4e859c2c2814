"""Refuses a network or a batch that the machine cannot train."""

import math

import tensorflow as tf

from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.networks.weights import BYTES_PER_WEIGHT
from dopamine_lm.utils.devices import require_device_memory
from dopamine_lm.utils.machine_memory import require_memory


def require_memory_for_updates(network: QNetwork, batch_size: int, batches: int, more_activations: int) -> None:
    """Refuses an update on `batches` batches that would not fit in memory.

    The estimate errs low, so that it refuses nothing that would have run.

    Args:
        more_activations: the numbers that a transition needs, beyond those that the weights' shapes show.
    """
    shapes = [variable.shape for variable in network.trainable_variables]
    weights = sum(map(math.prod, shapes))
    state_bytes = sum(array.nbytes for array in tf.nest.flatten(network.example_states))
    activations = more_activations + sum(shape[-1] for shape in shapes if len(shape) > 1)
    sampled = batch_size * batches * 2 * state_bytes  # drawn on the host, and copied to the device
    needed = BYTES_PER_WEIGHT * weights + sampled + batch_size * 4 * activations
    claim = f"An update of {weights:,} weights on {batch_size * batches:,} transitions needs at least"
    advice = "Lower DQNAgent.batch_size, or the network's sizes."
    require_device_memory(needed, claim, advice)
    require_memory(sampled, claim, advice)
