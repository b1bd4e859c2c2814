"""Trains Stable-Baselines3's DQN on Pong for some minutes, and prints a file for baselines/pong.

    python benchmarks/workers/sb3_pong.py zoo|as_laptop MINUTES SEED

Run it with the Python of the environment that speed.py installs for Stable-Baselines3.
"""

import json
import math
import os
import statistics
import sys
import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

POINTS = 10  # of the curve
EPISODES = 30
PLANNED_STEPS = 10_000_000


class MotionCNN(BaseFeaturesExtractor):
    """The encoder of atari/laptop.gin."""

    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 5 * 5 * 32)
        self.layers = torch.nn.ModuleList(
            [torch.nn.Conv2d(4, 16, 6, 3), torch.nn.Conv2d(16, 32, 3, 2), torch.nn.Conv2d(32, 32, 3, 1)]
        )

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        newest = frames[:, -1:]
        centred = newest - newest.mean((2, 3), keepdim=True)
        features = torch.cat([8 * frames.diff(dim=1), centred], 1)
        for layer in self.layers:
            features = layer(features).relu()
        return features.flatten(1)


def cosine_decay(share_left: float) -> float:
    progress = min((1 - share_left) * PLANNED_STEPS / 320_000, 1)
    return 1e-3 * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)


# The lanes, a frame's side, and the arguments of DQN.
RECIPES = {
    # The entry `atari` of hyperparams/dqn.yml in RL Baselines3 Zoo 2.9.2.
    "zoo": (
        1,
        84,
        {
            "buffer_size": 100_000,
            "learning_rate": 1e-4,
            "batch_size": 32,
            "learning_starts": 100_000,
            "target_update_interval": 1000,
            "train_freq": 4,
            "exploration_fraction": 0.1,
        },
    ),
    # All of atari/laptop.gin that it can take. It has no priorities and no dueling head.
    "as_laptop": (
        16,
        48,
        {
            "buffer_size": 50_000,
            "learning_rate": cosine_decay,
            "batch_size": 64,
            "learning_starts": 4000,
            "target_update_interval": 250,
            "train_freq": 1,
            "exploration_fraction": 24_000 / PLANNED_STEPS,
            "gamma": 0.97,
            "n_steps": 14,
            "policy_kwargs": {
                "features_extractor_class": MotionCNN,
                "net_arch": [256],
                "optimizer_kwargs": {"eps": 1.5e-5},
            },
        },
    ),
}


class Curve(BaseCallback):
    """Notes the mean training return at even times, and ends the training after the last."""

    def __init__(self, minutes: float) -> None:
        super().__init__()
        self.columns: dict[str, list] = {"steps": [], "train_return": [], "eval_return": [], "steps_per_second": []}
        self._period = 60 * minutes / POINTS
        self._returns: list[float] = []
        self._noted_at = time.perf_counter()

    def _on_step(self) -> bool:
        self._returns += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        seconds = time.perf_counter() - self._noted_at
        if seconds >= self._period:
            steps = self.num_timesteps - max(self.columns["steps"], default=0)
            mean_return = round(statistics.mean(self._returns), 2) if self._returns else None
            row = (self.num_timesteps, mean_return, None, round(steps / seconds, 2))
            for column, value in zip(self.columns.values(), row, strict=True):
                column.append(value)
            self._returns = []
            self._noted_at += seconds
        return len(self.columns["steps"]) < POINTS


def pong(lanes: int, side: int, seed: int) -> VecEnv:
    """Its wrapper adds up to 30 no-op frames, and presses FIRE at a reset."""
    games = make_atari_env("ale_py:PongNoFrameskip-v4", lanes, seed, wrapper_kwargs={"screen_size": side})
    return VecFrameStack(games, 4)


def main(recipe: str, minutes: float, seed: int) -> None:
    lanes, side, arguments = RECIPES[recipe]
    model = DQN("CnnPolicy", pong(lanes, side, seed), exploration_final_eps=0.01, seed=seed, device="cpu", **arguments)
    curve = Curve(minutes)
    model.learn(PLANNED_STEPS, curve)
    returns, _ = evaluate_policy(model, pong(10, side, seed + 1000), EPISODES, return_episode_rewards=True)
    baseline = {
        "environment": "Pong",
        "seed": seed,
        "command": f"python benchmarks/workers/sb3_pong.py {recipe} {minutes:g} {seed}",
        "cores": len(os.sched_getaffinity(0)),
        "training_seconds": round(60 * minutes),
        "final_return": round(float(np.mean(returns)), 3),
        "final_episodes": EPISODES,
        **curve.columns,
    }
    print("{\n" + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in baseline.items()) + "\n}")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
