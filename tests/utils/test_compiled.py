"""TensorFlow's public API stands in for its private one."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import CARTPOLE, rows, train
from run_contents import assert_same_run

from dopamine_lm.utils import compiled
from dopamine_lm.utils.compiled import Compiled

PACKAGE = Path(compiled.__file__).parents[1]
PRIVATE_NAMES = ("EagerTensor", "context", "executor_scope", "new_executor", "pywrap_tf_session", "quick_execute")
ONES = np.ones(3, np.float32)

needs_private_api = pytest.mark.skipif(not compiled.USES_PRIVATE_API, reason="this TensorFlow is untested")


def use_public_api(monkeypatch):
    monkeypatch.setattr(compiled, "USES_PRIVATE_API", False)
    for name in PRIVATE_NAMES:
        monkeypatch.delattr(compiled, name)


@needs_private_api
@pytest.mark.parametrize("jit_compile", [True, False])
def test_both_apis_give_the_same_bits(monkeypatch, jit_compile):
    rng = np.random.default_rng(0)
    inputs = (rng.random((300, 200), np.float32), rng.random(200) < 0.5, rng.integers(9, size=3))

    def results():
        total = tf.Variable(0.0)

        def function(large, mask, counts):
            means = tf.reduce_mean(tf.tanh(large) * tf.cast(mask, tf.float32), axis=0)
            return [means, total.assign_add(tf.reduce_sum(means)), counts * 2]

        call = Compiled(function, jit_compile)
        outputs = call(*inputs) + call.start(*inputs)()
        assert call.compilations == 1
        return [(output.dtype, output.shape, output.tobytes()) for output in outputs]

    private = results()
    use_public_api(monkeypatch)
    assert results() == private


@needs_private_api
def test_both_apis_give_the_same_run(tmp_path, monkeypatch):
    train(tmp_path / "private", CARTPOLE)
    use_public_api(monkeypatch)
    train(tmp_path / "public", CARTPOLE)
    assert rows(tmp_path / "public")[-1]["updates"] > 0
    assert_same_run(tmp_path / "public", tmp_path / "private")


def assert_a_fresh_import_uses_the_public_api():
    module = runpy.run_path(compiled.__file__)
    assert not module["USES_PRIVATE_API"]
    finish = module["Compiled"](lambda x: [x + 1], jit_compile=True).start(ONES)
    np.testing.assert_equal(finish(), [ONES + 1])


@pytest.mark.parametrize("version", ["2.2.0", "2.19.1", "2.23.0-rc0", "3.20.0"])
def test_an_untested_tensorflow_gets_the_public_api(monkeypatch, version):
    monkeypatch.setattr(tf, "__version__", version)
    assert_a_fresh_import_uses_the_public_api()


def test_a_missing_private_module_gives_way_to_the_public_api(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow.python.eager.executor", None)
    assert_a_fresh_import_uses_the_public_api()


def test_a_tested_tensorflow_gets_the_private_api():
    is_tested = tf.__version__.startswith(("2.20.", "2.21.", "2.22."))
    assert compiled.USES_PRIVATE_API is is_tested


def test_one_module_imports_the_private_api():
    private_import = re.compile(r"(from|import) tensorflow\.(python|core)")
    users = [path.name for path in PACKAGE.rglob("*.py") if private_import.search(path.read_text(encoding="utf-8"))]
    assert users == ["compiled.py"]
