import inspect
import re
import shlex
import tomllib

import pytest
from compat.test_dopamine_gin import IMPORTS
from helpers import CHECKOUT, TESTS, cli, flags, python, train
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
# A script of the guide may need what its page did before, so it runs with that page's commands.
GUIDE = {page for page in PAGES if page.startswith("docs/guide/")}
QUICK_EXAMPLES = (
    "docs/guide/first_agent.md-0",
    "docs/guide/new_algorithm.md-0",
    "docs/reference/usage.md-0",
    "docs/reference/dopamine.md-1",
    "docs/reference/sweeps.md-0",
)


def examples(language, pages=PAGES):
    return [
        pytest.param(code, id=(key := f"{page}-{number}"), marks=[pytest.mark.full] * (key not in QUICK_EXAMPLES))
        for page in sorted(pages)
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))
    ]


def file_name(code):
    """An example that starts with a file's name is one that the reader saves, for other examples to use."""
    return (re.match(r"# (\w+\.(?:py|gin))\n", code) or [None, None])[1]


def assert_has_trained(run):
    last = dlm.load_metrics(run).iloc[-1]
    assert last["loss" if "loss" in last else "train_return"] > 0


@pytest.mark.parametrize(
    "code", [each for each in examples("python", PAGES.keys() - GUIDE) if not file_name(each.values[0])]
)
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    exec(code, {"__name__": "example"})
    run = min(tmp_path.glob("runs/**/format.json")).parent
    if "import mlflow" in code:
        import mlflow

        assert mlflow.search_runs()[["status", "metrics.steps"]].values.tolist() == [["FINISHED", 10_000]]
    assert_has_trained(run)


def saved_with_the_modules(text, folder):
    for (code,), *_ in examples("python"):
        if file_name(code):
            (folder / file_name(code)).write_text(code)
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


def commands_in(script):
    commands = re.findall(r"(?:^|/)dopamine-lm (.*)", script.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(command, comments=True) for command in commands]


def blocks_in(page):
    return re.findall(r"```(\w*)\n(.*?)```", PAGES[page], re.DOTALL)


def has_commands(page):
    return any(language == "sh" and commands_in(code) for language, code in blocks_in(page))


def run_script(code, folder):
    earlier_runs = set(folder.glob("runs/*"))
    (folder / "example.py").write_text(code)
    result = python("example.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    for run in set(folder.glob("runs/*")) - earlier_runs:
        assert_has_trained(run)


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if page in GUIDE or has_commands(page)])
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    dopamines_file = tmp_path / "dopamine/tf/agents/rainbow/configs/rainbow.gin"
    dopamines_file.parent.mkdir(parents=True)
    dopamines_file.write_text(IMPORTS + "create_agent.agent_name = 'rainbow'\nRunner.evaluation_steps = 0")
    budget = flags({"Runner.num_iterations": 1, "Runner.training_steps": 32})
    if page != "docs/reference/dopamine.md":
        budget += flags({"Runner.evaluation_episodes": 1})
    shorter = {"train": budget, "sweep": budget, "evaluate": ["--episodes=1"], "collect": ["--episodes=8"]}
    for language, code in blocks_in(page):
        if file_name(code):
            (tmp_path / file_name(code)).write_text(code)
        elif language == "python" and page in GUIDE:
            run_script(code, tmp_path)
        elif language == "sh":
            for command in commands_in(code):
                changes = shorter.get(command[0], [])
                if "atari/laptop.gin" in command:  # its page plots train_return, so a game must end
                    changes = flags({"Runner.num_iterations": 1, "Runner.training_steps": 20_000})
                result = cli(*command, *changes, cwd=tmp_path)
                assert result.returncode == 0 and "Warning: " not in result.stderr, (command, result.stderr)
            for line in re.findall(r"^python (-m tf2onnx.*)", code, re.MULTILINE):
                assert python(*shlex.split(line), cwd=tmp_path).returncode == 0


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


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
