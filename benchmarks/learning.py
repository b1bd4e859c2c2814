"""Trains the shipped configs that docs/results.md reports, evaluates each on new episodes, and writes baselines/.

python benchmarks/learning.py RUNS_FOLDER cartpole/dqn 'twc/*' [--seeds 0 1] [--core 0]

The folder keeps the runs, so the command continues where it was stopped.
"""

import argparse
import contextlib
import fnmatch
import io
import json
import os
import shlex
import statistics
import subprocess
from pathlib import Path

from experiments import EXPERIMENTS

from dopamine_lm import cli

CHECKOUT = Path(__file__).parents[1]
CURVE = ("steps", "train_return", "eval_return")


def dopamine_lm(arguments: list[str], folder: Path) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := cli.main([*arguments, f"--base_dir={folder}"]):
            raise SystemExit(status)
    return output.getvalue()


def as_flags(bindings: dict[str, str]) -> list[str]:
    return [part for name, value in bindings.items() for part in ("--gin_bindings", f"{name}={value}")]


def run(name: str, seed: int, runs: Path, commit: str) -> None:
    experiment, folder = EXPERIMENTS[name], runs / f"{name}_{seed}"
    train = ["train", "--gin_files", experiment.config, *as_flags(experiment.bindings), "--seed", str(seed)]
    evaluate = ["evaluate", "--episodes", str(experiment.episodes), "--checkpoint", experiment.checkpoint]
    evaluate += as_flags(experiment.final_bindings)
    dopamine_lm(train, folder)
    final = json.loads(dopamine_lm(evaluate, folder))
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = sum(rows[0]["steps"] / row["steps_per_second"] for row in rows)
    baseline = {
        "environment": experiment.environment,
        "config": experiment.config,
        "seed": seed,
        "commit": commit,
        "command": " && ".join(shlex.join(["dopamine-lm", *each, "--base_dir", "run"]) for each in (train, evaluate)),
        "cores": len(os.sched_getaffinity(0)),
        "training_seconds": round(seconds),
        "final_return": round(final["mean_return"], 2),
        "final_length": round(statistics.mean(final["lengths"]), 1),
        "final_episodes": experiment.episodes,
        **{column: [row[column] and round(row[column], 2) for row in rows] for column in CURVE},
    }
    path = CHECKOUT / f"baselines/{name}_{seed}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in baseline.items()) + "\n}\n")
    result = f"{baseline['final_return']} in {baseline['final_length']} steps"
    print(f"{name}, seed {seed}: {result}, after {seconds:.0f} s of training", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("experiments", nargs="+", help=f"names or patterns among: {' '.join(EXPERIMENTS)}")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--core", type=int, help="keeps to this one core, so that two commands can run side by side")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.experiments if not fnmatch.filter(EXPERIMENTS, pattern)]:
        parser.error(f"no experiment matches {unknown[0]}")
    if options.core is not None:
        os.sched_setaffinity(0, [options.core])
    head = subprocess.check_output(["git", "describe", "--always", "--abbrev=12"], cwd=CHECKOUT, text=True).strip()
    is_dirty = subprocess.run(["git", "diff", "--quiet", "HEAD", "--", ".", ":!baselines"], cwd=CHECKOUT).returncode
    for pattern in options.experiments:
        for match in fnmatch.filter(EXPERIMENTS, pattern):
            for number in options.seeds or range(EXPERIMENTS[match].seeds):
                run(match, number, options.runs, f"{head}-dirty" if is_dirty else head)
