"""Trains the shipped configs that docs/results.md reports, evaluates each on new episodes, and writes baselines/.

python benchmarks/learning.py RUNS_FOLDER cartpole/dqn acrobot/rainbow [--seeds 0 1] [--core 0]

The folder keeps the runs, so the command continues where it was stopped.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
CLASSIC = {"cartpole": "CartPole-v1", "acrobot": "Acrobot-v1", "mountaincar": "MountainCar-v0"}
# A config, an environment, how many seeds, and how many episodes the final evaluation has.
EXPERIMENTS = {
    "maze/dqn": ("text/maze.gin", "dopamine_lm/Maze-v0", 3, 25),
    **{
        f"{task}/{agent}": (f"classic/{agent}.gin", name, 5, 100)
        for task, name in CLASSIC.items()
        for agent in ("dqn", "rainbow")
    },
    **{f"{game.lower()}/laptop": ("atari100k/laptop.gin", game, 1, 30) for game in ("RoadRunner", "KungFuMaster")},
}
CURVE = ("steps", "train_return", "eval_return")


def dopamine_lm(arguments: list[str], folder: Path, core: int | None) -> str:
    command = [str(Path(sys.executable).with_name("dopamine-lm")), *arguments, f"--base_dir={folder}"]
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    return subprocess.run([*pinned, *command], check=True, stdout=subprocess.PIPE, text=True).stdout


def run(experiment: str, seed: int, runs: Path, commit: str, core: int | None) -> None:
    config, environment, _, episodes = EXPERIMENTS[experiment]
    folder = runs / f"{experiment}_{seed}"
    train = ["train", "--gin_files", config, "--gin_bindings", f'create_environment.name="{environment}"']
    train, evaluate = [*train, "--seed", str(seed)], ["evaluate", "--episodes", str(episodes)]
    dopamine_lm(train, folder, core)
    final = json.loads(dopamine_lm(evaluate, folder, core))
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = sum(rows[0]["steps"] / row["steps_per_second"] for row in rows)
    baseline = {
        "environment": environment,
        "config": config,
        "seed": seed,
        "commit": commit,
        "command": " && ".join(shlex.join(["dopamine-lm", *each, "--base_dir", "run"]) for each in (train, evaluate)),
        "cores": len(os.sched_getaffinity(0)) if core is None else 1,
        "training_seconds": round(seconds),
        "final_return": round(final["mean_return"], 2),
        "final_episodes": episodes,
        **{name: [row[name] and round(row[name], 2) for row in rows] for name in CURVE},
    }
    path = CHECKOUT / f"baselines/{experiment}_{seed}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in baseline.items()) + "\n}\n")
    print(f"{experiment}, seed {seed}: {baseline['final_return']} after {seconds:.0f} s of training", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--core", type=int, help="keeps to this one core, so that two commands can run side by side")
    options = parser.parse_args()
    head = subprocess.check_output(["git", "describe", "--always", "--dirty", "--abbrev=12"], cwd=CHECKOUT, text=True)
    for name in options.experiments:
        for number in options.seeds or range(EXPERIMENTS[name][2]):
            run(name, number, options.runs, head.strip(), options.core)
