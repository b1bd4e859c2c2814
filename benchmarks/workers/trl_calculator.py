"""TRL's GRPO on benchmarks/calculator.py's task, from that clone's `export --adapter`. It needs torch, trl and peft.

python benchmarks/workers/trl_calculator.py ADAPTER SPLIT RATE SEED EPISODES [EPISODES ...]
"""

import json
import sys
import tempfile
import time

import calculator_task as task
import datasets
import peft
import transformers
import trl
from trl.chat_template_utils import qwen3_template
from tuning_tasks import BATCH, MODEL


class Evaluate(transformers.TrainerCallback):
    def __init__(self, trainer: trl.GRPOTrainer, at_episodes: list[int]) -> None:
        self.trainer = trainer
        self.at_episodes = at_episodes
        self.clock_zero = time.time()

    def on_step_end(self, args, state, control, model, **kwargs) -> None:
        if (episodes := state.global_step * BATCH) not in self.at_episodes:
            return
        began = time.time()
        model.eval()
        right = 0.0
        rows = self.trainer.eval_dataset
        for start in range(0, len(rows), BATCH):
            batch = rows[start : start + BATCH]
            completions = self.trainer._generate(batch["prompt"])[3]  # with the calls run, and without a loss
            right += sum(task.is_right(completions, batch["answer"]))
        model.train()
        print(json.dumps({"episodes": episodes, "right": right / len(rows), "seconds": round(began - self.clock_zero)}))
        self.clock_zero += time.time() - began


def main(adapter: str, split: str, rate: str, seed: str, *episodes: str) -> None:
    at_episodes = list(map(int, episodes))
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, padding_side="left")
    tokenizer.response_template = qwen3_template  # our plain template has Qwen's tags
    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.GRPOConfig(
            scratch,
            learning_rate=float(rate),
            lr_scheduler_type="constant",
            max_steps=at_episodes[-1] // BATCH,
            per_device_train_batch_size=BATCH,
            num_generations=8,
            max_completion_length=128,
            max_tool_calling_iterations=8,
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to="none",
            logging_steps=1,
            seed=int(seed),
        )
        training, unseen = (datasets.Dataset.from_list(task.rows(each)) for each in (task.TRAINING, task.unseen(split)))
        trainer = trl.GRPOTrainer(model, task.is_right, settings, training, unseen, tokenizer, tools=[task.multiply])
        trainer.add_callback(Evaluate(trainer, at_episodes))
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
