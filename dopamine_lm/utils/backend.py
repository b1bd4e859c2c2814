"""Imports TensorFlow quietly, and checks that it is Keras's backend and runs in eager mode."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

from dopamine_lm.errors import UserError

_OTHER_BACKENDS = ("jax", "torch", "openvino")
_FILTER = """
import sys
for line in sys.stdin.buffer:
    if b"oneDNN custom operations" not in line and b"absl::InitializeLog" not in line:
        sys.stderr.buffer.write(line)
        sys.stderr.flush()
"""


def require_eager_tensorflow() -> None:
    try:
        with contextlib.nullcontext() if "tensorflow" in sys.modules else _first_import():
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


@contextlib.contextmanager
def _first_import() -> Iterator[None]:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or one run takes all of a GPU's memory
    # Where there is an NVIDIA driver, CUDA's warnings and errors matter. Elsewhere they only say that there is none.
    level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1" if shutil.which("nvidia-smi") else "3")
    if level == "0" or os.name != "posix":
        yield
        return
    # Two notices ignore the log level. The filter is a separate process, so that it still prints a crash's message.
    with subprocess.Popen(
        [sys.executable, "-IS", "-c", _FILTER], stdin=subprocess.PIPE, start_new_session=True
    ) as process:
        assert process.stdin is not None
        standard_error = os.dup(2)
        os.dup2(process.stdin.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
