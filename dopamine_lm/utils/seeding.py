"""Derives the seed of each of a run's random streams from the run's seed and the stream's name."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from contextvars import ContextVar

from dopamine_lm.context import set_to

run_seed = ContextVar("run_seed", default=0)


def derive_seed(*path: int | str) -> int:
    """Returns a seed below 2**30, so that adding an episode number cannot overflow ale-py's int32 seed."""
    digest = hashlib.blake2b("/".join(map(str, path)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 2


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Sets `run_seed`, and seeds `random`, from which Keras's initializers draw. Restores both."""
    outer_state = random.getstate()
    random.seed(seed)
    try:
        with set_to(run_seed, seed):
            yield
    finally:
        random.setstate(outer_state)
