"""Reports the device, its memory and the number of threads that TensorFlow uses."""

import functools
import os

import tensorflow as tf

from dopamine_lm.errors import warn
from dopamine_lm.utils import machine_memory
from dopamine_lm.utils.machine_memory import require_fit, require_memory
from dopamine_lm.utils.nvidia import installed_gpus, visible_gpus


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = tf.config.threading.get_intra_op_parallelism_threads() or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0))
    return threads or cores


def accelerator_count() -> int:
    return sum(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def describe_device() -> str:
    if gpus := tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpus[0])
        return f"GPU 0 ({details.get('device_name', 'unnamed')})"
    threads = thread_count()
    return f"the CPU ({threads} {'threads' if threads > 1 else 'thread'})"


def warn_of_unusable_gpu() -> None:
    """TensorFlow falls back to the CPU when CUDA fails to load, and only its log says so."""
    if tf.config.list_physical_devices("GPU") or not visible_gpus():
        return
    if installed := installed_gpus():
        warn(
            f"This machine has {installed[0]}, which TensorFlow could not load, so the run uses the CPU. "
            "In your clone of dopamine_lm, run: pip install '.[gpu]'"
        )


def require_device_memory(needed: int, claim: str, advice: str) -> None:
    """Like `require_memory`, for weights and activations. They live on the first GPU, if there is one."""
    if gpus := tf.config.list_logical_devices("GPU"):
        require_fit(needed, _memory_limit(gpus[0].name), "the GPU", claim, advice)
    else:
        require_memory(needed, claim, advice)


def device_bytes() -> int:
    """Returns the memory for weights and activations: the first GPU's, or else the machine's."""
    gpus = tf.config.list_logical_devices("GPU")
    return _memory_limit(gpus[0].name) if gpus else machine_memory.machine_bytes()


@functools.cache
def _memory_limit(device: str) -> int:
    """Returns what TensorFlow may allocate there. Only a session tells, and it shares eager mode's allocators."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        return next(each.memory_limit_bytes for each in session.list_devices() if each.name.endswith(device))
