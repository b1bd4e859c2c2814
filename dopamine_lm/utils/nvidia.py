"""Asks NVIDIA's driver for this machine's GPUs, without starting CUDA or TensorFlow."""

import itertools
import os
import subprocess


def installed_gpus() -> list[str]:
    """Returns names such as 'GPU 0: Tesla T4'."""
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):  # no driver
        return []
    return [line.partition(" (UUID")[0] for line in listed.splitlines() if line.startswith("GPU")]


def visible_gpus() -> list[str]:
    """Returns the GPUs that this process may use, each as CUDA_VISIBLE_DEVICES would name it."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [str(index) for index in range(len(installed_gpus()))]
    names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    # CUDA stops reading at an entry that names no device.
    return list(itertools.takewhile(lambda name: name and not name.startswith("-"), names))
