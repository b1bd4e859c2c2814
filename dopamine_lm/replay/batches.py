"""What replay samples: n-step transitions, and windows of consecutive steps."""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """B n-step transitions among A actions. A loss gets them as tensors."""

    observations: Any  # states to pass to a network: a tensor [B, stack, ...], or a structure of tensors
    action_mask: Any  # [B, A] bool, true where an action is allowed
    actions: Any  # [B] int32
    rewards: Any  # [B] float32, discounted and summed over up to n steps
    discounts: Any  # [B] float32, gamma to the power of those steps, or 0 after a true ending
    next_observations: Any  # the states after those steps
    next_action_mask: Any  # [B, A] bool
    weights: Any  # [B] float32 importance weights


class Window(NamedTuple):
    """The T steps that follow each of a batch's B states, time first. Past an episode's end, its last state repeats."""

    observations: Any  # like Batch.observations, with an axis of T + 1 in front of every tensor
    action_masks: Any  # [T + 1, B, A] bool
    actions: Any  # [T, B] int32
    rewards: Any  # [T, B] float32, and 0 past the end
    terminals: Any  # [T, B] bool, true where the step was a true ending
    valid: Any  # [T, B] bool, false past the end


class Sample(NamedTuple):
    """What is drawn from replay for a loss: the transitions, and their windows if it asks for those."""

    batch: Batch
    window: Window | tuple[()] = ()
