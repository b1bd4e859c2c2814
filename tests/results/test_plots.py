import csv
import io
import json
import re
import resource
import shlex
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from helpers import CHECKOUT
from PIL import Image

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.errors import UserError
from dopamine_lm.results import figure, statistics
from dopamine_lm.results.comparison import compare
from dopamine_lm.results.report import write_report
from dopamine_lm.results.sources import BASELINES, find_curves
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.sweeps import folder
from dopamine_lm.sweeps.grid import Plan

# Random and human scores: Pong -20.7 and 14.6, Breakout 1.7 and 30.5.
SCALES = {"Pong": (-20.7, 35.3), "ALE/Breakout-v5": (1.7, 28.8)}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plot(capsys):
    def run(*arguments, output="out.csv"):
        status = main(["plot", *arguments, "--output", output])
        printed = capsys.readouterr()
        table = {(row["task"], row["method"]): row for row in csv.DictReader(io.StringIO(printed.out))}
        assert (status == 0) == bool(table)
        return table, printed.err

    return run


def write_run(path, returns, env="CartPole-v1", seed=0, gamma=0.9, period=100):
    Path(path).mkdir(parents=True, exist_ok=True)
    run = RunFolder(path)
    run.write_config(f"create_environment.name = {env!r}\nRunner.seed = {seed}\nDQNAgent.gamma = {gamma}\n")
    rows = [{"steps": period * (n + 1), "eval_return": each, "train_return": 1} for n, each in enumerate(returns)]
    run.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_run_whose_environment_a_function_chose_is_plotted(plot):
    write_run("runs/a", [1, 2])
    RunFolder("runs/a").write_config("create_environment.name = @name()\ncreate_environment.kwargs = @arguments()\n")
    table, _ = plot("runs")
    assert [row["value"] for row in table.values()] == ["2"]


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    scores = np.array([[-100, 1, 2, 3, 4, 10, 11, 999]], float).T
    assert statistics.interquartile_mean(scores[::-1]).item() == (2 + 3 + 4 + 10) / 4


def test_the_bootstrap_draws_within_each_task():
    constant = statistics.estimate(statistics.interquartile_mean, [np.zeros((4, 1)), np.ones((4, 1))])
    assert np.ravel(constant).tolist() == [0.5, 0.5, 0.5]
    scores = np.random.default_rng(1).normal(size=(400, 1))
    value, low, high = np.ravel(statistics.estimate(statistics.mean, [scores]))
    assert [value - low, high - value] == pytest.approx([1.96 * scores.std() / 20] * 2, rel=0.1)


def test_a_sweep_across_games_is_human_normalised(plot):
    plan = Plan(grid=[f"create_environment.name = {list(SCALES)}", "DQNAgent.gamma = [0.9, 0.5]"], seeds=[0, 1])
    normalised = {"Pong": [0.0, 0.2], "ALE/Breakout-v5": [0.6, 5.0]}
    for job in plan.jobs(Path("sweep"), Path()):
        game = job.point["create_environment.name"].strip("'")
        gamma = float(job.point["DQNAgent.gamma"])
        folder.enrol(job)
        score = SCALES[game][0] + SCALES[game][1] * normalised[game][job.seed] * (gamma == 0.9)
        write_run(job.folder, [0, score], game, job.seed, gamma)
    table, warnings = plot("sweep", output="figure.pdf")
    across = {method: row for (task, method), row in table.items() if task == "IQM of 2 tasks, human-normalised"}
    assert {method: float(row["value"]) for method, row in across.items()} == {"gamma=0.9": 0.4, "gamma=0.5": 0}
    assert (float(across["gamma=0.9"]["low"]), float(across["gamma=0.9"]["high"])) == (0.3, 2.6)
    assert float(table["Breakout", "gamma=0.9"]["value"]) == pytest.approx(1.7 + 28.8 * 2.8) and not warnings
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF") and "gamma=0.9" in Path("figure.csv").read_text()


def test_loose_runs_are_one_method_if_only_seed_and_task_differ():
    write_run("runs/dqn_0", [1])
    write_run("runs/dqn_acrobot_1", [1], "Acrobot-v1", seed=1)
    write_run("runs/myopic/seed_0", [1], gamma=0.1)
    write_run("runs/myopic/seed_1", [1], gamma=0.1, seed=1)
    write_run("runs/rewritten", [1])
    assert dlm.load_metrics(["runs", "runs/dqn_0"]).method.tolist() == ["dqn", "dqn", "myopic", "myopic", "rewritten"]


def test_a_line_ends_with_its_shortest_run_and_steps_are_interpolated(plot):
    write_run("a_0", [0, 10, None, 30])
    write_run("a_1", [100, 200], seed=1, period=150)
    write_run("a_2", [None], seed=2)
    table, warnings = plot(".")
    row = table["CartPole-v1", "a"]
    assert (row["runs"], row["steps"], row["value"], row["low"], row["high"]) == ("2", "300", "110", "20", "200")
    assert "ends with the shortest" in warnings and "a_2 has no eval_return" in warnings
    assert plot(".", "--max_steps=100")[0]["CartPole-v1", "a"]["low"] == ""


def test_other_tasks_are_scaled_by_their_range_and_a_method_needs_them_all(plot):
    write_run("a_x", [0, 10, 5])
    write_run("a_y", [-8, -4], "Acrobot-v1")
    write_run("b", [0, 5, 5], gamma=0.1)
    table, warnings = plot(".")
    assert table["IQM of 2 tasks, min-max normalised", "a"]["value"] == "0.75" and len(table) == 4
    assert "b has no run on Acrobot-v1" in warnings and "keeps its last score" in warnings


def test_dopamines_curves_are_split_into_runs_and_overlaid_on_training_returns(plot):
    runs = [("DQN", [1, 2]), ("DQN", [3, 6]), ("IQN", [7, 8])]
    records = [{"Iteration": n, "Value": v, "Agent": agent} for agent, values in runs for n, v in enumerate(values)]
    Path("dopamine_MsPacman.JSON").write_text(json.dumps(records, indent=1), encoding="utf-8-sig", newline="\r\n")
    write_run("ours", [99], "ms_pacman")
    table, _ = plot("ours", "dopamine_MsPacman.JSON", "--method=ours", "--method=DQN (Dopamine) -> TF1")
    assert [list(row.values())[:6] for row in table.values()] == [
        ["MsPacman", "ours", "train_return", "1", "100", "1"],
        ["MsPacman", "TF1", "train_return", "2", "500000", "4"],
    ]


def test_baselines_are_found_by_name_and_share_a_runs_task(plot):
    write_run("mine", [1])
    assert list(plot("mine", "baselines/cartpole/dqn", output="a.png")[0]) == [
        ("CartPole-v1", "mine"),
        ("CartPole-v1", "dqn (baseline)"),
    ]
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    everything = dlm.load_metrics([f"baselines/{task.name}" for task in BASELINES.iterdir()])
    assert {"RoadRunner", "TextWorldExpress-v0 twc", "TextWorldExpress-v0 sorting"} < set(everything.task)


def test_curves_are_drawn_against_frames_or_minutes_of_training(plot):
    for seed, rates in enumerate([(10, 5, 10), (20, 10, 4)]):  # 600 steps take 1, 2, 1 and 0.5, 1, 2.5 minutes
        write_run(f"runs/a_{seed}", [], "Pong", seed)
        rows = [
            {"steps": 600 * (n + 1), "eval_return": 10 * n, "steps_per_second": rate} for n, rate in enumerate(rates)
        ]
        RunFolder(f"runs/a_{seed}").metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    (row,) = plot("runs", "--x_axis=minutes", "--threshold=10", output="a.svg")[0].values()
    assert (float(row["minutes"]), float(row["minutes_to_threshold"])) == (4, (3 + 1.5) / 2)
    assert ">Minutes<" in Path("a.svg").read_text()
    (row,) = plot("runs", "--x_axis=frames", "--threshold=10", "--max_steps=1200", output="a.svg")[0].values()
    assert (row["frames"], row["frames_to_threshold"], row["value"]) == ("4800", "4800", "10")


def test_a_name_stays_text_in_the_figure_and_the_table(plot):
    write_run("a", [1, 2])
    write_run("b", [1, 2], gamma=0.1)
    table, _ = plot(".", r"--method=a -> =1+$\x$<b>", "--method=b -> _under", output="a.svg")
    assert ("CartPole-v1", r"'=1+$\x$<b>") in table
    assert r">=1+$\x$&lt;b&gt;<" in Path("a.svg").read_text() and ">_under<" in Path("a.svg").read_text()


def test_control_characters_in_a_name_are_spelled_out(plot):
    write_run("a\x1b[1m\rb", [1, 2])
    assert list(plot(".", output="a.svg")[0]) == [("CartPole-v1", r"a\x1b[1m\rb")]
    assert r"a\x1b[1m\rb" in "".join(ElementTree.parse("a.svg").getroot().itertext())


@pytest.mark.filterwarnings("error:Glyph")
def test_a_character_comes_from_any_installed_font_or_is_named_once(plot, monkeypatch):
    stix = Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")  # has the first character, unlike the default
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: [str(stix)])
    assert figure.families_for("a\u306e\u5317") == (["sans-serif", "STIXGeneral"], {"\u5317"})
    write_run("\u306e\u5317", [1, 2])
    (message,) = plot(".", output="a.png")[1].splitlines()
    assert "No installed font has \u5317." in message


def test_thirty_methods_have_thirty_kinds_of_line(plot, monkeypatch):
    for number in range(30):
        write_run(f"method{chr(0x410 + number)}", [1, 2], gamma=number / 30)
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.extend(figure.axes[0].lines))
    plot(".", output="a.png")
    assert len({(line.get_color(), line.get_linestyle(), line.get_marker()) for line in drawn}) == 30


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure))
    return drawn


def test_smoothing_changes_the_lines_and_their_bands_but_not_the_table(plot, figures):
    write_run("runs/a_0", [0, 6, 0, 12])
    write_run("runs/a_1", [2, 8, 2, 14], seed=1)
    assert plot("runs", "--smooth=3", output="a.png")[0] == plot("runs")[0]
    (axes,) = figures[0].axes
    assert axes.lines[0].get_ydata().tolist() == [1, 4, 3, 7]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 8
    assert "moving averages of 3 points" in figures[0].legends[0].get_title().get_text().replace("\n", " ")


def test_a_figure_takes_a_size_labels_and_reference_lines_and_can_do_without_a_caption(plot, figures):
    write_run("runs/pole", [1, 2])
    write_run("runs/swing", [-3, -4], env="Acrobot-v1")
    labels = ["--label=Steps -> Agent steps", "--label=CartPole-v1 -> $5 pole", "--label=Evaluation return ->"]
    references = ["--reference=Acrobot-v1: Rule = -1e2", "--reference=0"]
    options = ["--panels=tasks", "--nocaption", "--size=3.25x4", *labels, *references]
    plot("runs", *options, output="a.png")
    (figure,) = figures
    assert figure.get_size_inches().tolist() == [3.25, 4]
    assert figure.axes[0].get_subplotspec().get_geometry()[:2] == (2, 1)
    levels = {axes.get_title(): [line.get_ydata()[0] for line in axes.lines[1:]] for axes in figure.axes}
    assert levels == {"$5 pole": [0], "Acrobot-v1": [-100, 0]}
    assert {(axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes} == {("Agent steps", "")}
    assert [text.get_text() for text in figure.legends[0].get_texts()][1:] == ["Rule"]
    assert not figure.legends[0].get_title().get_text()


def test_the_manuals_picture_has_the_shape_that_its_command_draws():
    page = (CHECKOUT / "docs/reference/plots.md").read_text("utf-8")
    script = re.search(r"```sh\ndopamine-lm (.*?)```", page, re.DOTALL)
    assert main(shlex.split(script[1].replace("\\\n", ""))) == 0
    assert Image.open("classic.png").size == Image.open(CHECKOUT / "docs/reference/classic.png").size


def test_a_full_disk_is_named_and_leaves_no_cut_file():
    write_run("run", [1, 2])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    comparison = compare(list(find_curves(["run"])), None, (), None)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"a\.png cannot be written"):
            write_report(comparison, Path("a.png"), "all")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        (["nowhere"], "a.png", "There is no run in"),
        (["baselines/cartpol"], "a.png", "Did you mean 'baselines/cartpole'"),
        (["run"], "a.jpg", "must end in"),
        (["run"], "precious.png", "not one of ours"),
        (["run", "--metric=eval_retrun"], "a.png", "Did you mean 'eval_return'"),
        (["run", "--method=other"], "a.png", "There are: 'run'"),
        (["run", "--panels=aggregate"], "a.png", "two tasks"),
        (["run", "--max_steps=1"], "a.png", "No run has logged"),
        (["run", "--x_axis=frames"], "a.png", "is for Atari games"),
        (["run", "--x_axis=minutes"], "a.png", "needs steps_per_second"),
        (["run", "--size=800x600"], "a.png", "1 to 50 inches"),
        (["run", "--size=1x1"], "a.png", "do not fit in 1x1 inches"),
        (["run", "--label=Return"], "a.png", "--label is 'old -> new'"),
        (["run", "--label=steps -> Frames"], "a.png", "Did you mean 'Steps'"),
        (["run", "--reference=Rule = 37,744"], "a.png", "such as 'Solved = 475'"),
        (["run", "--reference=Pong: 3"], "a.png", "none of the tasks: 'CartPole-v1'"),
        (["curves.json"], "a.png", "as in breakout.json"),
        (["pong.json"], "a.png", "pong.json nests its brackets"),
        (["precious.csv"], "a.png", "neither one of our baselines"),
        ([], "a.png", "Name what to plot"),
    ],
)
def test_a_mistake_is_named(plot, arguments, output, message):
    write_run("run", [1])
    Path("curves.json").write_text("[]")
    Path("pong.json").write_text("[" * 100_000)
    Path("precious.csv").write_text("mine")
    assert message in plot(*arguments, output=output)[1]
    assert Path("precious.csv").read_text() == "mine" and not Path(output).exists()
