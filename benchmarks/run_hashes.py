"""Trains a short run of every kind, stops and continues it, and prints hashes of its weights and its results.

python benchmarks/run_hashes.py NEW_FOLDER [KIND...] > hashes.txt

A change that must not alter what is learned prints the same lines before and after, on the same machine.
"""

import contextlib
import hashlib
import json
import shutil
import sys
from pathlib import Path

import gymnasium

import dopamine_lm as dlm
from dopamine_lm.runs.folder import RunFolder

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.append(str(TESTS))

import stored_runs as stored  # noqa: E402
from helpers import bindings, flags, rows  # noqa: E402

MODELS = str(TESTS / "fixtures/models")
VARYING_METRICS = ("steps_per_second", "cache_hits", "cache_misses")
COMPLETIONS = [{"prompt": "go north", "completion": " the door" * (n % 4), "reward": n % 3} for n in range(20)]
UNSCORED = [{"prompt": "go", "completion": "north " * (n % 7 + 1)} for n in range(20)]
CARTPOLE_LOGS = [
    {"observations": [[n, 0, 1, 0], [0, n, 0, 1], [1, 1, 0, n]], "actions": [n % 2, 1], "rewards": [1, n]}
    | {"terminated": bool(n % 3)}
    for n in range(10)
]


def lines(records: list[dict]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def changed(kind: str, changes: dict) -> tuple:
    files, settings, inputs = stored.RUNS[kind]
    return files, settings | changes, inputs


REFUSED_TODAY = ("idle_average", "normalized")
RUNS = {kind: run for kind, run in stored.RUNS.items() if kind not in REFUSED_TODAY} | {
    "ilql": (*stored.RUNS["ilql"][:2], {"completions.jsonl": lines(COMPLETIONS)}),
    "repeated_actions": (["classic/mountain_car.gin"], stored.SMALL, {}),
    "workers": (["classic/dqn.gin"], stored.SMALL | {"Runner.num_workers": 2}, {}),
    "resets": (
        ["atari100k/bbf.gin"],
        stored.ATARI
        | {"create_environment.name": "Pong", "ImpalaCNN.channels": (2, 2, 2), "QHead.shared_sizes": (2,)}
        | {"SPRLoss.steps": 1, "ShrinkAndPerturb.period": 50, "AnnealReturns.final_horizon": 1},
        {},
    ),
    "novelty": changed("text_actions", {"DQNAgent.novelty_bonus": 0.5}),
    "cloned_completions": (
        ["generation/lora.gin"],
        stored.OFFLINE | stored.LORA | {"Runner.dataset": "unscored.jsonl"},
        {"unscored.jsonl": lines(UNSCORED)},
    ),
    "rewarded_completions": (
        ["generation/lora.gin"],
        stored.OFFLINE | stored.LORA | {"Runner.dataset": "completions.jsonl"},
        {"completions.jsonl": lines(COMPLETIONS)},
    ),
    "logs_and_environment": (
        ["classic/dqn.gin", "offline/cql.gin"],
        stored.OFFLINE | {"MLP.hidden_sizes": (4,), "Runner.dataset": "logs.jsonl", "Runner.evaluation_episodes": 2},
        {"logs.jsonl": lines(CARTPOLE_LOGS)},
    ),
    "partner": changed(
        "dialogue",
        {
            "create_environment.name": "dopamine_lm/GuessMyCity-v0",
            "ModelPartner.model_name": "MODELS/gpt2",
            "ModelPartner.max_new_tokens": 5,
        },
    ),
    "forked": changed("rainbow", {"Runner.fork_from": "../rainbow/run"}),
    "started_from_weights": changed("rainbow", {"Runner.init_from": "../rainbow/run"}),
    "started_from_adapters": changed("dialogue", {"Runner.init_from": "../cloned_completions/run"}),
}


def train(kind: str) -> list:
    files, settings, inputs = RUNS[kind]
    for name, text in inputs.items():
        Path(name).write_text(text)
    given = [binding.replace("MODELS", "../models") for binding in bindings(settings)]
    if kind == "partner":
        given.append("create_environment.kwargs = {'partner': @ModelPartner()}")
    for iterations in (1, 2):
        dlm.train("run", files, [*given, f"Runner.num_iterations = {iterations}"])
    return [dlm.evaluate("run", episodes=2, trust_code=True)]


def serve() -> list:
    for iterations in (1, 2):
        stored.serve(
            "run", "--gin_files=classic/dqn.gin", *flags(stored.SERVED | {"Runner.num_iterations": iterations})
        )
    return stored.behaviour("run")


def drive() -> list:
    env = gymnasium.make("CartPole-v1")
    dlm.load_gin_configs("classic/dqn.gin", ["DQNAgent.min_replay_history = 20", "Runner.training_steps = 40"])
    actions = []
    with dlm.Runner("run").open_agent(env.observation_space, env.action_space) as agent:
        for seed in range(12):
            agent.eval_mode = seed % 4 == 3
            actions.append(agent.begin_episode(env.reset(seed=seed)[0]))
            for _ in range(7):
                observation, reward, *_ = env.step(actions[-1])
                actions.append(agent.step(reward, observation))
            agent.end_episode(0.0)
    return actions


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def hashes(results: list) -> dict[str, str]:
    weights = RunFolder.existing("run").policy("latest")[1]
    samples = Path("run/samples.jsonl")
    metrics = [{name: row[name] for name in row if name not in VARYING_METRICS} for row in rows("run")]
    return {
        "weights": digest({name: array.tobytes().hex() for name, array in weights.items()}),
        "metrics": digest(metrics),
        "samples": digest(samples.read_text() if samples.exists() else ""),
        "config": digest(Path("run/config.gin").read_text().replace(str(Path.cwd().parent), "")),
        "results": digest(results),
    }


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    shutil.copytree(MODELS, root / "models")
    others = {"served": serve, "own_loop": drive}
    for name in sys.argv[2:] or [*RUNS, *others]:
        (root / name).mkdir()
        with contextlib.chdir(root / name):
            found = hashes(others[name]() if name in others else train(name))
        print(name, *(f"{part}={value}" for part, value in found.items()), flush=True)
