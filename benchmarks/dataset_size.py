"""Measures the time and the peak memory of reading a data set into replay: `dataset_size.py`."""

import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas

EPISODE_STEPS = 50
COLUMNS = ["x", "y", "z", "region"]


def write(path: Path, kind: str, transitions: int) -> None:
    rng = np.random.default_rng(0)
    is_array = path.name.endswith(".json.gz")
    with gzip.open(path, "wt", compresslevel=1) as file:
        for number in range(transitions // EPISODE_STEPS):
            record = {"rewards": [1] * EPISODE_STEPS, "terminated": True}
            if kind == "arrays":
                record["observations"] = rng.normal(size=(EPISODE_STEPS + 1, 4)).tolist()
                record["actions"] = rng.integers(2, size=EPISODE_STEPS).tolist()
            else:
                record["observations"] = [f"You are in room {n}." for n in rng.integers(1000, size=EPISODE_STEPS + 1)]
                record["actions"] = [f"take door {n}" for n in rng.integers(10, size=EPISODE_STEPS)]
            file.write((("," if number else "[") if is_array else "\n") + json.dumps(record))
        file.write("]" * is_array)


def write_table(path: Path, rows: int) -> None:
    """A thousand episodes at a time take turns."""
    rng = np.random.default_rng(0)
    numbers = np.arange(rows)
    frame = pandas.DataFrame(rng.normal(size=(rows, 3)), columns=COLUMNS[:3])
    frame[COLUMNS[3]] = rng.choice(["north", "south", "east"], rows)
    frame["episode"] = numbers % 1000 + numbers // (1000 * EPISODE_STEPS) * 1000
    frame.assign(action=rng.choice(["buy", "sell"], rows), reward=1, done=False).to_csv(path, index=False)


def read(path: str, kind: str) -> None:
    import dopamine_lm as dlm
    from dopamine_lm.text.hashing import HashEncoder

    def build(sess: None, spaces: object, summary_writer: object) -> dlm.DQNAgent:
        return dlm.DQNAgent(spaces, replay_capacity=10, encoder=HashEncoder if kind == "text" else None)

    def peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    dlm.load_gin_configs((), {"Dataset.observation_columns": COLUMNS} if kind == "table" else {})
    runner = dlm.Runner(f"{path}.run", build, dataset=path)
    start = time.perf_counter()
    at_start = peak_megabytes()
    runner.dry_run()
    print(f"{time.perf_counter() - start:.1f} s, {peak_megabytes() - at_start:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(read(*sys.argv[1:]))
    files = [
        ("arrays", "lines.jsonl.gz"),
        ("arrays", "array.json.gz"),
        ("text", "lines.jsonl.gz"),
        ("table", "a.csv.gz"),
    ]
    for kind, name in files:
        for size in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as scratch:
                if kind == "table":
                    write_table(Path(scratch, name), size)
                else:
                    write(Path(scratch, name), kind, size)
                command = [sys.executable, __file__, f"{scratch}/{name}", kind]
                result = subprocess.run(command, capture_output=True, text=True, check=True)
            print(f"{kind}, {name}, {size:,} transitions: {result.stdout.strip()}", flush=True)
