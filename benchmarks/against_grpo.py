"""Sets generation/lora.gin beside TRL's GRPO, with the same model, adapters, prompts and rewards.

python benchmarks/against_grpo.py --trl_python PYTHON search final plot

PYTHON is that of an environment with torch, trl and peft. `search` tries each side's learning rates on the dev
prompts. `final` runs the best on the test prompts, and is timed, so let nothing else run. Results go to
benchmarks/against_grpo.json, and a run that is there already is skipped.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import filelock
import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/against_grpo.json"
TASKS = ("sums", "json")
SEEDS = (0, 1, 2)
SEARCH_SEED = 10
RATES = (3e-4, 1e-3, 3e-3, 1e-2)
WORKERS = {"ours": "ours_lora.py", "grpo": "trl_grpo.py"}
# The counts of reward calls at which a run evaluates. It ends at the last.
SEARCH_CALLS = (384,)
FINAL_CALLS = (128, 256, 384)


def results() -> dict[str, list[dict]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def run(python: str, side: str, task: str, split: str, rate: float, seed: int, calls: tuple[int, ...]) -> None:
    name = f"{side} {task} {split} {rate} {seed}"
    if name in results():
        return
    command = [python, ROOT / "benchmarks/workers" / WORKERS[side], *map(str, (task, split, rate, seed, *calls))]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    curve = [json.loads(line) for line in lines if line.startswith('{"calls"')]
    for point in curve if split == "dev" else ():
        del point["seconds"]  # searches may run side by side
    with filelock.FileLock(RESULTS.with_suffix(".lock")):
        entries = sorted((results() | {name: curve}).items())
        RESULTS.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in entries) + "\n}\n")
    print(name, curve[-1], flush=True)


def best_rate(side: str, task: str) -> float:
    return max(RATES, key=lambda rate: results()[f"{side} {task} dev {rate} {SEARCH_SEED}"][-1]["reward"])


def plot() -> None:
    labels = {"calls": "reward calls", "seconds": "seconds from launch", "kl": "KL to the untuned model (nats)"}
    figure, axes = plt.subplots(len(TASKS), len(labels), figsize=(11, 6), sharey=True, layout="constrained")
    for (row, task), (colour, side) in itertools.product(enumerate(TASKS), enumerate(WORKERS)):
        rate = best_rate(side, task)
        curves = [results()[f"{side} {task} test {rate} {seed}"] for seed in SEEDS]
        for points in zip(*curves, strict=True):
            means = {key: round(statistics.fmean(point[key] for point in points), 3) for key in (*labels, "reward")}
            print(task, side, rate, means, [round(point["reward"], 3) for point in points])
        for axis, (key, label) in zip(axes[row], labels.items(), strict=True):
            for curve in curves:
                line = [[point[name] for point in curve] for name in (key, "reward")]
                axis.plot(*line, f"C{colour}o-", markersize=3, label=side if curve is curves[0] else None)
            axis.set(xlabel=label, ylim=(0, 1.03))
        axes[row, 0].set_ylabel(f"{task}: reward on the test prompts")
    for axis in axes.flat:
        axis.set_xlim(left=0)
    axes[0, 0].legend(title="a line for each seed")
    figure.savefig(ROOT / "docs/reference/against_grpo.png", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=["search", "final", "plot"])
    parser.add_argument("--trl_python", default=sys.executable)
    parser.add_argument("--sides", nargs="+", default=list(WORKERS), choices=list(WORKERS))
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    options = parser.parse_args()
    pythons = {"ours": sys.executable, "grpo": options.trl_python}
    if "search" in options.stages:
        for side, task, rate in itertools.product(options.sides, options.tasks, RATES):
            run(pythons[side], side, task, "dev", rate, SEARCH_SEED, SEARCH_CALLS)
    if "final" in options.stages:
        for seed, task, side in itertools.product(SEEDS, options.tasks, options.sides):
            run(pythons[side], side, task, "test", best_rate(side, task), seed, FINAL_CALLS)
    if "plot" in options.stages:
        plot()
