"""One process can make run after run."""

import gc
import sys
import threading
import weakref

import numpy as np
import pytest
import tensorflow as tf
from helpers import CARTPOLE, train
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning
from dopamine_lm.utils import compiled, leftovers, machine_memory
from dopamine_lm.utils.compiled import Compiled
from dopamine_lm.utils.leftovers import free_leftovers
from dopamine_lm.utils.machine_memory import memory_map_count

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's memory maps"),
    pytest.mark.skipif(not compiled.USES_PRIVATE_API, reason="only TensorFlow's private API can free"),
]

ONES = np.ones(8, np.float32)


@pytest.fixture
def frees_at_once(monkeypatch):
    tf.constant(0)  # starts eager mode
    monkeypatch.setattr(leftovers, "TOLERATED_GROWTH", leftovers._Usage(-np.inf, -np.inf))


@pytest.fixture
def drops(monkeypatch):
    """Has an item for each time that the executables would have been dropped."""
    calls = []
    monkeypatch.setattr(leftovers, "drop_xla_executables", lambda: calls.append(True))
    return calls


def test_executables_are_freed_and_a_live_function_compiles_again(frees_at_once):
    functions = [Compiled(lambda x, power=power: [tf.sin(x) ** power], jit_compile=True) for power in range(2, 12)]
    results = [function(ONES) for function in functions]
    before = memory_map_count()
    free_leftovers()
    assert memory_map_count() <= before - len(functions)
    np.testing.assert_equal(functions[0](ONES), results[0])


def test_a_custom_gradient_lives_as_long_as_its_graph_and_no_longer(frees_at_once):
    def traced():
        return tf.function(lambda x: tf.nn.silu(x)).get_concrete_function(tf.TensorSpec([]))

    live = traced()
    dead = weakref.ref(traced().graph)
    gc.collect()
    assert dead() is not None  # once this fails, TensorFlow has been mended
    free_leftovers()
    free_leftovers()
    assert dead() is None
    x = tf.constant(0.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = live(x)
    assert tape.gradient(y, x) == 0.5


def test_without_the_private_api_what_tensorflow_keeps_stays(frees_at_once, monkeypatch):
    graph = weakref.ref(tf.function(lambda x: tf.nn.silu(x)).get_concrete_function(tf.TensorSpec([])).graph)
    monkeypatch.setattr(compiled, "USES_PRIVATE_API", False)
    monkeypatch.delattr(compiled, "TensorProto")
    monkeypatch.delattr(compiled, "_gradient_registry")
    free_leftovers()
    assert graph() is not None


def test_nothing_is_freed_while_tensorflow_runs(frees_at_once, drops):
    function = Compiled(lambda x: [x + 1], jit_compile=True)
    finish = function.start(ONES)
    free_leftovers()
    finish()

    entered = threading.Event()
    released = threading.Event()
    thread = threading.Thread(target=tf.numpy_function, args=(lambda: entered.set() or released.wait(), [], tf.bool))
    thread.start()
    entered.wait()
    free_leftovers()
    released.set()
    thread.join()
    assert not drops
    free_leftovers()
    assert drops


def test_nothing_is_freed_until_the_process_has_grown(monkeypatch, drops):
    monkeypatch.setattr(leftovers, "_usage_when_freed", None)
    free_leftovers()
    free_leftovers()
    assert not drops
    monkeypatch.setattr(leftovers, "memory_map_count", lambda: memory_map_count() + 6000)
    free_leftovers()
    free_leftovers()
    assert len(drops) == 1


def test_what_xla_runs_has_no_stack_traces_to_keep(frees_at_once):
    def frames_of_an_operation(jit_compile):
        operations = []
        Compiled(lambda x: operations.append(tf.sin(x).op) or [x], jit_compile).trace(ONES)
        return len(operations[0].traceback or ())

    assert frames_of_an_operation(jit_compile=True) == 0
    assert frames_of_an_operation(jit_compile=False) > 0


def test_a_process_is_told_before_it_runs_out_of_memory_maps(frees_at_once, tmp_path, monkeypatch):
    (tmp_path / "limit").write_text(f"{memory_map_count() + 100}\n")
    monkeypatch.setattr(machine_memory, "_MEMORY_MAP_LIMIT", tmp_path / "limit")
    with pytest.warns(RunWarning, match=r"memory maps that Linux allows.*will crash.*vm\.max_map_count"):
        Compiled(lambda x: [x], jit_compile=True)(ONES)


@pytest.mark.full
def test_run_after_run_takes_no_more_memory_maps_and_is_the_same_run(frees_at_once, tmp_path):
    counts = []
    for number in range(5):
        train(tmp_path / str(number), CARTPOLE)
        counts.append(memory_map_count())
    assert counts[-1] - counts[1] < 30
    assert_same_run(tmp_path / "4", tmp_path / "0")
    dlm.load_policy(tmp_path / "0")
    assert memory_map_count() < counts[-1]
