"""Prints what one process holds as it makes run after run, as under a tuner such as Optuna.

python benchmarks/many_runs.py cartpole|text|lora [CALLS]

The runs are tiny, and each has a learning rate of its own, so nearly all their time goes to compiling.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import psutil

import dopamine_lm as dlm
from dopamine_lm.utils.machine_memory import memory_map_count

sys.path.append(str(Path(__file__).parents[1] / "tests"))

SHORT = {
    "Runner.num_iterations": 1,
    "Runner.training_steps": 32,
    "Runner.num_envs": 4,
    "Runner.evaluation_episodes": 4,
    "DQNAgent.min_replay_history": 8,
    "DQNAgent.batch_size": 4,
}
FAMILIES = {"text": "bert", "lora": "llama"}


def length(prompts: list[str], completions: list[str], **columns: object) -> list[int]:
    return [len(completion) for completion in completions]


def run(kind: str, folder: Path, model: Path, number: int) -> None:
    settings = {**SHORT, "Adam.learning_rate": 1e-4 * (1 + number / 1000)}
    if kind == "cartpole":
        dlm.train(folder, "agents/dqn.gin", {**settings, "create_environment.name": "CartPole-v1"})
    elif kind == "text":
        dlm.train(folder, "text/maze.gin", {**settings, "TransformerEncoder.model_name": str(model)})
    else:
        settings["Decoding.max_new_tokens"] = 4
        dlm.tune(folder, model, ["go north", "open the door"], length, settings, gin_files="generation/lora.gin")


def measure(kind: str, calls: int, model: Path) -> None:
    if kind in FAMILIES:
        import tiny_models

        tiny_models.save(FAMILIES[kind], model)
    process = psutil.Process()
    for number in range(1, calls + 1):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            run(kind, Path(folder), model, number)
        megabytes = process.memory_info().rss / 1e6
        maps = memory_map_count()
        print(f"call {number:>3}: {megabytes:,.0f} MB, {maps:,} maps, {process.num_threads()} threads", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 500, Path(scratch) / "model")
