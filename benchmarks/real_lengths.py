"""Times a batch of long prompts and completions, beside a step of TRL's GRPO with the same model and adapters.

python benchmarks/real_lengths.py TRL_PYTHON

TRL_PYTHON is that of an environment with torch, trl and peft. A batch is 16 different prompts of about 300 tokens,
which share a system message, and 128 new tokens for each. The first batch compiles, and is given apart. Run nothing
else meanwhile.
"""

import functools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).parent / "workers"))

from tuning_tasks import BLOCKS, MODEL, RANK

BATCH = 16
BATCHES = 3
NEW_TOKENS = 128
SYSTEM = "You write for a magazine about the sea. " + " ".join(
    f"Rule {number} is that a story names its ship, its captain and its port." for number in range(1, 13)
)
REQUEST = (
    "Here is the log of voyage {0}. The ship left at dawn with {0} barrels of salt, and met a storm on the third day. "
    "The cook fell ill, the mast cracked, and a stowaway was found in the hold. Tell all of it as a very long story."
)
CHATS = [
    [{"role": "system", "content": SYSTEM}, {"role": "user", "content": REQUEST.format(number)}]
    for number in range(1000, 3000)
]
SAMPLED_AT: list[tuple[float, float]] = []  # when each batch's sampling began and ended
LENGTHS: list[int] = []


def vowels(prompts, completions, completion_ids, **kwargs) -> list[float]:
    if len(completions) == BATCH:
        LENGTHS.extend(map(len, completion_ids))
    return [completion[0]["content"].count("e") / NEW_TOKENS for completion in completions]


def timed(sample: Callable) -> Callable:
    @functools.wraps(sample)
    def timed_sample(*arguments, **keywords):
        began = time.perf_counter()
        result = sample(*arguments, **keywords)
        SAMPLED_AT.append((began, time.perf_counter()))
        return result

    return timed_sample


def ours(scratch: str) -> float:
    """Trains with generation/lora.gin, and returns when its last update ended."""
    import dopamine_lm as dlm
    from dopamine_lm.core.agent import DQNAgent
    from dopamine_lm.writing.sampling import PromptSampler

    learn = DQNAgent.learn
    learned_at = []

    def noted_learn(agent: DQNAgent) -> None:
        learn(agent)
        learned_at.append(time.perf_counter())

    DQNAgent.learn = noted_learn
    PromptSampler.complete = timed(PromptSampler.complete)
    settings = [f"Lora.rank = {RANK}", f"Lora.blocks = {BLOCKS}", f"Decoding.max_new_tokens = {NEW_TOKENS}"]
    settings += ["Runner.num_iterations = 1", f"Runner.training_steps = {BATCH * BATCHES}"]
    settings += ["Runner.evaluation_episodes = 0"]
    dlm.tune(scratch, MODEL, CHATS, vowels, settings, 0, "generation/lora.gin")
    return learned_at[-1]


def grpo(scratch: str) -> float:
    """Its groups are the smallest that it takes, so that it reads 8 different prompts."""
    import datasets
    import transformers
    from trl_grpo import new_trainer

    generate = transformers.GenerationMixin.generate
    transformers.GenerationMixin.generate = timed(generate)
    data = datasets.Dataset.from_list([{"prompt": chat} for chat in CHATS])
    sizes = {"per_device_train_batch_size": BATCH, "num_generations": 2, "max_completion_length": NEW_TOKENS}
    new_trainer(scratch, data, vowels, max_steps=BATCHES, **sizes).train()
    return time.perf_counter()


def measure(side: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ended = {"ours": ours, "grpo": grpo}[side](scratch)
    starts = [began for began, _ in SAMPLED_AT]
    figures = {
        "sampling": [end - began for began, end in SAMPLED_AT],
        "batch": [end - began for began, end in zip(starts, [*starts[1:], ended], strict=True)],
        "new_tokens": statistics.fmean(LENGTHS),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }
    print(json.dumps(figures))


def compare(trl_python: str) -> None:
    sides = {}
    for side, python in (("ours", sys.executable), ("grpo", trl_python)):
        output = subprocess.run([python, __file__, side], stdout=subprocess.PIPE, check=True).stdout
        sides[side] = json.loads(output.splitlines()[-1])
        print(side, sides[side], flush=True)
    for work in ("sampling", "batch"):
        own, theirs = (statistics.fmean(figures[work][1:]) for figures in sides.values())
        print(f"{work}: {own:.1f} s against {theirs:.1f} s, {theirs / own:.2f}x")


if __name__ == "__main__":
    (measure if sys.argv[1] in ("ours", "grpo") else compare)(sys.argv[1])
