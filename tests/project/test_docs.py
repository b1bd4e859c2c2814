import inspect
import re
import shlex
import tomllib

import pytest
from compat.test_dopamine_gin import IMPORTS
from helpers import CHECKOUT, TESTS, cli, flags, train
from run_contents import assert_same_run
from toy_envs import Fork

import dopamine_lm as dlm
from dopamine_lm.config import parts, settings, state
from dopamine_lm.config.statements import shipped_configs
from dopamine_lm.sweeps.grid import Plan

PAGES = {
    path.relative_to(CHECKOUT).as_posix(): path.read_text(encoding="utf-8")
    for path in (CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *CHECKOUT.glob("docs/**/*.md"))
}
QUICK_EXAMPLES = (
    "docs/reference/usage.md-1",
    "docs/reference/dopamine.md-1",
    "docs/reference/agents.md-1",
    "docs/reference/configuration.md-0",
    "docs/reference/sweeps.md-0",
)


def examples(language):
    return [
        pytest.param(code, id=(key := f"{name}-{number}"), marks=[pytest.mark.full] * (key not in QUICK_EXAMPLES))
        for name, text in sorted(PAGES.items())
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))
    ]


def module_name(code):
    """An example that starts with a file's name is a module for the gin examples to import."""
    return (re.match(r"# (\w+\.py)\n", code) or [None, None])[1]


@pytest.mark.parametrize("code", [each for each in examples("python") if not module_name(each.values[0])])
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    exec(code, {"__name__": "example"})
    run = min(tmp_path.glob("runs/**/format.json")).parent
    if "import mlflow" in code:
        import mlflow

        assert mlflow.search_runs()[["status", "metrics.steps"]].values.tolist() == [["FINISHED", 10_000]]
    last = dlm.load_metrics(run).iloc[-1]
    assert last["loss" if "loss" in last else "train_return"] > 0


def saved_with_the_modules(text, folder):
    for (code,), *_ in examples("python"):
        if module_name(code):
            (folder / module_name(code)).write_text(code)
    (folder / "example.gin").write_text(text)
    return folder / "example.gin"


@pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")
@pytest.mark.parametrize("text", examples("gin"))
def test_gin_examples_run(text, tmp_path):
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 192", "Runner.evaluation_episodes = 0"]
    dlm.train(tmp_path / "run", saved_with_the_modules(text, tmp_path), [*short, "DQNAgent.min_replay_history = 160"])
    assert dlm.load_metrics(tmp_path / "run").gradient_norm.item() > 0


@pytest.mark.full
@pytest.mark.parametrize("module", ["rnd", "bootstrapped", "clip_weights"])
def test_the_parts_of_a_user_learn_and_continue_exactly(module, tmp_path):
    (text,) = [text for (text,), *_ in examples("gin") if text.startswith(f"import {module}")]
    settings = {
        "create_environment.name": "toy/Fork-v0",
        "Runner.training_steps": 1600,
        "Runner.evaluation_episodes": 0,
    }
    settings |= {"DQNAgent.min_replay_history": 128, "DQNAgent.update_horizon": 1, "DQNAgent.gamma": 0.9}
    for name, iterations in (("whole", 2), ("cut", 1), ("cut", 2)):
        train(
            tmp_path / name, settings | {"Runner.num_iterations": iterations}, [saved_with_the_modules(text, tmp_path)]
        )
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    policy = dlm.load_policy(tmp_path / "cut", trust_code=True)
    assert [policy.act(Fork().view(cue)) for cue in (0, 1)] == [0, 1]


@pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")
@pytest.mark.parametrize("text", examples("toml"))
def test_toml_examples_give_their_runs(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    jobs = Plan().after(tmp_path / "example.toml").jobs(tmp_path, tmp_path)
    assert len(jobs) > len(tomllib.loads(text)["seeds"])
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 16", "Runner.evaluation_episodes = 0"]
    dlm.train(jobs[-1].folder, jobs[-1].gin_files, [*jobs[-1].gin_bindings, *short])
    assert len(dlm.load_metrics(jobs[-1].folder)) == 1


def commands_in(page):
    scripts = "".join(re.findall(r"```sh\n(.*?)```", PAGES[page], re.DOTALL)).replace("\\\n", "")
    commands = re.findall(r"(?:^|/)dopamine-lm (.*)", scripts, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in commands]


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if commands_in(page)])
def test_a_pages_commands_run_in_order(page, tmp_path):
    dopamines_file = tmp_path / "dopamine/tf/agents/rainbow/configs/rainbow.gin"
    dopamines_file.parent.mkdir(parents=True)
    dopamines_file.write_text(IMPORTS + "create_agent.agent_name = 'rainbow'\nRunner.evaluation_steps = 0")
    budget = flags({"Runner.num_iterations": 1, "Runner.training_steps": 32})
    if page != "docs/reference/dopamine.md":
        budget += flags({"Runner.evaluation_episodes": 1})
    shorter = {"train": budget, "sweep": budget, "evaluate": ["--episodes=1"], "collect": ["--episodes=8"]}
    for command in commands_in(page):
        result = cli(*command, *shorter.get(command[0], []), cwd=tmp_path)
        assert result.returncode == 0 and "Warning: " not in result.stderr, (command, result.stderr)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_to_a_file_and_a_heading(page):
    here = CHECKOUT / page
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = here.parent / path if path else here
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_gin_name_is_documented_with_its_default():
    dlm.load_gin_configs()
    actual = {}
    for _, part in state.registry.items():
        if part.module == parts.MODULE and part.name not in ("Adam", "RMSprop"):
            function = part.wrapped.__init__ if inspect.isclass(part.wrapped) else part.wrapped
            for name, parameter in inspect.signature(function).parameters.items():
                if name not in ("self", *part.denylist):
                    actual[f"{part.name}.{name}"] = settings.render(parameter.default)
    page = PAGES["docs/reference/configuration.md"]
    documented = dict(re.findall(r"^\| `(\w+\.\w+)` \| `?(.*?)`? ?\|", page, re.MULTILINE))
    assert documented == actual | {"create_environment.name": ""}


def test_every_shipped_config_is_documented():
    assert [name for name in shipped_configs() if f"`{name}`" not in PAGES["docs/reference/agents.md"]] == []


def test_every_promise_names_a_test_that_exists():
    source = "".join(path.read_text(encoding="utf-8") for path in TESTS.glob("*/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGES["docs/reference/run_folder.md"]))
    assert len(named) > 20 and named <= set(re.findall(r"def (test_\w+)", source))
