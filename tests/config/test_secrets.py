"""A key among the settings reaches the user's code, and neither the run folder nor a callback."""

import types

import gymnasium
import pytest
from helpers import CARTPOLE, rows

import dopamine_lm as dlm
from dopamine_lm.errors import UserError


def test_a_key_is_not_stored_and_may_change(tmp_path):
    received = []
    configs = []

    def remote(api_key, answer_key):
        received.append(api_key)
        return gymnasium.make("CartPole-v1").unwrapped

    def settings(iterations, key, answer_key="a"):
        brief = {"Runner.num_iterations": iterations, "Runner.training_steps": 4, "Runner.evaluation_episodes": 0}
        kwargs = {"api_key": key, "answer_key": answer_key}
        return CARTPOLE | brief | {"create_environment.name": "Remote-v0", "create_environment.kwargs": kwargs}

    gymnasium.register("Remote-v0", remote)
    tracker = types.SimpleNamespace(start=lambda run: configs.append(run.config))
    dlm.train(tmp_path, (), settings(1, "hunter2"), callbacks=[tracker])
    dlm.train(tmp_path, (), settings(2, "hunter3"))
    assert set(received) == {"hunter2", "hunter3"} and len(rows(tmp_path)) == 2
    assert configs[0]["create_environment.kwargs"] == "{'answer_key': 'a', 'api_key': %python.masked.secret}"
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter" in file.read_bytes()]
    assert dlm.load_policy(tmp_path).act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(UserError, match=r"'answer_key': 'a', .* now"):
        dlm.train(tmp_path, (), settings(3, "hunter3", "b"))
    with pytest.raises(UserError, match=r"needs create_environment\.kwargs.* a key or a password"):
        dlm.evaluate(tmp_path, episodes=1)
