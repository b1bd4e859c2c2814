"""Trains with generation/lora.gin, and prints a line of JSON for each evaluation.

python benchmarks/workers/ours_lora.py TASK SPLIT RATE SEED CALLS [CALLS ...]

The counts of calls are multiples of the first, each one more than the last.
"""

import functools
import json
import sys
import tempfile
import time

import psutil
from tuning_tasks import BLOCKS, EVALUATED, MODEL, NEW_TOKENS, RANK, TASKS, prompts

import dopamine_lm as dlm
from dopamine_lm.core.experiment import Experiment
from dopamine_lm.writing.generation import Generation


def main(task: str, split: str, rate: str, seed: str, *calls: str) -> None:
    clock_zero = psutil.Process().create_time()
    evaluate = Experiment._evaluate

    def evaluate_off_the_clock(experiment: Experiment, *arguments):
        nonlocal clock_zero
        began = time.time()
        metrics, evaluation = evaluate(experiment, *arguments)
        point = {"calls": experiment._source.steps, "seconds": began - clock_zero}
        point |= {"reward": sum(each.score for each in evaluation.outcomes) / EVALUATED, "kl": evaluation.metrics["kl"]}
        samples = [line.rpartition(" -> ")[2] for line in evaluation.texts["Eval/Samples"].split("\n")]
        print(json.dumps(point | {"samples": samples}), flush=True)
        clock_zero += time.time() - began
        return metrics, evaluation

    Experiment._evaluate = evaluate_off_the_clock
    settings = {
        "TransformerEncoder.model_name": MODEL,
        "Lora.rank": RANK,
        "Lora.blocks": BLOCKS,
        "Decoding.max_new_tokens": NEW_TOKENS,
        "Adam.learning_rate": float(rate),
        "Runner.seed": int(seed),
        "Runner.training_steps": int(calls[0]),
        "Runner.num_iterations": len(calls),
        "Runner.evaluation_episodes": EVALUATED,
    }
    dlm.load_gin_configs("generation/lora.gin", [f"{name} = {value!r}" for name, value in settings.items()])
    train, held_out = prompts(task, split)
    generation = functools.partial(Generation, iter(train), TASKS[task][1], iter(held_out))
    with tempfile.TemporaryDirectory() as scratch:
        dlm.Runner(scratch, generation=generation).run_experiment()


if __name__ == "__main__":
    main(*sys.argv[1:])
