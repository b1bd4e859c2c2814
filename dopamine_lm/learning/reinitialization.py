"""Gives trained weights new random values, and makes the optimizer forget them. Resets and ReDo both use it."""

import numpy as np

from dopamine_lm.errors import UserError
from dopamine_lm.learning.learner import Learner
from dopamine_lm.networks.variables import Variable


class Reinitializer:
    """Draws new weights for a learner's variables. Make it before training.

    New weights are the first ones in a new order, which needs no layer's initializer.
    """

    hides_variables = True  # they are the optimizer's, which the run saves

    def __init__(self, learner: Learner) -> None:
        if getattr(learner.optimizer, "use_ema", False):
            raise UserError("The optimizer's use_ema would bring back the weights that a hook replaces. Turn it off.")
        self._first = {id(variable): np.array(variable.numpy()) for variable in learner.trainable}
        self._pretrained = {id(each) for name, each in learner.online.variables.items() if name.startswith("backbone/")}
        self._moments = _moments(learner)

    def draw(self, variable: Variable, rng: np.random.Generator) -> np.ndarray:
        """Returns new values in a variable's shape. A bias, a norm's gain or a pretrained weight gets its first."""
        first = self._first[id(variable)]
        if first.ndim < 2 or id(variable) in self._pretrained:
            return first
        return rng.permutation(first.ravel()).reshape(first.shape)

    def replace(self, variable: Variable, values: np.ndarray | float, where: np.ndarray | bool = True) -> None:
        """Sets some entries of a variable, and zeroes their moments. `values` and `where` broadcast to its shape."""
        _assign(variable, values, where)
        for moment in self._moments[id(variable)]:
            _assign(moment, 0.0, where)


def _assign(variable: Variable, values: np.ndarray | float, where: np.ndarray | bool) -> None:
    old = np.array(variable.numpy())
    variable.assign(np.where(where, values, old).astype(old.dtype))


def _moments(learner: Learner) -> dict[int, list[Variable]]:
    """A Keras optimizer keeps each kind of moment in a list that has the order of the variables."""
    shapes = [tuple(each.shape) for each in learner.trainable]
    own = set(map(id, learner.optimizer.variables))
    kinds = [
        kind
        for kind in vars(learner.optimizer).values()
        if isinstance(kind, list) and all(id(each) in own for each in kind) and [each.shape for each in kind] == shapes
    ]
    return {id(variable): [kind[index] for kind in kinds] for index, variable in enumerate(learner.trainable)}
