"""What differs on a GPU, as far as a machine without one can show it."""

import os
import sys

import numpy as np
import pytest
import tensorflow as tf
from toy_envs import Bandit

import dopamine_lm as dlm
from dopamine_lm.errors import UserError
from dopamine_lm.networks.encoders import MLP
from dopamine_lm.sweeps import pools, sweep
from dopamine_lm.sweeps.grid import Plan
from dopamine_lm.utils import machine_memory
from dopamine_lm.utils.compiled import Compiled, reporting_exhaustion


@pytest.mark.parametrize(
    "message",
    [
        "Failed copying input tensor from CPU:0 to GPU:0 in order to run _EagerConst: Dst tensor is not initialized.",
        "Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "CUDNN_STATUS_ALLOC_FAILED",
        "Failed to allocate scratch buffer for device 0",
    ],
)
def test_a_full_gpu_is_reported_as_out_of_memory(message):
    with pytest.raises(UserError, match=r"Out of memory\. Lower it") as caught, reporting_exhaustion("Lower it."):
        raise tf.errors.InternalError(None, None, message)
    assert message in str(caught.value)


def test_other_internal_errors_pass():
    with pytest.raises(tf.errors.InternalError), reporting_exhaustion():
        raise tf.errors.InternalError(None, None, "libdevice not found at ./libdevice.10.bc")


@pytest.mark.full
def test_a_compiled_function_that_exhausts_memory_names_the_settings():
    one = tf.Variable(1.0)
    huge = Compiled(lambda size: [tf.fill(size, one)], jit_compile=False)
    with pytest.raises(UserError, match=r"Out of memory\. Lower DQNAgent"):
        huge(np.int64([2**55]))


@pytest.fixture
def small_gpu(monkeypatch):
    """Lets the logical CPU device stand in for a GPU. TensorFlow gives it a memory limit of 0.27 GB."""
    listed = tf.config.list_logical_devices
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: listed("CPU"))


def wide_mlp():
    return MLP((1000,))


def test_an_update_must_fit_the_gpu_and_replay_need_not(small_gpu):
    with pytest.raises(UserError, match=r"needs at least 0\.4 GB, and the GPU has 0\.3 GB\. Lower DQNAgent"):
        dlm.DQNAgent(Bandit(), encoder=wide_mlp, batch_size=100_000).start_online()
    agent = dlm.DQNAgent(Bandit(), replay_capacity=10**7)  # 0.4 GB
    agent.start_online()
    assert agent.replay.capacity == 10**7


def test_an_update_that_fits_the_gpu_need_not_fit_the_host(small_gpu, monkeypatch):
    monkeypatch.setattr(machine_memory, "machine_bytes", lambda: 10**7)
    agent = dlm.DQNAgent(Bandit(), encoder=wide_mlp, batch_size=10_000)  # 40 MB of activations
    with pytest.raises(UserError, match=r"A replay of 1,000,000 observations .* this machine has"):
        agent.start_online()


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0", "0", "1", "1"]), ("3, GPU-a", ["3", "3", "GPU-a", "GPU-a"]), ("-1", ["-1"] * 4), ("", [""] * 4)],
)
def test_a_local_sweep_spreads_its_runs_over_the_gpus_that_it_may_use(tmp_path, monkeypatch, visible, expected):
    script(tmp_path / "nvidia-smi", "echo 'GPU 0: T4 (UUID: GPU-a)'; echo 'GPU 1: T4 (UUID: GPU-b)'")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    # In place of training, each run notes its GPU and waits until all four are running.
    seen = tmp_path / "seen"
    run = f"echo $CUDA_VISIBLE_DEVICES >> {seen}; while [ $(wc -l < {seen}) -lt 4 ]; do sleep 0.05; done"
    monkeypatch.setattr(sys, "executable", script(tmp_path / "python", run))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4), raising=False)
    jobs = Plan(seeds=range(4)).jobs(tmp_path / "sweep", tmp_path)
    statuses = sweep.run_sweep(tmp_path / "sweep", jobs, lambda: pools.LocalPool(4, None))
    assert [status.state for status in statuses] == ["done"] * 4
    assert sorted(seen.read_text().splitlines()) == expected
