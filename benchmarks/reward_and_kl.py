"""Turns a sentiment run's beta, and plots reward against KL beside best-of-n sampling of the untuned model.

python benchmarks/reward_and_kl.py RUNS_FOLDER/sentiment/soft_q_0

Run it in the checkout's root, with matplotlib installed. It writes baselines/sentiment/ and docs/reference/.
"""

import json
import math
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from experiments import SENTIMENT

from dopamine_lm import api

BETAS = (0, 5, 15, 40)
PROMPTS = 64
MOST_DRAWS = 8
FIGURES = ("mean_return", "kl", "perplexity", "distinct_1", "distinct_2", "distinct_3")


def evaluate(run: str, beta: float, episodes: int) -> dict:
    settings = SENTIMENT.final_bindings | {"Decoding.beta": beta}
    return api.evaluate(run, episodes, gin_bindings=[f"{name} = {value}" for name, value in settings.items()])


def best_of(count: int, rewards: np.ndarray) -> dict:
    """The mean over all subsets of each prompt's draws, with the usual upper bound on KL (Beirami et al. 2024)."""
    chances = [math.comb(rank, count - 1) / math.comb(len(rewards), count) for rank in range(len(rewards))]
    reward = float((chances @ np.sort(rewards, axis=0)).mean())
    return {"n": count, "mean_return": round(reward, 3), "kl": round(math.log(count) - (count - 1) / count, 3)}


def measure(run: str) -> dict:
    results = {beta: evaluate(run, beta, SENTIMENT.episodes) for beta in BETAS}
    draws = np.reshape(evaluate(run, 0, PROMPTS * MOST_DRAWS)["returns"], (MOST_DRAWS, PROMPTS))
    return {
        "command": f"python benchmarks/reward_and_kl.py runs/sentiment/{Path(run).name}",
        "commit": subprocess.check_output(["git", "describe", "--always", "--abbrev=12"], text=True).strip(),
        "tuned": [{"beta": beta, **{key: round(each[key], 3) for key in FIGURES}} for beta, each in results.items()],
        "best_of_n": [best_of(count, draws) for count in (1, 2, 4, 8)],
    }


def plot(measured: dict, path: str) -> None:
    figure, axes = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    for series, label, key, symbol, offset in (
        ("tuned", "Soft Q-learning, one sample", "beta", "β", (5, -11)),
        ("best_of_n", "Best of n (KL is an upper bound)", "n", "n", (-6, 6)),
    ):
        points = [(point["kl"], point["mean_return"]) for point in measured[series]]
        (line,) = axes.plot(*zip(*points, strict=True), "o-", label=label)
        for point, place in list(zip(measured[series], points, strict=True))[1:]:
            style = {"textcoords": "offset points", "color": line.get_color(), "fontsize": 8}
            axes.annotate(f"{symbol} = {point[key]}", place, offset, ha="left" if offset[0] > 0 else "right", **style)
    axes.set(xlabel="KL to the untuned model, nats a completion", ylabel="Mean positive probability")
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=150)


if __name__ == "__main__":
    measured = measure(sys.argv[1])
    Path("baselines/sentiment/reward_and_kl.json").write_text(json.dumps(measured, indent=1) + "\n")
    plot(measured, "docs/reference/reward_and_kl.png")
