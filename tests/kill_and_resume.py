"""Kills runs with SIGKILL at random moments, and checks that each ends as a run that was never stopped.

python tests/kill_and_resume.py --kills 50
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from helpers import SHORT, flags, process_environment
from run_contents import assert_same_run

# A config, its changes, and the steps between checkpoints. Saves take much of the time, so kills hit them too.
SCENARIOS = {
    "cartpole": ("classic/dqn.gin", {"Runner.max_steps_per_episode": 500}, 50),
    "rainbow": ("classic/rainbow.gin", {"Runner.num_envs": 3}, 50),
    "atari": (
        "atari/dqn.gin",
        {
            "create_environment.name": "Breakout",
            "create_environment.kwargs": {"terminal_on_life_loss": True},
            "Runner.max_steps_per_episode": 140,
            "QHead.hidden_sizes": (16,),
            "DQNAgent.batch_size": 4,
        },
        40,
    ),
    "text": ("text/maze.gin", {"create_environment.name": "toy_envs:toy/NovelText-v0", "Runner.num_envs": 8}, 16),
    "text_actions": ("text/drrn.gin", {"create_environment.name": "dopamine_lm/TextNavPartial-v0"}, 10),
    "text_reader": ("text/reader.gin", {"create_environment.name": "dopamine_lm/TextNavPartial-v0"}, 10),
    "attention": ("classic/transformer.gin", {"TransformerMemory.length": 8}, 50),
    "lora": (
        "generation/lora.gin",
        {
            "Generation.prompts": "generation/openings.txt",
            "Generation.reward_fn": "@ClassifierReward",
            "Runner.num_envs": 4,
            "Decoding.max_new_tokens": 4,
            "DQNAgent.batch_size": 4,
            "DQNAgent.min_replay_history": 0,
            "DQNAgent.replay_capacity": 30,
            **dict.fromkeys(
                ("Runner.max_steps_per_episode", "DQNAgent.target_update_period", "DQNAgent.epsilon_decay_period")
            ),
        },
        8,
    ),
    "dialogue": (
        "dialogue/online.gin",
        {
            "create_environment.name": "dopamine_lm/WrittenMaze-v0",
            "TransformerEncoder.model_name": "random:16x2",
            "Lora.blocks": 1,
            "Dialogue.max_turns": 1,
            "Decoding.max_new_tokens": 4,
            "DQNAgent.batch_size": 2,
            "Runner.max_steps_per_episode": 5,
            "DQNAgent.epsilon_decay_period": None,
            "DQNAgent.target_update_period": None,
        },
        8,
    ),
}


def newest_checkpoint(folder):
    return max((int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdecimal()), default=0)


def start(folder, arguments, hash_seed):
    command = [sys.executable, "-m", "dopamine_lm.train", f"--base_dir={folder}", *arguments]
    with folder.with_suffix(".log").open("a") as log:
        return subprocess.Popen(command, stderr=log, env=process_environment(PYTHONHASHSEED=str(hash_seed)))


def wait_for_checkpoint(process, folder, number):
    while newest_checkpoint(folder) < number and process.poll() is None:
        time.sleep(0.002)


def check(scenario, kills, root, rng, changes=None):
    """Returns how many of the kills interrupted a save."""
    config, settings, period = SCENARIOS[scenario]
    length = {
        "Runner.num_iterations": kills + 2,
        "Runner.training_steps": 4 * period,
        "Runner.checkpoint_period": period,
    }
    bound = {
        name: value for name, value in {**SHORT, **settings, **length, **(changes or {})}.items() if value is not None
    }
    arguments = [f"--gin_files={config}", *flags(bound)]
    reference = root / f"{scenario}_reference"
    killed = root / f"{scenario}_killed"
    uninterrupted = start(reference, arguments, hash_seed=0)
    within_a_save = 0
    try:
        for kill in range(kills):
            process = start(killed, arguments, hash_seed=kill + 1)
            if kill and rng.random() < 0.2:
                time.sleep(rng.uniform(0, 8))  # while it starts up and restores
            else:
                wait_for_checkpoint(process, killed, max(newest_checkpoint(killed), 2) + 1)
                began = time.monotonic()
                wait_for_checkpoint(process, killed, newest_checkpoint(killed) + 1)
                time.sleep(rng.uniform(0, min(1.0, 1.5 * (time.monotonic() - began))))
            process.kill()
            assert process.wait() == -signal.SIGKILL, killed.with_suffix(".log").read_text()
            within_a_save += any(killed.glob("checkpoints/*.partial"))
        assert start(killed, arguments, hash_seed=99).wait() == 0, killed.with_suffix(".log").read_text()
    finally:
        status = uninterrupted.wait()
    assert status == 0, reference.with_suffix(".log").read_text()
    log = killed.with_suffix(".log").read_text()
    expected = "Warning: The model's vocabulary lacks"  # a tiny model knows few of the games' words
    assert "Continuing" in log and "Warning:" not in log.replace(expected, ""), log
    assert_same_run(killed, reference)
    return within_a_save


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="shared among the scenarios")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for index, name in enumerate(SCENARIOS):
        share = len(range(index, options.kills, len(SCENARIOS)))
        with tempfile.TemporaryDirectory() as scratch:
            saves = check(name, share, Path(scratch), random.Random(f"{options.seed}/{name}"))
        print(f"{name}: identical after {share} kills, {saves} of them within a save", flush=True)
