"""Finds dormant units, and recycles them as ReDo does (Sokar et al. 2023)."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from dopamine_lm.config.parts import configurable
from dopamine_lm.config.values import NonNegative, PositiveCount
from dopamine_lm.errors import UserError
from dopamine_lm.learning.learner import Learner
from dopamine_lm.learning.reinitialization import Reinitializer
from dopamine_lm.networks.q_network import Layer, QNetwork
from dopamine_lm.networks.units import Units, watching
from dopamine_lm.networks.variables import Variable
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.stores import States

_STATES = 256
_AT_ONCE = 32
_LOGGED_THRESHOLD = 0.025  # the paper's, where it counts


@configurable()
class ReDo:
    """Gives each dormant unit new incoming weights, and sets its outgoing weights to 0.

    Args:
        period: agent steps between two searches.
        threshold: τ. A unit is dormant if its mean activation is at most this share of its layer's.
    """

    def __init__(self, period: PositiveCount = 4_000, threshold: NonNegative = 0.1) -> None:
        self._period = period
        self._threshold = threshold

    def begin_training(self, learner: Learner, replay: Replay) -> None:
        """Notes the first weights, and refuses a network that has no units to recycle."""
        self._replay = replay
        self._weights = Reinitializer(learner)
        layers = _units(learner.online, [learner.online.example_states])
        if not any(units.readers for units in layers):
            raise UserError("ReDo finds no ReLU layer of ours in this network. Set QHead.hidden_sizes, for one.")

    def after_updates(self, learner: Learner, previous_step: int, step: int) -> None:
        """Once in each period, recycles the units that are dormant on states from replay."""
        if step // self._period == previous_step // self._period or not len(self._replay):
            return
        rng = np.random.default_rng([learner.seed, step])
        layers = [units for units in _units(learner.online, _states_in(self._replay, rng)) if units.readers]
        for units in layers:
            for variable in _variables(units.incoming):
                new = self._weights.draw(variable, rng)
                self._weights.replace(variable, new, where=dormant(units, self._threshold))
        for units in layers:  # afterwards, because one layer's outgoing weights are the next one's incoming weights
            kernels = [variable for variable in _variables(units.readers) if len(variable.shape) > 1]
            for kernel in kernels:
                # A kernel reads the units once for each place in a patch or in a flattened map.
                rows = np.resize(dormant(units, self._threshold), kernel.shape[-2])
                self._weights.replace(kernel, 0.0, where=rows[:, None])


def dormant(units: Units, threshold: float) -> np.ndarray:
    """Returns [N] bool: which of a layer's N units are dormant (Sokar et al. 2023, definition 3.1)."""
    activity = np.mean(units.activity, axis=0)
    return activity <= threshold * activity.mean()


def dormancy(learner: Learner, replay: Replay) -> dict[str, float | None]:
    """Returns the share of all hidden units that is dormant, and the count of layers in which no unit ever fires.

    Both are None if the network has no ReLU layer of ours.
    """
    rng = np.random.default_rng([learner.seed, learner.updates])
    batches = _states_in(replay, rng) if len(replay) else []
    layers = _units(learner.online, batches)
    if not layers:
        return {"dormant_units": None, "dead_layers": None}
    is_dormant = np.concatenate([dormant(units, _LOGGED_THRESHOLD) for units in layers])
    dead_layers = sum(not np.any(units.activity) for units in layers)
    states_differ = any(np.any(array != array[0]) for array in tf.nest.flatten(batches))  # or there is nothing to see
    return {"dormant_units": float(is_dormant.mean()), "dead_layers": dead_layers if states_differ else 0}


def _states_in(replay: Replay, rng: np.random.Generator) -> list[States]:
    live = replay.live_rows("windows")
    slots = rng.integers(live.start, live.stop, (_STATES // _AT_ONCE, _AT_ONCE)) % replay.capacity
    return [replay.transitions(part, horizon=1, gamma=1.0).observations for part in slots]


def _units(network: QNetwork, batches: Iterable[States]) -> list[Units]:
    """Returns each ReLU layer's activity on these batches. The head counts as the reader of the encoder's last."""
    with watching() as watched:
        for states in batches:
            network(tf.nest.map_structure(tf.constant, states))
            if not watched:
                break
    last = None if network.middle else getattr(network.encoder, "output_layer", None)
    head = getattr(network.head, "input_layers", ())
    return [units._replace(readers=head) if units.incoming[0] is last else units for units in watched.values()]


def _variables(layers: Iterable[Layer]) -> list[Variable]:
    return [variable for layer in layers for variable in layer.trainable_variables]
