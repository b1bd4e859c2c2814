"""The work that every framework is timed on. Each worker runs in its own environment and prints one number."""

import dataclasses
import os
import time
from collections.abc import Callable

TAKES_TURNS = "TAKE_TURNS" in os.environ
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32
UPDATE_PERIOD = 4
REPLAY_CAPACITY = 50_000
EPSILON = 0.01  # from the end of the random steps on, so that the network acts

LANGUAGE_MODEL = "distilbert/distilgpt2"
PROMPTS = ["The film was", "I thought the book was", "In the end, the trip", "This phone is"] * 8
NEW_TOKENS = 20
TOP_K = 40
TIMED_BATCHES = 4

SOLVED_RETURN = 475
SOLVE_EVALUATION_PERIOD = 2_500
SOLVE_EVALUATION_EPISODES = 10


@dataclasses.dataclass(frozen=True)
class Work:
    lanes: int
    random_steps: int  # no updates yet
    warm_up_steps: int  # untimed, with updates; includes the random steps
    timed_steps: int  # a multiple of the warm-up
    target_update_period: int


WORK = {
    "cartpole_32": Work(32, 1024, 3200, 25_600, 512),
    "cartpole_1": Work(1, 500, 1000, 6000, 512),
    "pong_valid": Work(8, 160, 320, 1920, 8000),
    "pong_dqn": Work(1, 160, 240, 480, 8000),
    "pong_rainbow": Work(1, 160, 240, 480, 8000),
    "maze": Work(8, 400, 800, 1600, 400),
    "novel_text": Work(8, 160, 320, 960, 400),
    "minatar": Work(32, 1024, 3200, 6400, 1000),
    "minatar_pqn": Work(128, 0, 16_384, 49_152, 0),
    "waiting": Work(32, 160, 320, 960, 512),
    "launch": Work(1, 500, 1000, 1000, 512),
}


def take_turn() -> None:
    """Waits, untimed, while speed.py lets another worker run. Short turns give both the same share of a noisy host."""
    if TAKES_TURNS:
        input("waiting\n")


def time_generation(generate: Callable[[], int]) -> None:
    """Prints the tokens a second of a function that samples a batch and counts its tokens."""
    generate()
    tokens = 0
    seconds = 0.0
    for _ in range(TIMED_BATCHES):
        take_turn()
        start = time.perf_counter()
        tokens += generate()
        seconds += time.perf_counter() - start
    print(tokens / seconds)


class Stopwatch:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._start = 0.0

    def finished(self, steps: int) -> bool:
        """Call after every step. Prints the steps a second when the timed ones are over."""
        if steps == self._work.warm_up_steps:
            self._start = time.perf_counter()
        done = steps == self._work.warm_up_steps + self._work.timed_steps
        if done:
            print(self._work.timed_steps / (time.perf_counter() - self._start))
        return done
