"""Builds models eagerly and under their own dtype policy, whatever graph or policy the caller is in."""

import contextlib
import re
from collections.abc import Iterator

import keras
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.utils.backend import require_eager_tensorflow


@contextlib.contextmanager
def building(dtype_policy: str = "float32") -> Iterator[None]:
    """A block in which to make layers and variables. Tasks and the agent's parts are made inside one."""
    require_eager_tensorflow()
    outer_policy = keras.config.dtype_policy()
    # No name scope: an outer one would stop transformers from matching weights by name.
    with tf.init_scope(), tf.compat.v1.name_scope(""):
        keras.config.set_dtype_policy(dtype_policy)  # layers read it once, as they are made
        try:
            yield
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            shape = re.search(r"shape ?([\[(][\d, ]+[])])", str(error))
            array = f"an array of the shape {shape[1]}" if shape else "an array"
            raise UserError(f"The machine has no memory for {array}. Lower the sizes of the network's parts.") from None
        finally:
            keras.config.set_dtype_policy(outer_policy)
