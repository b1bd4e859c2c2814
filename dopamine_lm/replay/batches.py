"""What replay samples: n-step transitions, and windows of consecutive steps."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from dopamine_lm.replay.stores import States

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

Array: TypeAlias = "np.ndarray | tf.Tensor"  # replay makes NumPy arrays, and a loss gets them as tensors


class Batch(NamedTuple):
    """B n-step transitions among A actions. A loss gets them as tensors."""

    observations: States  # states to pass to a network: a tensor [B, stack, ...], or a structure of tensors
    action_mask: Array  # [B, A] bool, true where an action is allowed
    actions: Array  # [B] int32
    rewards: Array  # [B] float32, discounted and summed over up to n steps
    discounts: Array  # [B] float32, gamma to the power of those steps, or 0 after a true ending
    next_observations: States  # the states after those steps
    next_action_mask: Array  # [B, A] bool
    weights: Array  # [B] float32 importance weights


class Window(NamedTuple):
    """The T steps that follow each of a batch's B states, time first. Past an episode's end, its last state repeats."""

    observations: States  # like Batch.observations, with an axis of T + 1 in front of every tensor
    action_masks: Array  # [T + 1, B, A] bool
    actions: Array  # [T, B] int32
    rewards: Array  # [T, B] float32, and 0 past the end
    terminals: Array  # [T, B] bool, true where the step was a true ending
    valid: Array  # [T, B] bool, false past the end


class Sample(NamedTuple):
    """What is drawn from replay for a loss: the transitions, and their windows if it asks for those."""

    batch: Batch
    window: Window | tuple[()] = ()
