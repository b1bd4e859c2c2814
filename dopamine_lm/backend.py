"""What the process must be like for our networks to work. We check it and never change it."""

from dopamine_lm.errors import UserError

_OTHER_BACKENDS = ("jax", "torch", "openvino")


def require_eager_tensorflow() -> None:
    try:
        import keras
        import tensorflow as tf

        backend = keras.backend.backend()
    except ModuleNotFoundError as error:
        if error.name not in _OTHER_BACKENDS:
            raise
        backend = error.name
    if backend != "tensorflow":
        raise UserError(
            f"Keras's backend is {backend!r}, and dopamine_lm needs TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise UserError(
            "TensorFlow's eager mode is off, and dopamine_lm needs it. Leave any `with tf.Graph()"
            ".as_default()` block, and remove calls to disable_eager_execution or disable_v2_behavior."
        )
