"""Trains with TRL's GRPO, and prints a line of JSON for each evaluation. It needs torch, trl and peft.

python benchmarks/workers/trl_grpo.py TASK SPLIT RATE SEED CALLS [CALLS ...]
"""

import json
import sys
import tempfile
import time

import datasets
import peft
import psutil
import torch
import transformers
import trl
from tuning_tasks import BATCH, BLOCKS, EVALUATED, MODEL, NEW_TOKENS, RANK, TASKS, prompts


class Evaluate(transformers.TrainerCallback):
    def __init__(self, rows: list[dict], reward, at_calls: list[int]) -> None:
        self.rows = rows
        self.reward = reward
        self.at_calls = at_calls
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self.clock_zero = psutil.Process().create_time()

    def on_step_end(self, args, state, control, model, **kwargs) -> None:
        if (calls := state.global_step * BATCH) not in self.at_calls:
            return
        began = time.time()
        with torch.no_grad():
            batches = [self.sample(model, self.rows[start : start + BATCH]) for start in range(0, EVALUATED, BATCH)]
        texts = [text for texts, _ in batches for text in texts]
        columns = {name: [row[name] for row in self.rows] for name in self.rows[0]}
        rewards = self.reward([[{"role": "assistant", "content": text}] for text in texts], **columns)
        figures = {"reward": sum(rewards) / EVALUATED, "kl": sum(kl for _, kl in batches) / EVALUATED}
        print(json.dumps({"calls": calls, "seconds": began - self.clock_zero, **figures, "samples": texts[:8]}))
        self.clock_zero += time.time() - began

    def sample(self, model, rows: list[dict]) -> tuple[list[str], float]:
        """Returns completions, and the KL to the untuned model over the whole vocabulary, summed over their tokens."""
        chats = [row["prompt"] for row in rows]
        read = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        options = {"do_sample": True, "top_k": 0, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**read, max_new_tokens=NEW_TOKENS, use_cache=True, **options)
        written = output.sequences[:, read.input_ids.shape[1] :]
        is_end = written == self.tokenizer.eos_token_id
        counts = (is_end.cumsum(1) - is_end.long()) == 0
        mask = torch.cat([read.attention_mask, counts], 1)[:, :-1]
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(0)}
        with model.disable_adapter():
            log_p = model(output.sequences[:, :-1], **inputs, logits_to_keep=written.shape[1]).logits.log_softmax(-1)
        log_pi = torch.stack(output.logits, 1).log_softmax(-1)
        kl = ((log_pi.exp() * (log_pi - log_p)).sum(-1) * counts).sum()
        return self.tokenizer.batch_decode(written, skip_special_tokens=True), float(kl)


def new_trainer(scratch: str, data: datasets.Dataset, reward, callbacks=None, **changes) -> trl.GRPOTrainer:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    top_blocks = list(range(model.config.num_hidden_layers))[-BLOCKS:]
    layers = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=layers, layers_to_transform=top_blocks)
    settings = trl.GRPOConfig(
        scratch,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,  # it would only cost time here
        use_cpu=True,
        bf16=False,  # most processors lack its instructions
        save_strategy="no",
        report_to="none",
        **changes,
    )
    return trl.GRPOTrainer(model, reward, settings, data, callbacks=callbacks, peft_config=adapters)


def main(task: str, split: str, rate: str, seed: str, *calls: str) -> None:
    at_calls = list(map(int, calls))
    transformers.set_seed(int(seed))
    train, held_out = prompts(task, split)
    reward = TASKS[task][1]
    with tempfile.TemporaryDirectory() as scratch:
        trainer = new_trainer(
            scratch,
            datasets.Dataset.from_list(train),
            reward,
            [Evaluate(held_out, reward, at_calls)],
            learning_rate=float(rate),
            max_steps=at_calls[-1] // BATCH,
            per_device_train_batch_size=BATCH,
            num_generations=8,
            max_completion_length=NEW_TOKENS,
            seed=int(seed),
        )
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
