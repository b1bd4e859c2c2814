"""Measures `dopamine-lm serve` with classic/dqn.gin, on loopback, with each client in a process of its own.

python benchmarks/serving.py learning|rate|memory

learning: CartPole through 16 clients, for three seeds; then 100 greedy episodes from a server that does not train.
rate: the requests a second of 32 clients that do nothing else. Run nothing beside it.
memory: the server's resident memory over ten times the config's length.
"""

import contextlib
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import psutil

import dopamine_lm as dlm

CLIENTS = 32
SECONDS = 2
ROUNDS = 5
TRAINING = "--gin_files=classic/dqn.gin"


@contextlib.contextmanager
def serving(folder: str, *flags: str) -> Iterator[tuple[subprocess.Popen, str]]:
    command = [sys.executable, "-m", "dopamine_lm", "serve", f"--base_dir={folder}", "--port=0", *flags]
    with tempfile.NamedTemporaryFile("r") as log, subprocess.Popen(command, stderr=log) as server:
        while not (found := re.search(r"Listening on (\S+),", Path(log.name).read_text())):
            if server.poll() is not None:
                sys.exit(Path(log.name).read_text())
            time.sleep(0.1)
        try:
            yield server, found[1]
        finally:
            server.terminate()


def play(url: str, seeds: range) -> list[float]:
    """Plays until the seeds or the server come to an end."""
    client = dlm.PolicyClient(url, timeout=10)
    env = gymnasium.make("CartPole-v1")
    returns = []
    with contextlib.suppress(ConnectionError):
        for seed in seeds:
            episode = client.start_episode()
            observation = env.reset(seed=seed)[0]
            ended = False
            cut = False
            total = 0
            while not (ended or cut):
                observation, reward, ended, cut, _ = env.step(client.get_action(episode, observation))
                client.log_returns(episode, reward)
                total += reward
            client.end_episode(episode, observation, truncated=not ended)
            returns.append(total)
    return returns


def learning() -> None:
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(16) as pool:
            with serving(folder, TRAINING, f"--seed={seed}") as (_, url):
                pool.starmap(play, [(url, range(10**6 * (seed + 1) + first, 10**9, 16)) for first in range(16)])
            with serving(folder, "--no_train") as (_, url):
                shares = pool.starmap(play, [(url, range(first, 100, 16)) for first in range(16)])
            returns = [each for share in shares for each in share]
            print(f"seed {seed}: {statistics.mean(returns):.1f} over {len(returns)} episodes", flush=True)


def count_requests(url: str, asks: bool, until: float) -> int:
    client = dlm.PolicyClient(url)
    count = 0
    episode = client.start_episode()
    while time.time() < until:
        if asks:
            client.get_action(episode, [0.01, -0.2, 0.03, 0.25])
        else:
            client._exchange("GET", "", b"")
        count += 1
    client.end_episode(episode)
    return count


def rate() -> None:
    greedy = ["--gin_bindings=DQNAgent.epsilon_decay_period = 0", "--gin_bindings=Runner.num_iterations = 1000"]
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(CLIENTS) as pool:

        def per_second(url: str, asks: bool, clients: int = CLIENTS) -> float:
            return sum(pool.starmap(count_requests, [(url, asks, time.time() + SECONDS)] * clients, 1)) / SECONDS

        for name, flags in (("training", [TRAINING, *greedy]), ("no_train", ["--no_train"])):
            with serving(folder, *flags) as (_, url):
                for clients in (32, 32, 32, 16, 8, 4, 2, 1):  # so that each size of batch is compiled
                    per_second(url, True, clients)
                pairs = [(per_second(url, True), per_second(url, False)) for _ in range(ROUNDS)]
            rounds = ", ".join(f"{actions:.0f} / {empty:.0f} = {actions / empty:.2f}" for actions, empty in pairs)
            print(f"{name}: actions over empty requests a second: {rounds}", flush=True)


def memory() -> None:
    longer = "--gin_bindings=Runner.num_iterations = 101"
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(CLIENTS) as pool:  # noqa: SIM117
        with serving(folder, TRAINING, longer) as (server, url):
            pool.starmap_async(play, [(url, range(first, 10**9, CLIENTS)) for first in range(CLIENTS)], 1)
            log = Path(folder, "metrics.jsonl")
            for iterations in range(10, 101, 10):
                while not log.exists() or log.read_text().count("\n") < iterations:
                    time.sleep(0.5)
                megabytes = psutil.Process(server.pid).memory_info().rss / 1e6
                print(f"{iterations * 10_000:>9,} steps: {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    {"learning": learning, "rate": rate, "memory": memory}[sys.argv[1]]()
