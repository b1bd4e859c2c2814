"""SmolLM2-135M is cloned from logs in which a fifth of the episodes use a calculator, and then learns from reward.

python benchmarks/calculator.py RUNS_FOLDER tools|served SEED EPISODES [--split dev]

It prints the share of unseen products that the result gets right. Both ways use the seed's one clone.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from workers import calculator_task as task

import dopamine_lm as dlm

EXAMPLES = Path(__file__).parents[1] / "examples"
CLONING = {"Runner.num_iterations": 1, "Dataset.held_out_fraction": 0.0}  # 128 updates


def cloned(runs: Path, seed: int) -> Path:
    folder = runs / f"clone_{seed}"
    logs = runs / f"logs_{seed}.jsonl"
    runs.mkdir(parents=True, exist_ok=True)
    logs.write_text("".join(json.dumps(record) + "\n" for record in task.logs(seed)))
    dlm.train(folder, "generation/lora.gin", CLONING | {"Runner.dataset": str(logs)}, seed)
    return folder


def through_tools(runs: Path, seed: int, split: str, episodes: int) -> dict:
    folder = runs / f"tools_{seed}"
    settings = {
        "Runner.init_from": str(cloned(runs, seed)),
        "Runner.num_iterations": 1,
        "Runner.training_steps": episodes,
        "Runner.evaluation_episodes": 0,
    }
    tools = [task.multiply]
    prompts = task.rows(task.TRAINING)
    model = dlm.tune(folder, None, prompts, task.is_right, settings, seed, "generation/lora.gin", tools=tools)
    unseen = task.rows(task.unseen(split))
    answers = model.generate(unseen, seed=seed, tools=tools)
    samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
    return {
        "right": statistics.fmean(answer == row["answer"] for answer, row in zip(answers, unseen, strict=True)),
        "seconds": round(episodes / dlm.load_metrics(folder).steps_per_second.item()),
        "by_batch": np.reshape([each["reward"] for each in samples], (-1, 16)).mean(axis=1).tolist(),
    }


@contextlib.contextmanager
def server(*flags: object) -> Iterator[str]:
    command = [sys.executable, "-m", "dopamine_lm", "serve", "--port=0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as pool:
        try:
            line = next(line for line in process.stderr if line.startswith("Listening"))
            pool.submit(sys.stderr.writelines, process.stderr)
            yield re.search(r"http://[\d.:]+", line)[0]
        finally:
            process.terminate()  # which saves


def served(runs: Path, seed: int, split: str, episodes: int) -> dict:
    sys.path.append(str(EXAMPLES))
    import calculator_agent

    folder = runs / f"served_{seed}"
    settings = [f"Runner.init_from = {str(cloned(runs, seed))!r}", "Runner.num_iterations = 100"]  # the agent ends it
    flags = ["--gin_files=dialogue/online.gin", f"--seed={seed}", *(f"--gin_bindings={each}" for each in settings)]
    with server(f"--base_dir={folder}", *flags) as address:
        began = time.time()
        subprocess.run([sys.executable, EXAMPLES / "calculator_agent.py", address, str(episodes)], check=True)
        seconds = time.time() - began
    with server(f"--base_dir={folder}", "--no_train") as address, ThreadPoolExecutor(16) as pool:
        marks = list(pool.map(lambda pair: calculator_agent.play(address, *pair), task.unseen(split)))
    return {"right": statistics.fmean(marks), "seconds": round(seconds)}


if __name__ == "__main__":
    ways = {"tools": through_tools, "served": served}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("way", choices=ways)
    parser.add_argument("seed", type=int)
    parser.add_argument("episodes", type=int)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    options = parser.parse_args()
    result = ways[options.way](options.runs, options.seed, options.split, options.episodes)
    print(json.dumps({"way": options.way, "seed": options.seed, "episodes": options.episodes, **result}))
