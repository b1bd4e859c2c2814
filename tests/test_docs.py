import inspect
import re

import pytest
from helpers import CHECKOUT, TESTS

import dopamine_lm as dlm
from dopamine_lm.config import parts, settings, state
from dopamine_lm.config.statements import shipped_configs

PAGES = {path.name: path.read_text(encoding="utf-8") for path in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"))}


def examples(language):
    return [
        pytest.param(code, id=f"{name}-{number}", marks=[pytest.mark.full] * ("distilgpt2" in code))
        for name, text in sorted(PAGES.items())
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))
    ]


def module_name(code):
    """An example that starts with a file's name is a module for the gin examples to import."""
    return (re.match(r"# (\w+\.py)\n", code) or [None, None])[1]


@pytest.mark.parametrize("code", [each for each in examples("python") if not module_name(each.values[0])])
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "example"})
    (run,) = tmp_path.glob("runs/*")
    last = dlm.load_metrics(run).iloc[-1]
    assert last["loss" if "loss" in last else "train_return"] > 0


@pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")
@pytest.mark.parametrize("text", examples("gin"))
def test_gin_examples_run(text, tmp_path):
    (tmp_path / "example.gin").write_text(text)
    for (code,), *_ in examples("python"):
        if module_name(code):
            (tmp_path / module_name(code)).write_text(code)
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 192", "Runner.evaluation_episodes = 0"]
    dlm.train(tmp_path / "run", tmp_path / "example.gin", [*short, "DQNAgent.min_replay_history = 160"])
    assert dlm.load_metrics(tmp_path / "run").gradient_norm.item() > 0


def test_every_gin_name_is_documented_with_its_default():
    dlm.load_gin_configs()
    actual = {}
    for _, part in state.registry.items():
        if part.module == parts.MODULE and part.name not in ("Adam", "RMSprop"):
            function = part.wrapped.__init__ if inspect.isclass(part.wrapped) else part.wrapped
            for name, parameter in inspect.signature(function).parameters.items():
                if name not in ("self", *part.denylist):
                    actual[f"{part.name}.{name}"] = settings.render(parameter.default)
    documented = dict(re.findall(r"^\| `(\w+\.\w+)` \| `?(.*?)`? ?\|", PAGES["configuration.md"], re.MULTILINE))
    assert documented == actual | {"create_environment.name": ""}


def test_every_shipped_config_is_documented():
    assert [name for name in shipped_configs() if f"`{name}`" not in PAGES["agents.md"]] == []


def test_every_promise_names_a_test_that_exists():
    source = "".join(path.read_text(encoding="utf-8") for path in TESTS.glob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGES["run_folder.md"]))
    assert len(named) > 20 and named <= set(re.findall(r"def (test_\w+)", source))
