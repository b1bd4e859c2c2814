"""Makes the stored runs in fixtures/, with what the release did with them. It uses the public surface alone.

With a release installed: python tests/stored_runs.py NEW_FOLDER MODELS_FOLDER [KIND...]

A run records its model's absolute path, so give a neutral one, such as /models, that holds fixtures/models.
"""

import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
from helpers import SHORT, bindings, flags, rows

import dopamine_lm as dlm
from dopamine_lm.cli import main

BRIEF = {**SHORT, "Runner.num_iterations": 1, "Runner.training_steps": 40, "DQNAgent.batch_size": 4}
ATARI = {**BRIEF, "Runner.max_steps_per_episode": 12, "QHead.hidden_sizes": (2,), "DQNAgent.update_horizon": 3}
MAZE = {**BRIEF, "create_environment.name": "dopamine_lm/Maze-v0", "TransformerEncoder.model_name": "MODELS/bert"}
EMA = {"Adam.use_ema": True, "Adam.ema_overwrite_frequency": 3}
OFFLINE = {"Runner.num_iterations": 1, "Runner.training_steps": 8, "DQNAgent.batch_size": 4}
WRITING = {name: value for name, value in BRIEF.items() if "epsilon" not in name and "episode" not in name}
LORA = {"TransformerEncoder.model_name": "random:16x2", "Lora.blocks": 1, "Lora.rank": 2, "Decoding.max_new_tokens": 4}
TOKENS = {"Runner.num_envs": 4, "Decoding.max_new_tokens": 3, "Decoding.top_k": 6, "TokenHead.hidden_sizes": (4,)}
DOPAMINE_GIN = """import dopamine.discrete_domains.gym_lib
create_agent.agent_name = 'rainbow'
create_gym_environment.environment_name = 'CartPole'
create_gym_environment.version = 'v1'
Runner.create_environment_fn = @gym_lib.create_gym_environment
Runner.training_steps = 40
Runner.evaluation_steps = 20
RainbowAgent.stack_size = %gym_lib.CARTPOLE_STACK_SIZE
RainbowAgent.network = @gym_lib.CartpoleRainbowNetwork
RainbowAgent.num_atoms = 5
RainbowAgent.min_replay_history = 20
RainbowAgent.optimizer = @tf.train.RMSPropOptimizer()
WrappedPrioritizedReplayBuffer.replay_capacity = 150
WrappedPrioritizedReplayBuffer.batch_size = 4
"""
SALE = [("Dealer", "go north"), ("Dealer", "open"), ("Buyer", "the door"), ("Dealer", "red")]
LMRL_RECORDS = [
    {"lines": ["red door? blue", "open? go"], "correct": False, "word": ["door"]},
    {"from_state": "north", "action": "go", "reward": 0, "done": False},
    {"from_state": "south", "action": "open", "reward": 1, "done": True},
    {
        "buyer_info": {"budget": 30000},
        "lines": [{"role": role, "text": text} for role, text in SALE],
        "output": {"car_bought": True, "msrp": 20000, "buy_price": 18000},
    },
    {"observations": ["go", "the door", "open the red door " * 3], "actions": ["red", "blue"], "rewards": [0, 1]}
    | {"terminated": False},
]
OWN_MODULE = """from typing import NamedTuple

import gin
import gymnasium
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces


class Board(gymnasium.Env):
    board = spaces.Box(0, 2, (2, 3), np.uint8)
    observation_space = spaces.Dict({"action_mask": spaces.MultiBinary(3), "board": board})
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.view(), {}

    def step(self, action):
        return self.view(), 50.0 * action, self.np_random.random() < 0.2, False, {}

    def view(self):
        return {"action_mask": np.array([1, 1, 0], np.int8), "board": self.np_random.integers(3, size=(2, 3))}

    def action_masks(self):
        return [False, True, True]


@gin.configurable
class StoredEncoder(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.gain = tf.Variable(0.5)
        self.dense = keras.layers.Dense(4)

    def call(self, observations):
        return self.gain * self.dense(observations)


@gin.configurable
class StoredHead(keras.layers.Layer):
    def __init__(self, num_actions):
        super().__init__()
        self.second = keras.layers.Dense(num_actions, name="second")
        self.first = keras.layers.Dense(num_actions, name="first")

    def call(self, features, seed=None, training=False):
        return Output(self.first(features) + 2 * self.second(features))


class Output(NamedTuple):
    q_values: tf.Tensor


@gin.configurable
class StoredLoss:
    def __init__(self):
        self.offset = keras.Variable(0.0)

    def __call__(self, online, target, batch, seed):
        taken = tf.gather(online(batch.observations).q_values, batch.actions, batch_dims=1)
        errors = tf.square(batch.rewards + self.offset - taken)
        return tf.reduce_mean(errors), errors, {}


gymnasium.register("StoredBoard-v0", Board)
"""
SMALL = {**BRIEF, "MLP.hidden_sizes": (4,)}
ARRAY_RECORDS = [
    {"observations": [[100 * n, 5], [7, n], [0, 0]], "actions": [n % 2, 1], "rewards": [30 * n, -5], "terminated": True}
    for n in range(10)
]
HANDS = "episode,sum,dealer,ace,action,reward,done\n" + "".join(
    f"{n // 2},{12 + n % 9},{1 + n % 10},{n % 3 % 2},{1 - n % 2},{n % 2 * (n % 3 - 1)},{n % 2}\n" for n in range(40)
)
SERVED = {
    "Server.observation_space": {"type": "Box", "shape": (2,)},
    "Server.action_space": {"type": "Discrete", "n": 2},
    **{name: value for name, value in SMALL.items() if "Runner" not in name},
    "Runner.training_steps": 40,
}

# For each kind of run: its gin files, its bindings, and the files that it reads.
RUNS = {
    "atari": (
        ["atari100k/laptop.gin"],
        {**ATARI, "create_environment.name": "Breakout", "NatureCNN.convolutions": [(2, 12, 12)]},
        {},
    ),
    "atari_by_old_id": (
        ["agents/dqn.gin"],
        {**ATARI, "create_environment.name": "PongNoFrameskip-v4", "NatureCNN.convolutions": [(2, 20, 20)]},
        {},
    ),
    "dopamine_gin": (
        ["dopamine.gin"],
        {"Runner.num_iterations": 1, "MLP.hidden_sizes": (4,)},
        {"dopamine.gin": DOPAMINE_GIN},
    ),
    "tuple_observations": (
        ["agents/iqn.gin"],
        {**BRIEF, **EMA, "create_environment.name": "Blackjack-v1", "MLP.hidden_sizes": (4,)},
        {},
    ),
    "text": (["agents/dqn.gin"], MAZE, {}),
    "trainable": (["agents/dqn.gin"], {**MAZE, "TransformerEncoder.trainable_layers": 1}, {}),
    "tuned_on_a_table": (
        ["generation/tune.gin"],
        {
            **WRITING,
            **TOKENS,
            "Runner.evaluation_episodes": 4,
            "DQNAgent.update_period": 4,
            "TransformerEncoder.model_name": "MODELS/t5-generator",
            "Generation.prompts": "prompts.tsv",
            "Generation.reward_fn": "@ClassifierReward",
            "ClassifierReward.model_name": "MODELS/bert-classifier",
        },
        {"prompts.tsv": 'prompt\ttopic\n"go"\ta\n\tb\nopen the door\tc\n'},
    ),
    "logged_dialogues": (
        ["generation/tune.gin", "offline/cloning.gin"],
        {
            **OFFLINE,
            **TOKENS,
            "TransformerEncoder.model_name": "MODELS/gpt2",
            "TransformerEncoder.trainable_layers": 1,
            "Runner.dataset": "lmrl.jsonl",
        },
        {"lmrl.jsonl": "".join(json.dumps(record) + "\n" for record in LMRL_RECORDS)},
    ),
    "dict_observations": (
        ["minigrid/dqn.gin"],
        {**BRIEF, "DictEncoder.hidden_sizes": (4,), "QHead.hidden_sizes": (4,), "SmallCNN.convolutions": ((2, 1),)},
        {},
    ),
    "text_actions": (
        ["text/drrn.gin"],
        {**BRIEF, "TransformerEncoder.model_name": "MODELS/bert", "Combiner.width": 4, "QHead.hidden_sizes": (4,)},
        {},
    ),
    "express": (  # its config has since become a Reader's
        ["text/textworld_express.gin"],
        {
            **{name: value for name, value in BRIEF.items() if not name.endswith(("batch_size", "capacity"))},
            "TransformerEncoder.model_name": "MODELS/bert",
            "Combiner.width": 4,
        },
        {},
    ),
    "recurrent_with_hooks": (
        ["classic/recurrent.gin"],
        {
            **BRIEF,
            "RecurrentMemory.units": 4,
            "RecurrentMemory.burn_in": 1,
            "RecurrentMemory.length": 2,
            "QHead.hidden_sizes": (4,),
            "MLP.hidden_sizes": (4,),
            "DQNAgent.sampler": "@PrioritizedSampler",
            "DQNAgent.hooks": "[@ReDo]",
            "ReDo.period": 30,
        },
        {},
    ),
    "rollouts": (
        ["classic/pqn.gin"],
        {
            **{name: value for name, value in BRIEF.items() if "target" not in name and "history" not in name},
            "DQNAgent.update_period": 16,  # so the save falls within a rollout
            "DQNAgent.updates_per_period": 4,
            "MLP.hidden_sizes": (4,),
        },
        {},
    ),
    "lora": (
        ["generation/lora.gin"],
        {
            **{name: value for name, value in WRITING.items() if "target" not in name},
            **LORA,
            "Runner.evaluation_episodes": 2,
            "Generation.prompts": ["go north", "open the door"],
            "Generation.reward_fn": "@ClassifierReward",
            "ClassifierReward.model_name": "MODELS/bert-classifier",
        },
        {},
    ),
    "dialogue": (
        ["dialogue/online.gin"],
        {
            **WRITING,
            **LORA,
            "create_environment.name": "dopamine_lm/WrittenMaze-v0",
            "Runner.evaluation_episodes": 2,
            "Runner.max_steps_per_episode": 5,
            "Dialogue.max_turns": 1,
            "TurnHead.hidden_size": 4,
        },
        {},
    ),
    "own_modules": (
        ["own.gin"],
        {
            **BRIEF,
            "create_environment.name": "StoredBoard-v0",
            "DQNAgent.encoder": "@StoredEncoder",
            "DQNAgent.head": "@StoredHead",
            "DQNAgent.loss": "@StoredLoss",
        },
        {"own.gin": "import stored_module\ninclude 'classic/dqn.gin'\n", "stored_module.py": OWN_MODULE},
    ),
    "idle_average": (["classic/dqn.gin"], {**SMALL, "Adam.use_ema": True}, {}),
    "rainbow": (["classic/rainbow.gin"], {**SMALL, "create_environment.name": "Acrobot-v1"}, {}),
    "normalized": (
        ["classic/dqn.gin"],
        {**SMALL, "create_environment.wrappers": "[@gymnasium.wrappers.NormalizeReward]"},
        {},
    ),
    "logged_arrays": (
        ["offline/implicit.gin"],
        {**OFFLINE, "MLP.hidden_sizes": (4,), "DQNAgent.stack_size": 2, "Runner.dataset": "arrays.jsonl"},
        {"arrays.jsonl": "".join(json.dumps(record) + "\n" for record in ARRAY_RECORDS)},
    ),
    "critic": (
        ["dialogue/ilql.gin"],
        {**OFFLINE, **LORA, "TokenCritic.hidden_size": 4, "Runner.dataset": "turns.jsonl"},
        {"turns.jsonl": "".join(json.dumps(LMRL_RECORDS[-1] | {"rewards": [n, 9]}) + "\n" for n in range(10))},
    ),
    "turn_critic": (
        ["dialogue/online.gin"],
        {
            **{name: value for name, value in WRITING.items() if "target" not in name},
            **LORA,
            "create_environment.name": "dopamine_lm/WrittenMaze-v0",
            "Runner.evaluation_episodes": 2,
            "Runner.max_steps_per_episode": 5,
            "Dialogue.max_turns": 1,
            "TurnCritic.hidden_size": 4,
        },
        {},
    ),
    "reader": (
        ["text/reader.gin"],
        {**BRIEF, "TransformerEncoder.model_name": "MODELS/bert", "Reader.width": 4, "QHead.hidden_sizes": (4,)},
        {},
    ),
    "attention": (
        ["classic/transformer.gin"],
        {**SMALL, "TransformerMemory.length": 4, "TransformerMemory.width": 4},
        {},
    ),
    "table": (
        ["offline/cql.gin"],
        {
            **OFFLINE,
            "MLP.hidden_sizes": (4,),
            "Runner.dataset": "hands.csv",
            "Dataset.observation_columns": ["sum", "dealer", "ace"],
            "Dataset.column_kinds": {"dealer": "category"},
        },
        {"hands.csv": HANDS},
    ),
    "fine_tuned": (
        ["offline/fine_tune.gin"],
        {**BRIEF, "create_environment.name": "Blackjack-v1", "Runner.init_from": "../table/run"},
        {},
    ),
    "ilql": (
        ["offline/ilql.gin"],
        {**OFFLINE, **TOKENS, "TransformerEncoder.model_name": "MODELS/gpt2", "Runner.dataset": "completions.jsonl"},
        {},
    ),
}
# Today's release opens these, and would refuse to make them.
NO_LONGER_MADE = ("express", "dialogue", "idle_average", "normalized")
# For each kind of data set: the flags of `collect`.
DATA_SETS = {
    "masked.jsonl.gz": ["--gin_bindings=create_environment.name = 'Taxi-v4'"],
    "text.jsonl": ["--gin_bindings=create_environment.name = 'dopamine_lm/TextNavPartial-v0'"],
    "completions.jsonl": [
        "--base_dir=../tuned_on_a_table/run",
        "--gin_bindings=Generation.prompts = ['go', 'open the door']",
    ],
}


def command(*arguments):
    """Returns the JSON that a command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(arguments) == 0
    return json.loads(output.getvalue())


def behaviour(run):
    """What a run's policy answers, as numbers or as texts."""
    policy = dlm.load_policy(run, trust_code=True)
    if hasattr(policy, "generate"):
        return policy.generate(["go north", "open the door"] * 4, seed=0)
    config = Path(run, "config.gin").read_text()
    if "'turns.jsonl'" in config:
        return [policy.act(text) for text in ("go", "the door", "open")]
    if "'hands.csv'" in config:
        return policy.q_values({"sum": 15, "dealer": 10, "ace": 0}).tolist()
    if "'arrays.jsonl'" in config or "Server." in config:
        return policy.q_values([300, 2]).tolist()
    dlm.load_gin_configs(Path(run, "config.gin"))
    is_format_1 = json.loads(Path(run, "format.json").read_text())["format_version"] == 1
    reads_whole_screens = is_format_1 and "PongNoFrameskip-v4" in config
    env = gymnasium.make("PongNoFrameskip-v4") if reads_whole_screens else dlm.create_environment()
    observation, info = env.reset(seed=0)
    answers = []
    writes = isinstance(env.action_space, gymnasium.spaces.Text) and "valid_actions" not in info
    for _ in range(3):  # the later ones see a stack of frames
        offered = info.get("valid_actions")
        q_values = None if writes else policy.q_values(observation, offered).tolist()
        action = policy.act(observation, offered)
        answers += [action] if writes else q_values
        observation, *_, info = env.step(action if isinstance(action, str) else 1)
    return answers


def make_run(name, models):
    files, settings, inputs = RUNS[name]
    for file, text in inputs.items():
        Path(file).write_text(text)
    if name == "ilql":
        shutil.copy("../data_sets/completions.jsonl", ".")
    given = bindings(settings)
    dlm.train("run", files, [binding.replace("MODELS", models) for binding in given], seed=0)
    expected = {"gin_files": files, "gin_bindings": given, "behaviour": behaviour("run")}
    if "Runner.dataset" not in settings:
        expected["returns"] = command("evaluate", "--base_dir=run", "--episodes=2", "--trust_code")["returns"]
    dlm.train(shutil.copytree("run", "continued"), (), "Runner.num_iterations = 2", trust_code=True)
    expected["next_row"] = {key: rows("continued")[1][key] for key in ("steps", "updates", "loss", "train_return")}
    shutil.rmtree("continued")
    Path("run/.lock").unlink(missing_ok=True)
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def make_data_sets():
    limit = "--gin_bindings=Runner.max_steps_per_episode = 3"
    summaries = {
        name: command("collect", f"--output={name}", "--episodes=10", *flags, *[limit] * ("base_dir" not in flags[0]))
        for name, flags in DATA_SETS.items()
    }
    Path("expected.json").write_text(json.dumps(summaries, indent=1) + "\n")


def serve(run, *arguments):
    """Plays against a server until its run is complete."""
    command = [sys.executable, "-m", "dopamine_lm", "serve", f"--base_dir={run}", "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            addresses = (re.search(r"Listening on (\S+),", line) for line in process.stderr)
            client = dlm.PolicyClient(next(filter(None, addresses))[1], timeout=20)
            for number in range(10):
                episode = client.start_episode()
                for step in range(4):
                    client.log_returns(episode, 20.0 * client.get_action(episode, [100 * number, step]))
                client.end_episode(episode, [0, 0])
            assert process.wait(60) == 0
        finally:
            process.kill()


def make_served():
    given = ["--gin_files=classic/dqn.gin", *flags(SERVED)]
    serve("run", *given, "--gin_bindings=Runner.num_iterations = 1")
    serve(shutil.copytree("run", "continued"), "--gin_bindings=Runner.num_iterations = 2")
    next_row = {key: rows("continued")[1][key] for key in ("steps", "updates", "loss", "train_return")}
    shutil.rmtree("continued")
    Path("run/.lock").unlink(missing_ok=True)
    expected = {"flags": given, "behaviour": behaviour("run"), "next_row": next_row}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def make_sweep():
    listed = json.dumps(bindings(SMALL), indent=4)
    grid = 'grid = ["DQNAgent.gamma = [0.5, 0.9]"]'
    Path("sweep.toml").write_text(f'gin_files = ["classic/rainbow.gin"]\ngin_bindings = {listed}\n{grid}\n')
    assert main(["sweep", "--base_dir=runs", "--sweep_file=sweep.toml"]) == 0
    for file in (*Path().rglob(".lock"), *Path().rglob("*.log")):  # a log has the paths of the machine
        file.unlink()


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    models_folder = sys.argv[2]
    others = {"data_sets": make_data_sets, "served": make_served, "sweep": make_sweep}
    runs = [kind for kind in RUNS if kind not in (*NO_LONGER_MADE, "ilql")]
    for kind in sys.argv[3:] or [*runs, *others, "ilql"]:
        (root / kind).mkdir(parents=True)
        with contextlib.chdir(root / kind):
            others[kind]() if kind in others else make_run(kind, models_folder)
