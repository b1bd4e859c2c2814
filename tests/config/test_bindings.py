import sys

import gin
import pytest
from helpers import CARTPOLE, bindings, rows, train

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

NO_UPDATES = {**CARTPOLE, "DQNAgent.min_replay_history": 1000, "Runner.evaluation_episodes": 0}


@gin.configurable
def takes_anything(level=1, **options):
    return level, options


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["DQNAgent.gama = 0.9"], "no parameter 'gama'. Did you mean 'gamma'"),
        (["DqnAgent.gamma = 0.9"], "Did you mean 'DQNAgent'"),
        (["DQNAgent.encoder = @NatureCN"], "Did you mean 'NatureCNN'"),
        (["Adam.learningrate = 0.1"], "Did you mean 'learning_rate'"),
        (["takes_anything.levle = 2"], "Did you mean 'level'"),
        (["RATE = 0.1", "Adam.learning_rate = %RAET"], "%RAET is not defined. Did you mean 'RATE'"),
        (["RATE = 0.1", "Adam.learning_rate = %RATE", "RAET = 0.2"], "'RAET', which nothing uses. Did you mean 'RATE'"),
        (["learning_rate = 0.1"], "Did you mean '\\w+.learning_rate'"),
        (["A = %A", "Adam.epsilon = %A"], "%A is not defined"),
        (["DQNAgent.encoder = @big/MLP", "bigg/MLP.hidden_sizes = (3,)"], "scope 'bigg'. Did you mean 'big'"),
        (["create_environment.name = Pong"], "strings in quotes"),
        (["MLP.hidden_sizes = (1,"], "Cannot parse"),
        (["import no_such_module"], "no module 'no_such_module'"),
        (["include 'clasic/dqn.gin'"], "Did you mean 'classic/dqn.gin'"),
        (["DQNAgent.gamma = 1.5"], r"DQNAgent.gamma must be less than or equal to 1, not 1.5"),
        (["DQNAgent.batch_size = 0"], "greater than or equal to 1, not 0"),
        (["DQNAgent.batch_size = 2.5"], "whole number"),
        (["DQNAgent.batch_size = True"], "whole number"),
        (["Adam.learning_rate = '1e-3'"], "must be a number.*not '1e-3'"),
        (["QHead.noisy = 'False'"], "True or False"),
        (["MLP.hidden_sizes = 64"], "list or tuple"),
        (["Runner.log_info_keys = 'won'"], "list or tuple"),
        (["DQNAgent.encoder = 'MLP'"], "@Name"),
        (["DQNAgent.encoder = @MLP()"], "without parentheses"),
        (["DQNAgent.encoder = @NatureCNN"], "needs images"),
        (["DQNAgent.sampler = @Adam"], "DQNAgent.sampler must be"),
        (["DQNAgent.replay_capacity = 1e12"], r"needs about [\d,.]+ GB.*DQNAgent.replay_capacity"),
        (["DQNAgent.loss = @MunchausenLoss", "QHead.distribution = @Categorical"], "MunchausenLoss.*@Categorical"),
        (["QLearningLoss.huber_delta = None", "QHead.distribution = @Quantiles"], "huber_delta = None.*@Quantiles"),
        (["DQNAgent.augmentation = @RandomShift"], "augmentation needs observations that are images"),
        (["DQNAgent.encoder = @ImpalaCNN"], "ImpalaCNN needs images"),
        (["QHead.layer_norm = True"], "nothing to normalize"),
        (["MLP.input_bounds = [(0, 1)]"], "1 pairs, and an observation 4 numbers"),
        (["MLP.input_bounds = [(1, 0)]"], "low below high"),
        (["DQNAgent.target_update_rate = 0"], "greater than 0"),
        (["Runner.training_steps = 1"], "below num_envs"),
        (["create_environment.eval_kwargs = {'colour': 1}"], "colour"),
        (["Adam.use_ema = True"], "use_ema does nothing without ema_overwrite_frequency"),
        (["X = 10", "Categorical.vmin = -%X"], "a minus cannot stand before %"),
        (["QHead.dueling = true"], "write True, not true"),
        (["MLP.activation = \u201crelu\u201d"], "LEFT DOUBLE QUOTATION MARK. Write a straight quote"),
        (["DQNAgent.gamma =\u00a00.5"], "NO-BREAK SPACE. Write a plain space"),
        (["Categorical.vmin = \u22121"], "MINUS SIGN. Write a plain -"),
        (["DQNAgent.gamma = 0,5"], "0,5 has a comma"),
        ([f"MLP.hidden_sizes = {'[' * 5000}"], "brackets may nest 50 deep"),
        ([f"DQNAgent.gamma = 1{'0' * 350}"], "DQNAgent.gamma must be"),
        ([*(f"M{n} = [%M{n + 1}, %M{n + 1}]" for n in range(22)), "M22 = 1"], "1,000,000 values in all"),
        (["DQNAgent.batch_size = 1e9"], "batch_size must be less than or equal to 1048576"),
        (["DQNAgent.stack_size = 1e7"], "stack_size must be less than or equal to 65536"),
        (["Runner.num_envs = 1e8"], "num_envs must be less than or equal to 65536"),
        (["DQNAgent.batches_per_update = 1e12"], r"An update of .* needs at least [\d,.]+ GB"),
        (["MLP.hidden_sizes = (1000000, 1000000)"], r"1,000,000,000,000 weights needs [\d,.]+ GB"),
    ],
)
def test_a_mistake_is_named(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        dlm.train(tmp_path, [], [*bindings(CARTPOLE), *lines])
    assert not (tmp_path / "config.gin").exists()


def test_an_error_gives_the_file_and_the_line_and_leaves_the_old_configuration(tmp_path):
    dlm.load_gin_configs([], ["DQNAgent.gamma = 0.5"])
    (tmp_path / "mine.gin").write_text("DQNAgent.gamma = 0.7\n\nDQNAgent.gama = 0.9\n")
    with pytest.raises(UserError, match=r"mine\.gin, line 3"):
        dlm.load_gin_configs([tmp_path / "mine.gin"])
    assert gin.query_parameter("DQNAgent.gamma") == 0.5


def test_config_gin_holds_what_took_effect_and_reproduces_the_run(tmp_path):
    lines = [
        "SIZE = 7",
        "DQNAgent.encoder = @small/MLP",
        "small/MLP.hidden_sizes = [%SIZE]",
        "DQNAgent.optimizer = @Adam()",
    ]
    settings = {**NO_UPDATES, "DQNAgent.replay_capacity": 1e3}
    del settings["MLP.hidden_sizes"]
    dlm.train(tmp_path / "a", [], [*bindings(settings), *lines], seed=3)
    text = (tmp_path / "a/config.gin").read_text()
    for line in (
        "small/MLP.hidden_sizes = (7,)",
        "DQNAgent.replay_capacity = 1000",
        "Adam.beta_1 = 0.9",
        "Runner.seed = 3",
    ):
        assert f"\n{line}\n" in text
    assert "RMSprop" not in text
    dlm.train(tmp_path / "b", [tmp_path / "a/config.gin"])
    assert (tmp_path / "b/config.gin").read_text() == text
    assert rows(tmp_path / "a")[1]["train_return"] == rows(tmp_path / "b")[1]["train_return"]


def test_a_binding_without_effect_is_a_warning(tmp_path):
    with pytest.warns(RunWarning, match=r"RMSprop\.rho .* never builds RMSprop"):
        train(tmp_path / "a", {**NO_UPDATES, "RMSprop.rho": 0.5})
    dlm.load_gin_configs([], bindings(NO_UPDATES))
    with pytest.warns(RunWarning, match=r"Runner\.num_iterations .* overridden by Python"):
        dlm.Runner(tmp_path / "b", num_iterations=1).run_experiment()
    assert "Runner.num_iterations = 1\n" in (tmp_path / "b/config.gin").read_text()


@pytest.mark.parametrize(
    "changes",
    [
        {"Adam.ema_momentum": 0.5},
        {"Runner.init_checkpoint": "best"},
        {"QHead.distribution": "@Categorical", "QLearningLoss.huber_delta": 2.0},
    ],
)
def test_a_setting_that_another_one_switches_off_is_a_warning(tmp_path, changes):
    with pytest.warns(RunWarning, match=list(changes)[-1]):
        train(tmp_path, NO_UPDATES | changes | {"Runner.num_iterations": 1, "Runner.training_steps": 2})


@pytest.mark.parametrize(("files", "times"), [(1000, 1), (30, 2)])
def test_includes_without_end_are_refused(tmp_path, files, times):
    for number in range(files):
        (tmp_path / f"{number}.gin").write_text(f"include '{number + 1}.gin'\n" * times)
    (tmp_path / f"{files}.gin").touch()
    with pytest.raises(UserError, match=r"\.gin, line \d: includes may nest 50 deep, and number 1,000 in all"):
        dlm.load_gin_configs(tmp_path / "0.gin")


def test_includes_resolve_beside_the_including_file(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/top.gin").write_text("include 'classic/dqn.gin'\ninclude 'base.gin'\n")
    (tmp_path / "configs/base.gin").write_text("DQNAgent.gamma = 0.25\n")
    (tmp_path / "base.gin").write_text("DQNAgent.gamma = 0.75\n")
    monkeypatch.chdir(tmp_path)
    dlm.load_gin_configs("configs/top.gin")
    assert gin.query_parameter("DQNAgent.gamma") == 0.25
    assert gin.query_parameter("create_environment.name") == "CartPole-v1"
    (tmp_path / "configs/base.gin").write_text("include 'top.gin'\n")
    with pytest.raises(UserError, match="includes it in turn"):
        dlm.load_gin_configs("configs/top.gin")


def test_a_file_as_windows_saves_it(tmp_path):
    text = "\ufeff# café\r\n\r\nDQNAgent.gamma = \\\r\n  0.25  \r\nMLP:\r\n\thidden_sizes = (3,\r\n 4)"
    (tmp_path / "a.gin").write_bytes(text.encode())
    dlm.load_gin_configs([tmp_path / "a.gin"])
    assert (gin.query_parameter("DQNAgent.gamma"), gin.query_parameter("MLP.hidden_sizes")) == (0.25, (3, 4))
    (tmp_path / "a.gin").write_bytes(text.encode("utf-16"))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        dlm.load_gin_configs([tmp_path / "a.gin"])


def test_a_notebook_cell_that_registers_a_part_can_run_twice(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(gin.config, "_INTERACTIVE_MODE", False)
    for version in (1, 2):

        @gin.configurable
        def cell_part(value=None, version=version):
            return value, version

        dlm.load_gin_configs([], ["cell_part.value = 5"])
        assert cell_part() == (5, version)
