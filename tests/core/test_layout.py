"""The core is small, stands alone, and takes new kinds of task from outside."""

import ast
import inspect
import re
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import CARTPOLE, CHECKOUT, SHORT, flags, python, rows, slow
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.core import task
from dopamine_lm.core.evaluation import Evaluation
from dopamine_lm.core.experiment import Experiment
from dopamine_lm.core.sources import AgentSource, LaneSource
from dopamine_lm.envs.time_step import TimeStep

PACKAGE = Path(dlm.__file__).parent
CORE = [path for name in ("core", "learning", "networks", "replay", "envs") for path in (PACKAGE / name).glob("*.py")]
PLUGINS = ("text", "vision", "lm", "writing", "games", "offline", "serving")
PAGE = (CHECKOUT / "docs/architecture.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
ALIASES_OF_ANY = {"Observation", "States", "Layout"}


def test_a_cartpole_step_and_its_update_enter_at_most_20_files(tmp_path, monkeypatch):
    entered = set()
    advance = Experiment.advance

    def note(frame, event, argument):
        if event == "call":
            entered.add(Path(frame.f_code.co_filename))

    def watched(experiment, check):
        if 2000 <= experiment._source.steps < 2900:  # all is compiled by then, and the iteration has not ended
            sys.setprofile(note)
        try:
            advance(experiment, check)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(Experiment, "advance", watched)
    dlm.train(tmp_path, "classic/dqn.gin", {"Runner.num_iterations": 1, "Runner.training_steps": 3000})
    ours = sorted(str(path.relative_to(PACKAGE)) for path in entered if path.is_relative_to(PACKAGE))
    assert {"learning/learner.py", "replay/buffer.py", "utils/seeding.py"} <= set(ours)  # it updated, and it reset
    assert len(ours) <= 20, ours


def test_at_most_10_lines_outside_the_tasks_ask_what_kind_of_run_it_is():
    asks = re.compile(
        r"\.writes_actions|\.in_dialogue|\.(generation|dataset) is|\.other_source\b|Runner\.(generation|dataset)\", "
        r"|\[\"environment\"\] is None|stored_spec is None|@TurnHead|Server\.max_episodes\" in|"
        r"isinstance\([^)]*\b(Lora|WritingTask|WrittenActions)\b"
    )
    tasks = [PACKAGE / "text", PACKAGE / "writing"]
    others = [path for path in PACKAGE.rglob("*.py") if not any(map(path.is_relative_to, tasks))]
    others.remove(PACKAGE / "runs/migrate.py")  # it asks what an earlier release stored
    lines = [f"{path.name}: {line}" for path in others for line in path.read_text().splitlines() if asks.search(line)]
    assert 0 < len(lines) <= 10, "\n".join(lines)


def test_the_core_uses_any_for_observations_alone():
    uses = []
    for path in CORE:
        for statement in ast.parse(path.read_text()).body:
            if any(isinstance(node, ast.Name) and node.id == "Any" for node in ast.walk(statement)):
                uses.append(re.split(r"[:= ]", ast.unparse(statement))[0])
    assert set(uses) == ALIASES_OF_ANY


def test_every_class_and_public_method_of_the_core_is_documented_or_inherits_that():
    classes = {
        node.name: node for path in CORE for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)
    }

    def is_documented(kind, method):
        own = [each for each in kind.body if isinstance(each, ast.FunctionDef) and each.name == method]
        bases = [classes[name] for name in map(ast.unparse, kind.bases) if name in classes]
        return any(map(ast.get_docstring, own)) or any(is_documented(base, method) for base in bases)

    missing = [name for name, kind in classes.items() if not ast.get_docstring(kind)]
    for name, kind in classes.items():
        methods = [each.name for each in kind.body if isinstance(each, ast.FunctionDef)]
        missing += [f"{name}.{each}" for each in methods if not each.startswith("_") and not is_documented(kind, each)]
    assert len(classes) > 80 and missing == []


def test_the_architecture_page_shows_the_loop_as_it_is():
    without_failures = inspect.getsource(LaneSource.step).replace("self._unanswered or ", "")
    source = map(str.strip, without_failures.splitlines())
    assert all(line in source for line in EXAMPLES[0].splitlines())  # in this order
    assert [name for name in re.findall(r"`(?!tests/)(\w+/[\w/]+\.py)`", PAGE) if not (PACKAGE / name).exists()] == []


SMALL_ATARI = {
    **SHORT,
    "create_environment.name": "Pong",
    "Runner.training_steps": 40,
    "Runner.evaluation_episodes": 1,
    "DQNAgent.batch_size": 4,
    "NatureCNN.convolutions": [(2, 12, 12)],
    "QHead.hidden_sizes": (2,),
}
WITHOUT_PLUGINS = """
import pathlib, sys
import dopamine_lm
from dopamine_lm.cli import main
assert pathlib.Path(dopamine_lm.__file__).parents[1] == pathlib.Path.cwd()
for iterations in (1, 2):
    assert main(["train", "--base_dir=run", *sys.argv[1:], f"--gin_bindings=Runner.num_iterations = {iterations}"]) == 0
assert main(["evaluate", "--base_dir=run", "--episodes=1"]) == 0
"""


@pytest.mark.parametrize(("config", "settings"), [("classic/dqn.gin", CARTPOLE), slow("atari/dqn.gin", SMALL_ATARI)])
def test_the_core_trains_and_resumes_with_every_plugin_deleted(tmp_path, config, settings):
    copy = shutil.copytree(PACKAGE, tmp_path / "dopamine_lm")
    for name in PLUGINS:
        shutil.rmtree(copy / name)
    shutil.copytree(CHECKOUT / "gin_configs", copy / "gin_configs", dirs_exist_ok=True)
    result = python("-c", WITHOUT_PLUGINS, f"--gin_files={config}", *flags(settings), cwd=tmp_path)
    assert result.returncode == 0 and "Continuing" in result.stderr and "Warning" not in result.stderr, result.stderr
    assert len(rows(tmp_path / "run")) == 2


class Count(gymnasium.Env):
    """Shows three random bits, one at a time. The last action must say whether most of them were 1."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = list(self.np_random.integers(2, size=3))
        self.answer = sum(self.bits) >= 2
        return [self.bits.pop()], {}

    def step(self, action):
        if self.bits:
            return [self.bits.pop()], 0.0, False, False, {}
        return [0], float(action == self.answer), True, False, {}


def test_the_pages_new_kind_of_task_learns_resumes_and_loads_with_no_edit_to_the_core(tmp_path, monkeypatch):
    dlm.load_gin_configs()
    monkeypatch.setattr(task, "TASKS", list(task.TASKS))
    monkeypatch.setitem(gymnasium.registry, "Count-v0", gymnasium.envs.registration.EnvSpec("Count-v0", Count))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sum_task.py").write_text(EXAMPLES[1])
    (tmp_path / "sum.gin").write_text("import sum_task\nDQNAgent.memory = @SumMemory\nSumMemory.decay = 0.9")
    settings = SHORT | {"create_environment.name": "Count-v0", "MLP.hidden_sizes": (16,)}
    settings |= {"Runner.training_steps": 600, "DQNAgent.epsilon_train": 0.5, "Adam.learning_rate": 0.01}
    for name, iterations in (("whole", 2), ("cut", 1), ("cut", 2)):
        dlm.train(tmp_path / name, tmp_path / "sum.gin", settings | {"Runner.num_iterations": iterations})
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    evaluated = dlm.evaluate(tmp_path / "cut", episodes=40, trust_code=True)
    assert evaluated["mean_return"] == 1  # the last bit alone would earn 0.75


def test_a_new_source_is_started_once_and_trains_the_agent(tmp_path):
    starts = []

    class Bandit(AgentSource):
        def start(self):
            starts.append(self.steps)

        def step(self):
            self.agent.begin(0, TimeStep(np.ones(1, np.float32)))
            (action,) = self.agent.act()
            self.agent.observe(0, action, TimeStep(np.ones(1, np.float32), reward=action, terminal=True, last=True))
            self.episodes.add_episode({"return": action, "length": 1})
            self.agent.learn()

        def evaluate(self, seeds, min_steps, check):
            return Evaluation([], {}, {})

    def build(runner):
        agent = runner.new_dqn_agent(Count(), needed_by="Bandit")
        agent.start_online()
        return Bandit(agent)

    settings = {"min_replay_history": 20, "epsilon_decay_period": 100, "epsilon_train": 0.0, "update_period": 1}
    dlm.load_gin_configs([], [f"DQNAgent.{name} = {value}" for name, value in settings.items()])
    for iterations in (1, 2):
        dlm.Runner(tmp_path, num_iterations=iterations, training_steps=200).run_on(build)
    assert starts == [0] and rows(tmp_path)[-1]["train_return"] == 1
