import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import dopamine_lm as dlm
from dopamine_lm.cli import dispatch
from dopamine_lm.core.sources import LaneSource
from dopamine_lm.envs.lanes import Lanes

TESTS = Path(__file__).parent
CHECKOUT = TESTS.parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# A run of a second or two that still updates, syncs its target and wraps its replay.
SHORT = {
    "Runner.num_envs": 2,
    "Runner.num_iterations": 2,
    "Runner.training_steps": 100,
    "Runner.evaluation_episodes": 2,
    "Runner.max_steps_per_episode": 30,
    "DQNAgent.min_replay_history": 20,
    "DQNAgent.batch_size": 16,
    "DQNAgent.replay_capacity": 150,
    "DQNAgent.target_update_period": 24,
    "DQNAgent.epsilon_decay_period": 50,
}
CARTPOLE = {**SHORT, "create_environment.name": "CartPole-v1", "MLP.hidden_sizes": (16,)}


def bindings(settings):
    """Turns a dict into gin bindings. A string that starts with @ or [@ holds references."""
    return [
        f"{name} = {value if str(value).startswith(('@', '[@')) else repr(value)}" for name, value in settings.items()
    ]


def flags(settings):
    return [f"--gin_bindings={binding}" for binding in bindings(settings)]


def train(folder, settings, files=("agents/dqn.gin",), seed=0):
    dlm.train(folder, files, bindings(settings), seed)


def collect(output, episodes, *arguments):
    """Runs the command in this process, and returns what it prints. Its errors are raised."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        dispatch._dispatch(["collect", f"--output={output}", f"--episodes={episodes}", *arguments])
    return json.loads(printed.getvalue())


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def process_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    return {**inherited, "PYTHONPATH": str(TESTS), **variables}


def python(*arguments, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=process_environment(**variables))


def cli(*arguments, **options):
    return python(Path(sys.executable).with_name("dopamine-lm"), *arguments, **options)


def collecting(create_env, *, lanes=1, max_steps=1000, clip_rewards=False, **agent_arguments):
    """Returns an agent and its started source, without a Runner."""
    envs = Lanes(create_env, lanes, max_steps)
    agent = dlm.DQNAgent(envs.env, **{"replay_capacity": 1000, **agent_arguments})
    agent.start_online(clip_rewards)
    source = LaneSource(agent, envs)
    source.start()
    return agent, source


def source_of(**runner_arguments):
    """Builds the source of a run under the loaded configuration, and trains nothing."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as resources:
        runner = dlm.Runner(folder, **runner_arguments)
        return resources.enter_context(runner._opened(resources, claims=False))._source()


def run_steps(agent, source, steps):
    while agent.steps < steps:
        source.step()
    agent.learn()


def live_slots(replay):
    return np.array(replay.live_rows("windows")) % replay.capacity


def all_transitions(agent):
    return agent.learner.read(agent.replay, live_slots(agent.replay), None).batch


def q_values(agent, *stacks):
    """What the online network says of these states, in one batch."""
    return agent.policy._compiled("q_values")(agent.task.new_store().batch(stacks))[0]


def seen(memory, step):
    memory.see(step)
    return memory.stack[-1]


def slow(*values):
    """A case that only .ci/full runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def stepped_logits(decoder, prompts, completion):
    """Returns [prompts, len(completion) + 1, vocabulary], from a left-padded batch and the cache."""
    import tensorflow as tf

    width = max(map(len, prompts)) + 3
    padded = tf.constant([[-1] * (width - len(prompt)) + list(prompt) for prompt in prompts], tf.int32)
    tokens, cache = decoder.begin(padded, len(completion) + 1)
    logits = []
    for token in (*completion, 0):
        states, cache = decoder.step(tokens, cache)
        logits.append(decoder.logits(states))
        tokens = tf.fill([len(prompts)], token)
    return np.stack(logits, axis=1)
