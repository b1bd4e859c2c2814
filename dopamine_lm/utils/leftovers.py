"""Frees what TensorFlow keeps of finished runs, so that one process can make hundreds of them.

TensorFlow has no public way to do that. It never evicts an XLA executable, and its registry of gradients keeps every
graph that has used `tf.custom_gradient`, as `tf.nn.silu` does, with all the weights that the graph reads. On a
TensorFlow whose private API `compiled` does not use, both stay.
"""

import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil
import tensorflow as tf

from dopamine_lm.utils.allocator import return_free_memory
from dopamine_lm.utils.compiled import Compiled, drop_xla_executables, registered_gradients
from dopamine_lm.utils.machine_memory import memory_map_count


class _Usage(NamedTuple):
    bytes: int
    memory_maps: int


# Freeing takes about a second, and live functions compile again. So it waits until the process has grown by this much.
TOLERATED_GROWTH = _Usage(bytes=10**9, memory_maps=5000)

_usage_when_freed: _Usage | None = None
_handed_over: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()  # gradients by name


def free_leftovers() -> None:
    """Call before building a run or a policy. It does nothing until the process has grown."""
    global _usage_when_freed
    usage = _usage()
    if _usage_when_freed is None:
        _usage_when_freed = usage
    growth = _Usage(usage.bytes - _usage_when_freed.bytes, usage.memory_maps - _usage_when_freed.memory_maps)
    if growth.bytes < TOLERATED_GROWTH.bytes and growth.memory_maps < TOLERATED_GROWTH.memory_maps:
        return
    if _is_tensorflow_busy():  # an executable must not be freed while it runs
        return
    drop_xla_executables()
    _hand_gradients_to_their_graphs()
    gc.collect()
    return_free_memory()
    _usage_when_freed = _usage()


def _usage() -> _Usage:
    gpus = tf.config.list_logical_devices("GPU")
    on_gpus = sum(tf.config.experimental.get_memory_info(gpu.name)["current"] for gpu in gpus)
    return _Usage(psutil.Process().memory_info().rss + on_gpus, memory_map_count())


def _is_tensorflow_busy() -> bool:
    for innermost in sys._current_frames().values():
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost))
        if any(module.startswith("tensorflow.") for module in modules):
            return True
    return bool(Compiled.running)


def _hand_gradients_to_their_graphs() -> None:
    """Makes the registry's reference to each custom gradient weak, and lets the graphs that use it keep it alive."""
    registry = registered_gradients()
    if not registry:
        return
    for graph in [each for each in gc.get_objects() if issubclass(type(each), tf.Graph)]:
        names = [name for name in _custom_gradients_in(graph) if name in registry]
        for name in names:
            if not isinstance(registry[name]["type"], weakref.CallableProxyType):
                _handed_over[name] = registry[name]["type"]
        graph._dopamine_lm_gradients = [_handed_over.get(name) for name in names]
    for name, gradient in _handed_over.items():
        registry[name]["type"] = weakref.proxy(gradient)


def _custom_gradients_in(graph: tf.Graph) -> Iterator[str]:
    for operation in graph.get_operations():
        if operation.type == "IdentityN" and "_gradient_op_type" in operation.node_def.attr:
            name = operation.get_attr("_gradient_op_type").decode()
            if name.startswith("CustomGradient-"):
                yield name
