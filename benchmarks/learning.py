"""Trains the configs of docs/reference/results.md, evaluates each on new episodes, and writes baselines/.

python benchmarks/learning.py RUNS_FOLDER cartpole/dqn 'twc/*' [--seeds 0 1] [--core 0]

Run it in the checkout's root. The folder keeps the runs, so the command continues where it was stopped.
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
from string import Template

from experiments import EXPERIMENTS, as_flags

from dopamine_lm import cli

CHECKOUT = Path(__file__).parents[1]
CURVE = ("steps", "train_return", "eval_return", "steps_per_second")


def dopamine_lm(arguments: list[str], places: dict[str, Path]) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := cli.main([Template(argument).substitute(places) for argument in arguments]):
            raise SystemExit(status)
    return output.getvalue()


def rounded(value: float, decimals: int) -> float:
    """Keeps more decimals of a small number."""
    return round(value, decimals) if abs(value) >= 0.1 else float(f"{value:.3g}")


def prepare(arguments: list[str], places: dict[str, Path]) -> dict | None:
    """Returns the summary of a data set, which is collected once for all the runs that use it."""
    if arguments[0] != "collect":
        dopamine_lm(arguments, places)
        return None
    summary = Path(Template(arguments[2]).substitute(places)).with_suffix(".summary")
    if not summary.exists():
        summary.write_text(dopamine_lm(arguments, places))
    return json.loads(summary.read_text())


def run(name: str, seed: int, runs: Path, words: Path, gin_folder: Path, commit: str) -> None:
    experiment = EXPERIMENTS[name]
    task, method = name.split("/")
    folder = runs / task / f"{experiment.run_of or method}_{seed}"
    places = {"RUN": folder, "DATA": runs / "data", "WORDS": words, "GIN": gin_folder}
    preparation = [shlex.split(command) for command in experiment.preparation]
    data = [summary for command in preparation if (summary := prepare(command, places))]
    files = [part for config in experiment.config.split() for part in ("--gin_files", config)]
    train = ["train", *files, *as_flags(experiment.bindings), "--seed", str(seed), "--base_dir", "$RUN"]
    evaluate = ["evaluate", "--episodes", str(experiment.episodes), "--checkpoint", experiment.checkpoint]
    evaluate += [*as_flags(experiment.final_bindings), "--base_dir", "$RUN"]
    if "benchmarks." in " ".join(experiment.bindings.values()):  # a module to import
        evaluate.append("--trust_code")
    dopamine_lm(train, places)
    final = json.loads(dopamine_lm(evaluate, places))
    shown = {"RUN": "run", "DATA": "data", "WORDS": "lmrl_wordle_431.txt", "GIN": "."}
    commands = [[Template(each).substitute(shown) for each in command] for command in (*preparation, train, evaluate)]
    others = {key: value for key, value in final.items() if key not in ("mean_return", "returns", "lengths")}
    if "minigrid" in experiment.config:  # it pays for success alone
        others["success"] = statistics.mean(score > 0 for score in final["returns"])
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = sum(rows[0]["steps"] / row["steps_per_second"] for row in rows)
    curve = CURVE if len(rows) > 1 and not experiment.run_of else ()  # a control has no curve of its own
    baseline = {
        "environment": experiment.environment,
        **({"game": experiment.game} if experiment.game else {}),
        "config": Template(experiment.config).substitute(shown),
        "seed": seed,
        "commit": commit,
        "command": " && ".join(shlex.join(["dopamine-lm", *command]) for command in commands),
        "cores": len(os.sched_getaffinity(0)),
        "training_seconds": round(seconds),
        "final_return": rounded(final["mean_return"], 3),
        "final_length": round(statistics.mean(final["lengths"]), 1),
        "final_episodes": experiment.episodes,
        **{f"final_{key}": round(value, 3) for key, value in others.items()},
        **({"data": data} if data else {}),
        **{column: [row[column] and rounded(row[column], 2) for row in rows] for column in curve},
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
    parser.add_argument("--words", type=Path, default="lmrl_wordle_431.txt", help="LMRL-Gym's list, for Wordle")
    parser.add_argument(
        "--gin_folder", type=Path, default=".", help="holds rainbow.gin of Dopamine's TensorFlow agents"
    )
    parser.add_argument("--core", type=int, help="keeps to this one core, so that two commands can run side by side")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.experiments if not fnmatch.filter(EXPERIMENTS, pattern)]:
        parser.error(f"no experiment matches {unknown[0]}")
    if options.core is not None:
        os.sched_setaffinity(0, [options.core])
    head = subprocess.check_output(["git", "describe", "--always", "--abbrev=12"], cwd=CHECKOUT, text=True).strip()
    is_dirty = subprocess.run(["git", "diff", "--quiet", "HEAD", "--", ".", ":!baselines"], cwd=CHECKOUT).returncode
    commit = f"{head}-dirty" if is_dirty else head
    for pattern in options.experiments:
        for match in fnmatch.filter(EXPERIMENTS, pattern):
            first = EXPERIMENTS[match].first_seed
            for number in options.seeds or range(first, first + EXPERIMENTS[match].seeds):
                run(match, number, options.runs, options.words, options.gin_folder, commit)
