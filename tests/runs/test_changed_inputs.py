"""What a continued run notices of its rewards and its data, and what it keeps of the user's secrets."""

import dataclasses
import functools
import importlib
import json

import numpy as np
import pytest
from helpers import train

import dopamine_lm as dlm
from dopamine_lm.config.sources import users_sources
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.runs.code_record import record_code
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.writing.generation import Generation

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")


def near(completions, answer, target=1, options=None, **kwargs):
    return [0] * len(completions)


def other(completions, answer):
    return [0] * len(completions)


def closure(target):
    return lambda completions: [target] * len(completions)


@dataclasses.dataclass
class Limits:
    longest: int


class Judge:
    def __init__(self, words=("a",), longest=3, api_key="one"):
        self.words = list(words)
        self.limits = Limits(longest)
        self.api_key = api_key
        self.client = object()
        self.calls = 0
        self.cache = {}

    def __call__(self, completions):
        self.calls += 1
        self.cache[self.calls] = 1
        return [0] * len(completions)


def task(reward=near, **columns):
    return Generation([{"prompt": "p", "answer": "1", **columns}], reward)


def continued(first, second):
    """Saves the first task after a call, and returns what forbids the second, which is made then, to continue."""
    first.try_reward()
    return second().reward_record.restore(json.loads(json.dumps(first.reward_record.state())))


@pytest.mark.parametrize(
    ("make", "then", "now", "message"),
    [
        (lambda x: task(answer=x), "1", "2", "the prompts' column 'answer' has changed"),
        (lambda x: task(tests={(1, 2): [x]}), {"a"}, {"b"}, "the prompts' column 'tests' has changed"),
        (lambda x: task(grid=np.eye(99, k=x)), 50, 51, "the prompts' column 'grid' has changed"),
        (lambda x: task(functools.partial(near, target=x)), 2, 2.5, "near.target was 2 and is 2.5"),
        (lambda x: task(functools.partial(near, answer_key=x)), "a", "b", "near.answer_key has changed"),
        (lambda x: task(functools.partial(lambda n, completions: [n] * 3, x)), 1, 2, "lambda.n was 1 and is 2"),
        (lambda x: task(functools.partial(x)), near, other, "reward function 1 was near and is other"),
        (lambda x: task([other, (x, near)]), 1, -1, "the weight of reward function 2 was 1 and is -1"),
    ],
)
def test_a_change_in_what_the_reward_is_given_is_refused(make, then, now, message):
    assert continued(make(then), lambda: make(then)) == []
    assert continued(make(then), lambda: make(now)) == [message]


def in_a_script(target):
    variables = {"__name__": "__main__", "TARGET": target}
    return eval("lambda completions: [TARGET for _ in completions]", variables)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: task(closure(x)), "lambda.target was 1 and is 2"),
        (lambda x: task(lambda completions, n=x: [n] * 3), "lambda.n was 1 and is 2"),
        (lambda x: task(in_a_script(x)), "lambda.TARGET was 1 and is 2"),
        (lambda x: task(Judge(words=[x])), "Judge.words has changed"),
        (lambda x: task(Judge(longest=x).__call__), "limits.longest was 1 and is 2"),
        (lambda x: task(functools.partial(near, options={"a": x})), "near.options has changed"),
        (lambda x: task(**{f"hint{x}": 0}), "'hint1' is gone; the prompts' column 'hint2' is new"),
    ],
)
def test_a_change_in_what_the_reward_holds_is_named(make, message):
    assert continued(make(1), lambda: make(1)) == []
    with pytest.warns(RunWarning, match=message):
        assert continued(make(1), lambda: make(2)) == []


def test_counters_addresses_keys_and_columns_that_no_function_takes_are_no_change():
    judge = Judge()
    assert continued(task(judge), lambda: task(judge)) == continued(task(judge), lambda: task(Judge())) == []
    assert continued(task(image=object(), n=np.int64(1)), lambda: task(image=object(), n=1)) == []
    assert continued(task(other, id=1), lambda: task(other, id=2)) == []

    def with_keys(key):
        keys = {"api_key": key, "url": f"https://me:{key}@judge.example", "options": {"password": key}}
        return task([Judge(api_key=key), functools.partial(near, **keys)])

    assert with_keys("hunter2").reward_record.state() == with_keys("hunter3").reward_record.state()


@pytest.mark.full
def test_a_tuning_run_counts_epochs_and_continues_only_under_its_reward(tiny_model, tmp_path):
    epochs = []

    def reward(completions, answer, trainer_state, target):
        epochs.append(trainer_state.epoch)
        return [len(text) * target for text in completions]

    def tune(iterations, answer="1", target=1):
        settings = {"Runner.num_envs": 4, "Runner.num_iterations": iterations, "Runner.training_steps": 4}
        settings |= {"Decoding.max_new_tokens": 1, "Decoding.top_k": 8, "Runner.evaluation_episodes": 0}
        prompts = tmp_path / "prompts.csv"
        prompts.write_text(f"prompt,answer\ngo,{answer}\nopen,{answer}\n")
        dlm.tune(tmp_path / "run", tiny_model("gpt2"), prompts, functools.partial(reward, target=target), settings)

    tune(1)
    with pytest.raises(UserError, match=r"another reward: reward\.target was 1 and is 2; .* column 'answer' has"):
        tune(2, "2", 2)
    tune(2)
    assert epochs[-1] == 2


@pytest.mark.parametrize("change", [{"observations": [[0], [2]]}, {"valid_actions": [[1], [0, 1]]}])
def test_a_run_does_not_continue_on_other_observations(tmp_path, change):
    episode = {"observations": [[0], [1]], "actions": [1], "rewards": [1], "terminated": True}
    episode |= {"valid_actions": [[0, 1], [0, 1]]}
    settings = {"Runner.dataset": str(tmp_path / "data"), "Runner.num_iterations": 1, "Runner.training_steps": 1}
    settings |= {"MLP.hidden_sizes": (2,), "DQNAgent.jit_compile": False}
    (tmp_path / "data").write_text(10 * (json.dumps(episode) + "\n"))
    train(tmp_path / "run", settings, ["offline/cql.gin"])
    (tmp_path / "data").write_text(9 * (json.dumps(episode) + "\n") + json.dumps(episode | change))
    with pytest.raises(UserError, match="made with another data set"):
        train(tmp_path / "run", settings, ["offline/cql.gin"])


@pytest.mark.parametrize(
    "code",
    [
        'API_KEY = "$"',
        'é = "é"; key: str = "$"',
        'self.token = (\n    "$"\n)',
        'secret = """$"""',
        'user, password = "me", "$"',
        'os.environ["HF_TOKEN"] = "$"',
        'os.environ.setdefault("OPENAI_API_KEY", "$")',
        'judge_key = os.environ.get("JUDGE") or "$"',
        'judge_key = os.getenv("JUDGE", "$")',
        'API_KEYS = ["$", "$"]',
        'client = OpenAI(apiKey="$")',
        'headers = {"X-Api-Key": "$", "Authorization": "Bearer " + "$"}',
        'def judge(text, token: str = "$"): ...',
        '    def __init__(self):\n        self.key: str = "$"',
        '    lambda texts: judge(texts, api_key="$")),',
        '# API_KEY = "$"',
        "bindings = [\"judge.api_key = '$'\"]",
        'client = OpenAI("sk-proj-$0123456789")',
        'database = "postgres://me:$@db.example/x"',
    ],
)
def test_the_copy_of_the_code_has_no_secret(tmp_path, code):
    record_code(RunFolder(tmp_path), {"mine": code.replace("$", "hunter2").encode()}, 0)
    (copy,) = (tmp_path / "code").iterdir()
    assert "hunter2" not in copy.read_text() and "***" in copy.read_text() and copy.read_text()[:6] == code[:6]


def test_other_code_is_copied_as_it_is_and_a_new_key_is_no_edit(tmp_path):
    code = """api_key = "{}"
eos_token = "{}"
key = os.environ["OPENAI_API_KEY"] or os.getenv("KEY")
tokens = sorted(text.split(" "), key=lambda row: row["score"])
monkey = "see"
"""
    for step, key in enumerate(["old", "new"]):
        record_code(RunFolder(tmp_path), {"mine": code.format(key, "a").encode()}, step)
    assert [each.read_text() for each in (tmp_path / "code").iterdir()] == [code.format("***", "***")]
    with pytest.warns(RunWarning, match="has been edited"):
        record_code(RunFolder(tmp_path), {"mine": code.format("new", "b").encode()}, 2)


def test_a_package_that_is_installed_beside_the_users_code_is_not_the_users(tmp_path, monkeypatch):
    files = {
        "beside.py": "import installed_here, editable_here\ndef reward(): ...",
        "installed_here/__init__.py": "",
        "installed_here-1.dist-info/RECORD": "installed_here/__init__.py,,\n",
        "editable_here/__init__.py": "",
        "editable_here.egg-info/SOURCES.txt": "editable_here/__init__.py\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    sources = users_sources([importlib.import_module("beside").reward])
    assert {"beside", "editable_here"} <= sources.keys() and "installed_here" not in sources
