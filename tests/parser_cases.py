"""Random files for our parsers, whole and damaged. utils/test_parsers.py runs a few hundred, and this runs many more:

python tests/parser_cases.py SECONDS
"""

import ast
import contextlib
import csv
import faulthandler
import gzip
import io
import itertools
import json
import random
import re
import sys
import tempfile
import time
import tomllib
import warnings
from pathlib import Path
from pprint import pformat

import gin

import dopamine_lm as dlm
from dopamine_lm.config import state, statements
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.offline.formats import read_episodes
from dopamine_lm.sweeps.grid import Plan
from dopamine_lm.writing.prompts import read_prompts

CHARACTERS = "ab1 é北😀,;\t\n\"'\\#%@[]{}=-\u00a0\u201c\u2028"
SPLINTERS = [
    *(each.encode() for each in (*CHARACTERS, "\r", "\0", "\x0c", "\x1b", "\ufeff", "(", ")", ":", "/", ".", "~")),
    *(b"\xff", b"null", b"true", b"NaN", b"1e999", b"9" * 5000, b"[" * 2000, b"[]", b"{}", b'""', b"\\ud800", b"1j"),
    *(b"\n  ", b"\ninclude ", b"import ", b"f'", b"b'", b"...", b"%X", b"@MLP", b"-"),
]
LMRL = [
    [{"state": "a", "action": "b", "reward": -1, "done": True}],
    {"text_history": ["a", "x", "b"], "rewards": [0, 1, 0], "dones": [0, 1, 0]},
    {"sequence": [["a", 0], ["x", 1]], "reward": [1], "done": True},
    {"from_state": "a", "action": "b", "reward": 0, "done": False},
    {"lines": ["Big? No."], "correct": False},
    {
        "buyer_info": {"budget": 3},
        "lines": [{"role": "Seller", "text": "a"}],
        "output": {"car_bought": True, "msrp": 2, "buy_price": 1},
    },
    {"prompt": "a", "completion": "b", "reward": 1},
    {"observations": [[0], [1]], "actions": [1], "rewards": [1], "terminated": 0, "valid_actions": [[1], []]},
]


def text(rng, without=""):
    return "".join(rng.choices([each for each in CHARACTERS if each not in without], k=rng.randrange(8))).strip() or "a"


def value(rng, depth=0):
    items = [value(rng, depth + 1) for _ in range(rng.randrange(3 - depth))] if depth < 2 else []
    simple = [None, True, rng.randint(-9, 9), rng.uniform(-9, 9), text(rng)]
    return rng.choice([*simple, items, tuple(items), {text(rng): item for item in items}])


def saved(rng, content):
    """As one editor or another would."""
    return content.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig"]))


def saved_records(rng, records):
    options = {"ensure_ascii": rng.random() < 0.5}
    lines = rng.choice(["\n", "\n\n"]).join(json.dumps(record, **options) for record in records)
    content = saved(rng, rng.choice([lines, json.dumps(records, indent=rng.choice([None, 1]), **options)]))
    return rng.choice([(".jsonl", content), (".JSON", content), (".json.gz", gzip.compress(content, mtime=0))])


def plain_records(path):
    """Reads JSON values with the standard library alone, and all at once."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    records = []
    rest = content.decode("utf-8-sig")
    while rest := rest.lstrip():
        try:
            record, end = json.JSONDecoder().raw_decode(rest)
        except json.JSONDecodeError as error:
            assert rest[error.pos].isspace()  # we take any white space between an array's items, as JSON does not
            rest = rest[: error.pos] + rest[error.pos + 1 :]
            continue
        records = records + (record if isinstance(record, list) else [record])
        rest = rest[end:]
    return records


class Prompts:
    def make(self, rng):
        """Returns a file's suffix, its bytes, and what `read` should make of them."""
        rows = [{"prompt": text(rng), "topic": text(rng)} for _ in range(rng.randint(1, 4))]
        kind = rng.choice([".txt", ".json", ".csv", ".tsv"])
        table = io.StringIO()
        if kind == ".json":
            return *saved_records(rng, rows), rows
        if kind == ".txt":
            rows = [{"prompt": text(rng, "\n")} for _ in rows]
            return kind, saved(rng, "\n\n".join(row["prompt"] for row in rows)), rows
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        delimiter = rng.choice(",;" if kind == ".csv" else "\t")
        writer = csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writerows([["Prompt", "topic"], *(row.values() for row in rows)])
        return kind, saved(rng, table.getvalue()), rows

    def read(self, path):
        return read_prompts(path, "prompt")

    def vet(self, path, rows):
        """Checks what was read from a damaged file."""
        prompts = [row["prompt"] for row in rows]
        if "json" in path.name.lower():
            records = [{"prompt": each} if isinstance(each, str) else each for each in plain_records(path)]
            assert prompts == [{key.lower(): each[key] for key in each}["prompt"] for each in records]
        else:  # nothing is made up
            letters = iter(path.read_text(encoding="utf-8-sig"))
            assert all(prompts) and all(letter in letters for letter in "".join(prompts))


class DataSets:
    def make(self, rng):
        if rng.random() < 0.5:  # offline/test_datasets.py has what these should give
            return *saved_records(rng, [self._with_a_wrong_value(rng, rng.choice(LMRL)) for _ in range(2)]), None
        records = []
        for steps in rng.choices([1, 2, 3], k=rng.randint(1, 3)):
            observations, actions = ([text(rng) for _ in range(count)] for count in (steps + 1, steps))
            rewards = [rng.uniform(-9, 9) for _ in actions]
            terminated = rng.random() < 0.5
            records.append({"observations": observations, "actions": actions, "rewards": rewards})
            records[-1]["terminated"] = terminated
        return *saved_records(rng, records), records

    def _with_a_wrong_value(self, rng, part):
        if rng.random() < 0.04:
            return value(rng)
        if isinstance(part, dict):
            return {key: self._with_a_wrong_value(rng, item) for key, item in part.items()}
        return [self._with_a_wrong_value(rng, item) for item in part] if isinstance(part, list) else part

    def read(self, path):
        dataset = Dataset(path)
        dataset.spaces(), dataset.split(holds_out=True), str(dataset)
        names = ("observations", "actions", "rewards", "terminated")
        return [{name: getattr(episode, name) for name in names} for episode in read_episodes(path)]

    def vet(self, path, episodes):
        assert all(len(each["observations"]) - 1 == len(each["actions"]) == len(each["rewards"]) for each in episodes)
        records = plain_records(path)
        if all(isinstance(record, dict) and record.keys() == episodes[0].keys() for record in records):
            assert json.dumps([each["observations"] for each in episodes]) == json.dumps(
                [each["observations"] for each in records]
            )
            assert [each["rewards"] for each in episodes] == [each["rewards"] for each in records]


@gin.configurable
def anything(first=None, second=None, third=None):
    pass


class Gin:
    def make(self, rng):
        values = {name: value(rng) for name in rng.sample(["first", "second", "third"], rng.randint(1, 3))}
        forms = ["anything.{0} = {1!r}", "anything.{0}=\\\n {1!r}  # {2}", "anything:\n  {0} = {1!r}\n"]
        forms += ["{0} = {1!r}\nanything.{0} = %{0}", "include 'agents/c51.gin'\nanything.{0} = {1!r}"]
        lines = [rng.choice(forms).format(name, each, text(rng, "\n")) for name, each in values.items()]
        return ".gin", saved(rng, "\n".join(lines) + "\n"), values

    def read(self, path):
        with state.isolated():
            dlm.load_gin_configs(path)
            return gin.get_bindings(anything, resolve_references=False)

    def vet(self, path, values):
        """A line that is also Python means what it means there."""
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        for binding in statements.read(path, ()):
            line = lines[int(binding.origin.label.split()[-1]) - 1] if binding.origin.file == path else ""
            if found := re.fullmatch(r"anything\.\w+ = (.*)", line):
                with contextlib.suppress(SyntaxError, ValueError):
                    assert binding.value == ast.literal_eval(found[1])


class Sweeps:
    def make(self, rng):
        axes = {f"anything.{name}": list({repr(value(rng)) for _ in range(2)}) for name in ("first", "second")}
        grid = [f"{name} = [{', '.join(sorted(axes[name]))}]" for name in axes]
        seeds = rng.sample(range(9), 2)
        table = {"gin_files": ["agents/dqn.gin"], "gin_bindings": "Runner.num_envs = 2", "grid": grid, "Seeds": seeds}
        content = "\n".join(f"{key} = {json.dumps(each, ensure_ascii=False)}" for key, each in table.items())
        points = itertools.product(seeds, *(map(ast.literal_eval, each) for each in axes.values()))
        return ".toml", saved(rng, content), sorted(map(pformat, points))

    def read(self, path):
        jobs = Plan().jobs_after(path, path.parent)
        assert len({job.folder for job in jobs}) == len(jobs)
        values = [[each.value for each in statements.read((), job.gin_bindings[-len(job.point) :])] for job in jobs]
        return sorted(pformat((job.seed, *each)) for job, each in zip(jobs, values, strict=True))

    def vet(self, path, points):
        table = {key.lower(): each for key, each in tomllib.loads(path.read_text(encoding="utf-8-sig")).items()}
        assert {int(re.match(r"\((\d+)", point)[1]) for point in points} == set(table.get("seeds") or [0])


PARSERS = {"prompts": Prompts(), "data sets": DataSets(), "gin": Gin(), "sweeps": Sweeps()}


def damaged(rng, content):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 0, 1, 1, 5, len(content)])
        piece = rng.choice([b"", rng.randbytes(1), content[start // 2 : start], *rng.sample(SPLINTERS, 5)])
        content = content[:start] + piece + content[end:]
    return content


def check(name, seed, folder):
    """Returns whether the damaged file was refused."""
    parser = PARSERS[name]
    rng = random.Random(seed)
    suffix, content, expected = parser.make(rng)
    path = folder / f"given{suffix}"
    try:
        with warnings.catch_warnings(record=True, action="always") as given:
            path.write_bytes(content)
            if expected is not None:
                assert parser.read(path) == expected or "read as text" in str(given[-1].message)
            if expected is not None or rng.random() < 0.5:
                path.write_bytes(damaged(rng, content))
            try:
                result = parser.read(path)
            except ValueError as error:
                assert path.name in str(error), error
                return True
            parser.vet(path, result)
            return False
    except Exception as error:
        error.add_note(f"{name}, seed {seed}: {path.read_bytes()[:1000]}")
        raise


if __name__ == "__main__":
    dlm.load_gin_configs()  # importing TensorFlow on a busy machine would pass for a hang
    deadline = time.monotonic() + float(sys.argv[1])
    faults = set()
    seed = 0
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < deadline:
            seed += 1
            for name in PARSERS:
                faulthandler.dump_traceback_later(30, exit=True)
                try:
                    check(name, seed, Path(scratch))
                except Exception as error:
                    if (kind := (name, type(error), str(error)[:12])) not in faults:
                        faults.add(kind)
                        print(repr(error)[:300], *error.__notes__, sep="\n    ")
    print(f"{seed:,} files for each parser, and {len(faults)} kinds of fault.")
    sys.exit(bool(faults))
