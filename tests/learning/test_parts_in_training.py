"""Each newer part learns a tiny task and continues bit for bit, alone and with the others."""

import numpy as np
import pytest
from helpers import CARTPOLE, bindings, rows, slow, train
from run_contents import assert_same_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Fork

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

RUN = {
    "create_environment.name": "toy/Fork-v0",
    "Runner.num_envs": 8,
    "Runner.num_iterations": 2,
    "Runner.training_steps": 824,  # which stops a rollout and a schedule half way
    "Runner.evaluation_episodes": 0,
    "DQNAgent.gamma": 0.9,
    "DQNAgent.replay_capacity": 1000,
    "DQNAgent.min_replay_history": 64,
    "DQNAgent.update_period": 2,
    "DQNAgent.target_update_period": 32,
    "DQNAgent.epsilon_train": 0.7,
    "DQNAgent.epsilon_decay_period": 0,
    "MLP.hidden_sizes": (32,),
    "Adam.learning_rate": 3e-3,
}
PQN = {
    "DQNAgent.loss": "@QLambdaLoss",
    "DQNAgent.sampler": "@RolloutSampler",
    "DQNAgent.update_period": 64,
    "DQNAgent.updates_per_period": 32,
    "DQNAgent.target_update_period": None,
    "MLP.layer_norm": True,
}
RECURRENT = {
    "DQNAgent.memory": "@RecurrentMemory",
    "RecurrentMemory.units": 16,
    "RecurrentMemory.burn_in": 1,
    "RecurrentMemory.length": 2,
}
HL_GAUSS = {"QHead.distribution": "@HLGauss", "HLGauss.vmax": 1.5, "HLGauss.num_bins": 15}
SPR = {"DQNAgent.loss": "@SPRLoss", "SPRLoss.steps": 2, "QHead.hidden_sizes": (16,)}
ADAMW = {"DQNAgent.optimizer": "@AdamW", "AdamW.learning_rate": 3e-3, "Adam.learning_rate": None}
RESETS = {"DQNAgent.hooks": "[@ShrinkAndPerturb]", "ShrinkAndPerturb.period": 450, "ShrinkAndPerturb.last_step": 900}
SCHEDULES = {"DQNAgent.gamma": 0.5, "AnnealReturns.final_gamma": 0.9, "AnnealReturns.updates": 200}
SCHEDULES |= {"DQNAgent.hooks": "[@AnnealReturns]", "DQNAgent.update_horizon": 2, "AnnealReturns.final_horizon": 1}
REDO = {"DQNAgent.hooks": "[@ReDo]", "ReDo.period": 300}
TOGETHER = RECURRENT | HL_GAUSS | ADAMW | RESETS | REDO | PQN | SPR
TOGETHER |= {"SPRLoss.loss": "@QLambdaLoss", "DQNAgent.hooks": "[@ReDo, @ShrinkAndPerturb]"}
SMALL_BBF = {
    "create_environment.kwargs": {"side": 12},
    "DQNAgent.stack_size": 1,
    "DQNAgent.updates_per_period": 1,
    "DQNAgent.batch_size": 16,
    "DQNAgent.target_update_period": 1,
    "DQNAgent.gamma": 0.8,
    "RandomShift.max_shift": 1,
    "ImpalaCNN.channels": (4,),
    "QHead.shared_sizes": (32,),
    "Categorical.vmax": 1.5,
    "SPRLoss.steps": 2,
    "AnnealReturns.final_gamma": 0.9,
    "AnnealReturns.updates": 200,
    "MLP.hidden_sizes": None,
    **ADAMW,
    **{name: value for name, value in RESETS.items() if name != "DQNAgent.hooks"},
}


def trained(folder, settings, files=()):
    lines = bindings({name: value for name, value in (RUN | settings).items() if value is not None})
    dlm.train(folder, files, lines)


@pytest.mark.parametrize(
    "part",
    [
        "PQN",
        *map(slow, ["RECURRENT", "HL_GAUSS", "SPR", "ADAMW", "RESETS", "SCHEDULES", "REDO", "SMALL_BBF", "TOGETHER"]),
    ],
)
def test_a_part_learns_and_continues_exactly(tmp_path, part):
    settings = globals()[part]
    files = ["atari100k/bbf.gin"] * (part == "SMALL_BBF")
    trained(tmp_path / "whole", settings, files)
    trained(tmp_path / "cut", settings | {"Runner.num_iterations": 1}, files)
    trained(tmp_path / "cut", settings, files)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    policy = dlm.load_policy(tmp_path / "cut")
    env = Fork(12 if files else None)
    q_values = np.array([policy.q_values(env.view(cue)) for cue in (0, 1)])
    assert q_values.diagonal() == pytest.approx([0.9, 0.9], abs=0.15)
    assert all(0 < value < 0.7 for value in q_values[[0, 1], [1, 0]])  # 0.27, from rewards that are noisy


@pytest.mark.full
@pytest.mark.parametrize(
    ("memory", "lowest", "highest"), [(RECURRENT | {"RecurrentMemory.length": 4}, 1, 1), ({}, 0.4, 0.6)]
)
def test_only_a_recurrent_agent_recalls_a_cue(tmp_path, memory, lowest, highest):
    with pytest.warns(RunWarning, match="exact copies"):
        trained(tmp_path, {"create_environment.name": "toy/Recall-v0", "Runner.evaluation_episodes": 64, **memory})
    assert lowest <= rows(tmp_path)[-1]["eval_return"] <= highest


@pytest.mark.full
def test_a_recurrent_agent_reads_pixels_and_text_together(tmp_path):
    settings = {"create_environment.name": "MiniGrid-Empty-5x5-v0", "Runner.training_steps": 48, **RECURRENT}
    settings |= {"DQNAgent.encoder": "@HashEncoder", "DQNAgent.min_replay_history": 16}
    trained(tmp_path / "whole", settings)
    trained(tmp_path / "cut", settings | {"Runner.num_iterations": 1})
    trained(tmp_path / "cut", settings)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.full
def test_minatar_continues_exactly_although_its_sticky_action_outlives_a_reset(tmp_path):
    sticky = {
        "create_environment.name": "MinAtar/Breakout-v1",
        "create_environment.kwargs": {"sticky_action_prob": 0.8},
    }
    settings = sticky | {"Runner.training_steps": 200, "MLP.hidden_sizes": None}
    trained(tmp_path / "whole", settings)
    trained(tmp_path / "cut", settings | {"Runner.num_iterations": 1})
    trained(tmp_path / "cut", settings)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_the_diagnostics_are_in_the_metrics_and_in_tensorboard(tmp_path):
    train(tmp_path, CARTPOLE | {"Runner.max_steps_per_episode": 500, "DQNAgent.gamma": 0.0, "Runner.num_iterations": 1})
    (row,) = rows(tmp_path)
    weights = dlm.load_policy(tmp_path)._task.network.weights()
    weights = {name: each for name, each in weights.items() if not name.startswith("scaling/")}
    assert row["weight_norm"] == pytest.approx(np.linalg.norm(np.concatenate([w.ravel() for w in weights.values()])))
    assert row["eval_discounted_return"] == 1 and 0 < abs(row["eval_predicted_value"]) < 1
    assert row["dormant_units"] * 16 in range(16)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, name in {
        "Train/WeightNorm": "weight_norm",
        "Train/GradientNorm": "gradient_norm",
        "Train/DormantUnits": "dormant_units",
        "Eval/PredictedValue": "eval_predicted_value",
        "Eval/DiscountedReturn": "eval_discounted_return",
    }.items():
        assert events.Scalars(tag)[0].value == pytest.approx(row[name])
