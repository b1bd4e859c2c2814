"""Sets offline/cql.gin and our estimate of a policy's return beside d3rlpy's discrete CQL and FQE, on the same logs.

python benchmarks/against_d3rlpy.py --d3rlpy_python PYTHON search returns estimates fine_tune report

PYTHON is that of an environment with d3rlpy. `search` tries d3rlpy's settings on other logs than those reported.
`returns` is timed, so let nothing else run. Results go to benchmarks/against_d3rlpy.json, and one that is there already
is skipped.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import filelock
import numpy as np
import pandas
from workers.logged_problems import PROBLEMS, true_returns, write_logs

import dopamine_lm as dlm

HERE = Path(__file__).parent
RESULTS = HERE / "against_d3rlpy.json"
SEEDS = (0, 1, 2)
SEARCH_SEED = 100
SEARCHED = ("inventory", "cartpole")
# Its default of 8,000 updates between copies of the target would leave no time to bootstrap.
CQL_GRID = [
    {"alpha": alpha, "learning_rate": rate, "batch_size": 64, "target_update_interval": 160}
    for alpha, rate in [(1.0, 3e-4), (0.2, 3e-4), (0.05, 3e-4), (0.2, 1e-3)]
]
CQL_GRID += [  # with what helped ours
    {**CQL_GRID[0], "alpha": alpha, "learning_rate": rate, "n_steps": 3, "layer_norm": layer_norm}
    for alpha, rate, layer_norm in [(0.2, 3e-4, False), (0.05, 3e-4, False), (0.05, 3e-4, True), (0.05, 1e-3, True)]
]
FQE_GRID = [
    {"learning_rate": rate, "target_update_interval": interval}
    for rate, interval in [(1e-4, 20), (1e-3, 20), (3e-4, 5)]
]
POLICIES = list(itertools.product(("cql", "implicit", "monte_carlo", "cloning"), (64, 512, 8000)))  # by updates
SEARCH_POLICIES = [("cql", 8000), ("cloning", 8000)]


def results() -> dict:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def measure(name: str, function, *arguments) -> None:
    if name in results():
        return
    with tempfile.TemporaryDirectory() as scratch:
        result = function(Path(scratch), *arguments)
    with filelock.FileLock(RESULTS.with_suffix(".lock")):
        entries = sorted((results() | {name: result}).items())
        RESULTS.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in entries) + "\n}\n")
    print(name, result, flush=True)


def logs_in(folder: Path, problem: str, seed: int) -> str:
    write_logs(problem, seed, folder / "logs.npz")
    return str(folder / "logs.npz")


def d3rlpy(python: str, **job) -> dict:
    command = [python, HERE / "workers/d3rlpy_agents.py", json.dumps(job)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def their_run(folder: Path, python: str, problem: str, seed: int, cql: dict, fqe: dict | None = None) -> dict:
    return d3rlpy(python, problem=problem, logs=logs_in(folder, problem, seed), seed=seed, cql=cql, fqe=fqe)


def our_run(folder: Path, problem: str, seed: int) -> dict:
    logs = logs_in(folder, problem, seed)
    started = time.perf_counter()
    metrics = dlm.train(folder / "run", "offline/cql.gin", {"Runner.dataset": logs}, seed)
    result = {"seconds": time.perf_counter() - started, "estimate": metrics.eval_estimated_return.max()}
    result["learning_seconds"] = (metrics.steps[0] / metrics.steps_per_second).sum()
    result["latest"] = true_returns(problem, dlm.load_policy(folder / "run").act_batch)["return"]
    return result | true_returns(problem, dlm.load_policy(folder / "run", "best").act_batch)


def both_estimates(folder: Path, python: str, problem: str, seed: int, policies: list, fqe_grid: list) -> dict:
    """Both sides judge the same policies, which are ours."""
    logs = logs_in(folder, problem, seed)
    found = {}
    actions = {}
    for method, updates in policies:
        name = f"{method} {updates}"
        settings = {"Runner.dataset": logs, "Runner.num_iterations": 1, "Runner.training_steps": updates}
        last = dlm.train(folder / name, f"offline/{method}.gin", settings, seed).iloc[-1]
        policy = dlm.load_policy(folder / name)
        actions[name] = policy.act_batch(np.load(logs)["observations"])
        found[name] = {"ours": last.eval_estimated_return, "support": last.eval_support, "logged": last.logged_return}
        found[name] |= true_returns(problem, policy.act_batch)
        if updates == 8000 and seed != SEARCH_SEED:
            found[name]["interval"] = dlm.evaluate(folder / name)["interval"]
    np.savez(folder / "actions.npz", **actions)
    for fqe in fqe_grid:
        for name, estimate in d3rlpy(python, logs=logs, seed=seed, policies=f"{folder}/actions.npz", fqe=fqe).items():
            found[name].setdefault("d3rlpy", []).append(estimate)
    return found


def fine_tuned(folder: Path, problem: str, seed: int) -> dict:
    """Plays the same 200 episodes before fine-tuning and after every 2,500 steps."""
    dlm.train(folder / "logged", "offline/cql.gin", {"Runner.dataset": logs_in(folder, problem, seed)}, seed)
    settings = {"Runner.init_from": folder / "logged", "create_environment.name": PROBLEMS[problem][0]}
    settings |= {"Runner.num_iterations": 20, "Runner.training_steps": 2500, "Runner.keep_every": 1}
    metrics = dlm.train(folder / "run", "offline/fine_tune.gin", settings | {"Runner.evaluation_episodes": 0}, seed)
    policies = [dlm.load_policy(folder / "logged")]
    policies = itertools.chain(policies, (dlm.load_policy(folder / "run", each) for each in range(20)))
    curve = [true_returns(problem, policy.act_batch, beyond_the_limit=False)["return"] for policy in policies]
    return {"returns": np.round(curve).tolist(), "train_returns": metrics.train_return.dropna().round().tolist()}


def best_settings() -> tuple[dict, dict]:
    """Returns d3rlpy's CQL with the highest mean share of the best return, and its FQE with the least mean error."""
    found = results()
    returns = np.array([[found[f"search cql {p} {i}"]["return"] for i in range(len(CQL_GRID))] for p in SEARCHED])
    judged = [each for problem in SEARCHED for each in found[f"search fqe {problem}"].values()]
    errors = [np.abs(np.array(each["d3rlpy"]) / each["unlimited"] - 1) for each in judged]
    shares = returns / returns.max(axis=1, keepdims=True)
    return CQL_GRID[shares.mean(axis=0).argmax()], FQE_GRID[np.mean(errors, axis=0).argmin()]


def search(python: str) -> None:
    for problem in SEARCHED:
        for index, cql in enumerate(CQL_GRID):
            measure(f"search cql {problem} {index}", their_run, python, problem, SEARCH_SEED, cql)
        measure(f"search fqe {problem}", both_estimates, python, problem, SEARCH_SEED, SEARCH_POLICIES, FQE_GRID)


def returns(python: str) -> None:
    dlm.load_gin_configs()  # neither side's imports are timed
    for problem, seed in itertools.product(PROBLEMS, SEEDS):
        measure(f"ours {problem} {seed}", our_run, problem, seed)
        cql, fqe = best_settings()
        measure(f"d3rlpy {problem} {seed}", their_run, python, problem, seed, cql, None if seed else fqe)


def estimates(python: str) -> None:
    for problem in PROBLEMS:
        measure(f"estimates {problem}", both_estimates, python, problem, 0, POLICIES, [best_settings()[1]])


def fine_tune(python: str) -> None:
    for problem, seed in [*(("inventory", seed) for seed in SEEDS), ("bearing", 0), ("cartpole", 0)]:
        measure(f"fine_tune {problem} {seed}", fine_tuned, problem, seed)


def report(python: str) -> None:
    found = results()
    print("d3rlpy's settings:", *best_settings())
    runs = {name: each for name, each in found.items() if name.startswith(("ours", "d3rlpy"))}
    print(pandas.DataFrame(runs).T.to_string(float_format="{:.5g}".format))
    for problem in PROBLEMS:
        table = pandas.DataFrame(found[f"estimates {problem}"].values(), found[f"estimates {problem}"].keys())
        table["d3rlpy"] = table.d3rlpy.str[0]
        print(problem, table.to_string(float_format="{:.5g}".format), sep="\n")
        for side, truth in (("ours", table.discounted), ("d3rlpy", table.unlimited)):  # d3rlpy knows no time limit
            errors = (table[side] / truth - 1).abs()
            correlation = table[side].rank().corr(truth.rank())
            print(f"{side}: rank correlation {correlation:.2f}, median error {errors.median():.1%},", end=" ")
            print(f"{(errors <= 0.1).sum()} within 10%, picks {table[side].idxmax()}")
    for name in (name for name in found if name.startswith("fine_tune")):
        start, *later = found[name]["returns"]
        print(f"{name}: from {start:.5g} to {later[-1]:.5g}, at least {min(later):.5g}")


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (search, returns, estimates, fine_tune, report)}
    parser = argparse.ArgumentParser()
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--d3rlpy_python")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The logs support only")
    for stage in arguments.stages:
        stages[stage](arguments.d3rlpy_python)
