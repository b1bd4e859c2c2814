"""Reports the device and the number of threads that TensorFlow uses."""

import contextlib
import os
import shutil
import subprocess

import tensorflow as tf

from dopamine_lm.errors import warn


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = tf.config.threading.get_intra_op_parallelism_threads() or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0))
    return threads or cores


def accelerator_count() -> int:
    return sum(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def describe_device() -> str:
    for gpu in tf.config.get_visible_devices("GPU"):
        return f"GPU 0 ({tf.config.experimental.get_device_details(gpu).get('device_name', 'unnamed')})"
    return f"the CPU ({thread_count()} thread{'s' * (thread_count() > 1)})"


def warn_of_unusable_gpu() -> None:
    """TensorFlow falls back to the CPU when CUDA fails to load, and only its log says so."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or tf.config.list_physical_devices("GPU") or not shutil.which("nvidia-smi"):
        return
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
        if listed.startswith("GPU"):
            warn(
                f"This machine has {listed.split(' (UUID')[0]}, which TensorFlow could not load, so the run uses the "
                "CPU. In your clone of dopamine_lm, run: pip install '.[gpu]'"
            )
