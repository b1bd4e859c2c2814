"""Pools that execute a sweep's runs, on this machine's cores or on a Ray cluster."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dopamine_lm.errors import UserError, warn
from dopamine_lm.sweeps.grid import Job
from dopamine_lm.sweeps.worker import SECONDS_TO_SAVE, Ending, attempt
from dopamine_lm.utils.nvidia import visible_gpus
from dopamine_lm.workers.pool import connect_to_ray


class LocalPool:
    """Shares this machine's cores and GPUs among the runs."""

    def __init__(self, runs: int, cpus_per_run: int | None) -> None:
        cores = _usable_cores()
        self._threads = cpus_per_run or max(1, cores // runs)
        self._stop = threading.Event()
        runs_at_once = max(1, cores // self._threads)
        self._executor = concurrent.futures.ThreadPoolExecutor(runs_at_once)
        self._runs_on_gpu = dict.fromkeys(visible_gpus(), 0)
        self._lock = threading.Lock()

    def submit(self, job: Job) -> concurrent.futures.Future[Ending]:
        return self._executor.submit(self._attempt, job, Path.cwd())

    def ending(self, future: concurrent.futures.Future[Ending]) -> Ending:
        return future.result()

    def close(self) -> None:
        """Tells the runs in progress to save and stop."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._stop.set()
        self._executor.shutdown()

    def _attempt(self, job: Job, working_dir: Path) -> Ending:
        with self._least_busy_gpu() as gpu:
            return attempt(job, self._threads, working_dir, self._stop, gpu)

    @contextlib.contextmanager
    def _least_busy_gpu(self) -> Iterator[str | None]:
        """A run uses the first GPU that it sees, so each is shown only one."""
        if not self._runs_on_gpu:
            yield None
            return
        with self._lock:
            gpu = min(self._runs_on_gpu, key=self._runs_on_gpu.__getitem__)
            self._runs_on_gpu[gpu] += 1
        try:
            yield gpu
        finally:
            with self._lock:
                self._runs_on_gpu[gpu] -= 1


class RayPool:
    """Makes each attempt at a run a task on a Ray cluster."""

    def __init__(self, address: str, cpus_per_run: int, gpus_per_run: float) -> None:
        if gpus_per_run > 1 and not gpus_per_run.is_integer():
            raise UserError(f"--gpus_per_run is {gpus_per_run}. Ray shares out single GPUs only.")
        self._ray = connect_to_ray(address)
        self._threads = cpus_per_run
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        if not any(node.get("CPU", 0) >= cpus_per_run and node.get("GPU", 0) >= gpus_per_run for node in nodes):
            warn(f"No node has {cpus_per_run} CPUs and {gpus_per_run:g} GPUs. The runs wait until one joins.")
        # The sweep does the retrying, in the same way for both pools.
        self._attempt = self._ray.remote(num_cpus=cpus_per_run, num_gpus=gpus_per_run, max_retries=0)(attempt)
        self._gpus = None if gpus_per_run else ""  # Ray itself shows a task the GPUs that it asked for
        self._tasks: dict[concurrent.futures.Future[Ending], Any] = {}

    def submit(self, job: Job) -> concurrent.futures.Future[Ending]:
        task = self._attempt.remote(job, self._threads, Path.cwd(), gpus=self._gpus)
        future = task.future()
        self._tasks[future] = task
        return future

    def ending(self, future: concurrent.futures.Future[Ending]) -> Ending:
        try:
            return future.result()
        except self._ray.exceptions.RayTaskError as error:
            last_line = str(error).strip().rpartition("\n")[2]
            return Ending("failed", last_line)
        except self._ray.exceptions.RayError as error:
            reason = " ".join(str(error).split())
            return Ending("died", f"Ray lost its worker ({type(error).__name__}: {reason})")

    def close(self) -> None:
        for future, task in reversed(self._tasks.items()):  # queued tasks first, or they would take the freed slots
            if not future.done():
                self._ray.cancel(task)
        concurrent.futures.wait(self._tasks, SECONDS_TO_SAVE)
        self._ray.shutdown()


Pool = LocalPool | RayPool


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
