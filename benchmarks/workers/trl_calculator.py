"""TRL's GRPO on benchmarks/calculator.py's task, from that clone's `export --adapter`. It needs torch, trl and peft.

python benchmarks/workers/trl_calculator.py ADAPTER SPLIT RATE SEED EPISODES
"""

import json
import sys
import tempfile

import calculator_task as task
import datasets
import peft
import transformers
import trl
from trl.chat_template_utils import qwen3_template
from tuning_tasks import MODEL

BATCH = 16  # as ours


def share_right(trainer: trl.GRPOTrainer, rows: datasets.Dataset) -> float:
    trainer.model.eval()
    right = 0.0
    for batch in rows.iter(BATCH):
        completions = trainer._generate(batch["prompt"])[3]  # with the calls run, and without a loss
        right += sum(task.is_right(completions, batch["answer"]))
    return right / len(rows)


def main(adapter: str, split: str, rate: str, seed: str, episodes: str) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, padding_side="left")
    tokenizer.response_template = qwen3_template  # our plain template has Qwen's tags
    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.GRPOConfig(
            scratch,
            learning_rate=float(rate),
            lr_scheduler_type="constant",
            max_steps=int(episodes) // BATCH,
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
        trainer = trl.GRPOTrainer(model, task.is_right, settings, training, None, tokenizer, tools=[task.multiply])
        seconds = round(trainer.train().metrics["train_runtime"])
        by_batch = [row["reward"] for row in trainer.state.log_history if "reward" in row]
        print(json.dumps({"right": share_right(trainer, unseen), "seconds": seconds, "by_batch": by_batch}))


if __name__ == "__main__":
    main(*sys.argv[1:])
