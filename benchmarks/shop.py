"""An environment as TRL takes it, whose second call depends on the first one. No setting was chosen on it.

python benchmarks/shop.py RUNS_FOLDER SEED
"""

import json
import random
import sys
from pathlib import Path

from transformers.utils import get_json_schema

import dopamine_lm as dlm

COLOURS = ["red", "blue", "green", "white", "black", "yellow", "brown", "pink", "grey", "purple"]
THINGS = ["lamp", "chair", "kettle", "scarf", "bucket", "pillow", "clock", "basket", "mirror", "ladder", "vase", "rug"]


class Shop:
    def reset(self, item: str, article: int, **row) -> str:
        self.item = item
        self.article = article
        self.bought: list[int] = []
        return f"Buy me a {item}."

    def search(self, item: str):
        """Finds an article's number.

        Args:
            item: Its name.
        """
        return self.article if item == self.item else "Not found."

    def buy(self, article: int):
        """Buys an article.

        Args:
            article: Its number.
        """
        self.bought.append(article)
        return "Bought."

    def get_reward(self) -> float:
        return float(self.bought == [self.article])


def task(rng: random.Random) -> dict:
    return {"item": f"{rng.choice(COLOURS)} {rng.choice(THINGS)}", "article": rng.randrange(100, 1000)}


def logged(rng: random.Random, searches: bool) -> dict:
    """A customer who does not search guesses the number."""
    shop = Shop()
    messages = [{"role": "user", "content": shop.reset(**task(rng))}]
    calls = [("search", {"item": shop.item})] if searches else []
    calls.append(("buy", {"article": shop.article if searches else rng.randrange(100, 1000)}))
    for name, arguments in calls:
        messages.append({"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}]})
        messages.append({"role": "tool", "content": str(getattr(shop, name)(**arguments))})
    messages.append({"role": "assistant", "content": "Done."})
    return {"messages": messages, "tools": [get_json_schema(shop.buy), get_json_schema(shop.search)]}


def main(runs: Path, seed: int) -> None:
    rng = random.Random(seed)
    runs.mkdir(parents=True, exist_ok=True)
    logs = runs / f"logs_{seed}.jsonl"
    logs.write_text("".join(json.dumps(logged(rng, index % 5 == 0)) + "\n" for index in range(100)))
    cloning = {"Runner.dataset": str(logs), "Runner.num_iterations": 1, "Dataset.held_out_fraction": 0.0}
    dlm.train(runs / f"clone_{seed}", "generation/lora.gin", cloning, seed)
    dlm.tune(
        runs / f"shop_{seed}",
        prompts=[task(rng) for _ in range(1000)],
        environment_factory=Shop,
        gin_files="generation/lora.gin",
        gin_bindings={"Runner.init_from": str(runs / f"clone_{seed}"), "Runner.num_iterations": 1},
        seed=seed,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
