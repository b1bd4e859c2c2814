"""Prints a run's resident memory over ten times its config's usual length.

python benchmarks/flat_memory.py arrays|text

`text` never repeats an observation. Its model is a tiny frozen BERT, so that encoding them all takes minutes.
"""

import sys
import tempfile
from pathlib import Path

import gin
import psutil

import dopamine_lm as dlm

sys.path.append(str(Path(__file__).parents[1] / "tests"))


def measure(kind: str, scratch: Path) -> None:
    if kind == "text":
        import tiny_models

        tiny_models.save("bert", scratch / "model")
        changes = [
            "create_environment.name = 'toy_envs:toy/NovelText-v0'",
            f"TransformerEncoder.model_name = '{scratch}/model'",
        ]
        dlm.load_gin_configs(["text/maze.gin"], changes)
    else:
        dlm.load_gin_configs(["classic/dqn.gin"])
    usual_iterations = gin.query_parameter("Runner.num_iterations")
    gin.bind_parameter("Runner.num_iterations", 10 * usual_iterations)

    def report(metrics: dict) -> None:
        if (metrics["iteration"] + 1) % usual_iterations == 0:
            print(f"{metrics['steps']:>9,} steps: {psutil.Process().memory_info().rss / 1e6:.0f} MB", flush=True)

    dlm.Runner(scratch / "run", callbacks=[report]).run_experiment()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(sys.argv[1], Path(folder))
