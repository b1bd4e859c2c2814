"""`dopamine-lm sweep`."""

import contextlib
import sys
from pathlib import Path

from absl import flags

from dopamine_lm.errors import UserError
from dopamine_lm.utils import strict_json

SUMMARY = "Train a grid of bindings and seeds, here or on a Ray cluster."
EXAMPLE = "dopamine-lm sweep --base_dir runs/s --gin_files classic/dqn.gin --grid 'DQNAgent.gamma = [0.9, 0.99]'"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("base_dir", None, "The folder for all the runs.", flag_values=values)
    flags.DEFINE_string("sweep_file", None, "TOML, with gin_files, gin_bindings, grid and seeds.", flag_values=values)
    flags.DEFINE_multi_string("gin_files", [], "For every run.", flag_values=values)
    flags.DEFINE_multi_string("gin_bindings", [], "For every run.", flag_values=values)
    flags.DEFINE_multi_string("grid", [], "An axis, such as 'DQNAgent.gamma = [0.9, 0.99]'.", flag_values=values)
    flags.DEFINE_list("seeds", [], "Such as 0,1,2. By default 0.", flag_values=values)
    flags.DEFINE_integer("cpus_per_run", None, "By default a share of the cores, and on Ray 1.", 1, flag_values=values)
    flags.DEFINE_float("gpus_per_run", 0, "On Ray.", 0, flag_values=values)
    flags.DEFINE_string("ray_address", None, "A Ray cluster's HOST:PORT, or auto.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    from dopamine_lm.sweeps import folder, grid, pools, sweep

    if not all(seed.isdecimal() for seed in values.seeds):
        raise UserError(f"--seeds takes whole numbers, such as 0,1,2, and not {','.join(values.seeds)}.")
    if values.gpus_per_run and not values.ray_address:
        raise UserError("--gpus_per_run needs --ray_address. Local runs share whatever GPUs they see.")
    seeds = [int(seed) for seed in values.seeds]
    plan = grid.Plan(values.gin_files, values.gin_bindings, values.grid, seeds)
    base_dir = Path(values.base_dir).expanduser().absolute()
    if values.sweep_file:
        sweep_file = Path(values.sweep_file).expanduser()
        jobs = plan.jobs_after(sweep_file, base_dir)
    else:
        jobs = plan.jobs(base_dir, beside=Path())

    def create_pool() -> pools.Pool:
        if values.ray_address:
            return pools.RayPool(values.ray_address, values.cpus_per_run or 1, values.gpus_per_run)
        return pools.LocalPool(len(jobs), values.cpus_per_run)

    with contextlib.redirect_stdout(sys.stderr):  # Ray prints there when a node dies
        statuses = sweep.run_sweep(base_dir, jobs, create_pool)
    for status in statuses:
        print(strict_json.dumps(status.summary()))
    failures = sum(status.state == "failed" for status in statuses)
    if failures:
        raise UserError(f"{failures} of {len(jobs)} runs failed. Each one's output is in its folder's {folder.LOG}.")
