"""The library is a guest in its process: it changes no global state, and works whatever that state is."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from helpers import CARTPOLE, SHORT, bindings, python, rows, slow, train
from toy_envs import Bandit

import dopamine_lm as dlm
from dopamine_lm.core.saved_policy import SavedPolicy
from dopamine_lm.errors import UserError
from dopamine_lm.text.transformer import TransformerEncoder

PROMPTS = ("open the red door", "go north")


@pytest.mark.full
def test_plain_t5_small_loads_inside_an_agent_factory_and_trains(tmp_path):
    import transformers

    agents = []

    def create_agent(sess, environment, summary_writer=None):
        model = transformers.TFAutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
        tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")

        class T5Encoder(keras.layers.Layer):
            def prepare(self, text):
                hidden_states = model.encoder(tokenizer(text, return_tensors="tf").input_ids).last_hidden_state
                return hidden_states.numpy()[0].mean(axis=0), False

            def call(self, embeddings):
                return embeddings

        agents.append(dlm.DQNAgent(environment, encoder=T5Encoder))
        return agents[0]

    dlm.load_gin_configs([], bindings({**SHORT, "Adam.learning_rate": 0.01, "DQNAgent.epsilon_train": 0.5}))
    dlm.Runner(tmp_path, create_agent, lambda: Bandit(PROMPTS)).run_experiment()
    assert tf.executing_eagerly()
    assert rows(tmp_path)[-1]["eval_return"] == 1
    assert SavedPolicy(agents[0].task).q_values(PROMPTS[0]) == pytest.approx([1, 0], abs=0.3)


@pytest.mark.full
def test_the_global_dtype_policy_is_neither_used_nor_changed(tiny_model, tmp_path):
    settings = {
        **SHORT,
        "create_environment.name": "dopamine_lm/Maze-v0",
        "TransformerEncoder.model_name": tiny_model("t5"),
    }
    train(tmp_path / "plain", settings)
    expected = dlm.load_policy(tmp_path / "plain").q_values("go north")
    try:
        keras.mixed_precision.set_global_policy("mixed_float16")
        tf_keras.mixed_precision.set_global_policy("mixed_float16")
        random_state = random.getstate()
        train(tmp_path / "mixed", settings)
        values = dlm.load_policy(tmp_path / "mixed").q_values("go north")
        assert keras.mixed_precision.global_policy().name == "mixed_float16"
        assert tf_keras.mixed_precision.global_policy().name == "mixed_float16"
        assert random.getstate() == random_state
    finally:
        keras.mixed_precision.set_global_policy("float32")
        tf_keras.mixed_precision.set_global_policy("float32")
    assert values.dtype == np.float32 and (values == expected).all()


@pytest.mark.full
@pytest.mark.parametrize("layers", [0, 1])
def test_a_model_asked_for_inside_a_tf_function_is_built_eagerly(tiny_model, layers):
    encoder = functools.partial(TransformerEncoder, tiny_model("t5"), trainable_layers=layers)

    def build():
        return SavedPolicy(dlm.DQNAgent(Bandit(PROMPTS), encoder=encoder, replay_capacity=10).task)

    built = []

    @tf.function
    def traced():
        with tf.name_scope("outer"):
            if not built:
                built.append(build())
        return tf.constant(0)

    traced()
    assert (built[0].q_values("go north") == build().q_values("go north")).all()


def test_a_graph_context_is_refused_before_anything_is_built(tmp_path):
    with tf.Graph().as_default(), pytest.raises(UserError, match=r"eager mode is off.*tf\.Graph"):
        train(tmp_path / "run", CARTPOLE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("prelude", "variables", "message"),
    [
        slow("import tensorflow as tf; tf.compat.v1.disable_eager_execution()", {}, "eager mode is off"),
        ("", {"KERAS_BACKEND": "torch"}, "backend is 'torch'"),
    ],
)
def test_an_unfit_process_is_told_so(tmp_path, prelude, variables, message):
    result = python(
        "-c", f"{prelude}\nimport dopamine_lm\ndopamine_lm.train('run', ['classic/dqn.gin'])", cwd=tmp_path, **variables
    )
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.full
def test_a_host_program_keeps_its_own_flags(tmp_path):
    program = f"""
from absl import app, flags
flags.DEFINE_integer("seed", 0, "The host's.")
import dopamine_lm.cli, dopamine_lm.train
import tensorflow as tf

def main(_):
    before = set(flags.FLAGS)
    dopamine_lm.train("run", gin_bindings={bindings(CARTPOLE)!r}, seed=3)
    print(flags.FLAGS.seed, "base_dir" in flags.FLAGS, set(flags.FLAGS) == before, tf.executing_eagerly())

app.run(main)
"""
    result = python("-c", program, "--seed=7", cwd=tmp_path)
    assert result.stdout == "7 False True True\n", result.stderr
    assert "Runner.seed = 3" in (tmp_path / "run/config.gin").read_text()
