"""Calls a TensorFlow function from NumPy with as little overhead as TensorFlow allows.

This is the only module that imports TensorFlow's private API. Where that is untested or missing, the public API gives
the same results more slowly.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.utils.machine_memory import warn_of_few_memory_maps

_TESTED_RELEASES = ("2.20.", "2.21.", "2.22.")
USES_PRIVATE_API = tf.__version__.startswith(_TESTED_RELEASES)
if USES_PRIVATE_API:
    try:
        from tensorflow.core.framework.tensor_pb2 import TensorProto
        from tensorflow.python.client import pywrap_tf_session
        from tensorflow.python.eager.context import context, executor_scope
        from tensorflow.python.eager.execute import quick_execute
        from tensorflow.python.eager.executor import new_executor
        from tensorflow.python.framework.ops import EagerTensor, _gradient_registry
    except ImportError:
        USES_PRIVATE_API = False

# Creating a tensor costs as much as copying this many bytes, so smaller arrays are packed into one tensor.
_PACK_BELOW_BYTES = 200_000
HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
# A GPU reports some failed allocations as an InternalError. The first is TensorFlow's, for a copy to a full device
# (gpu_util.cc). The others are CUDA's and its libraries', as in CUDA_ERROR_OUT_OF_MEMORY and CUDNN_STATUS_ALLOC_FAILED.
_EXHAUSTED = re.compile("Dst tensor is not initialized|out.of.memory|ALLOC_FAILED|failed to allocate", re.IGNORECASE)
# TensorFlow keeps a device's executables in a resource, which it finds by its name and the Hash64 of its C++ type's
# mangled name. That type is DeviceCompiler<xla::LocalExecutable, xla::LocalClient> (xla_ops.cc).
_XLA_CACHE = {"container": "localhost", "name": "xla_device_compiler", "hash_code": 0x6B406BD7CBE180FF}


@contextlib.contextmanager
def reporting_exhaustion(advice: str = "Lower DQNAgent.batch_size or Runner.num_envs.") -> Iterator[None]:
    """Turns TensorFlow's out-of-memory errors into a UserError. Read results inside the block: a GPU fails late."""
    try:
        yield
    except tf.errors.OpError as error:
        if not is_exhaustion(error):
            raise
        raise UserError(f"Out of memory. {advice}\n{error.message}") from None


def is_exhaustion(error: tf.errors.OpError) -> bool:
    if isinstance(error, tf.errors.InternalError):
        return _EXHAUSTED.search(error.message) is not None
    return isinstance(error, tf.errors.ResourceExhaustedError)


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Traces operations without the Python stack that TensorFlow stores with each. Exceptions keep their tracebacks.

    TensorFlow never frees the graph of a function that XLA has run, and these stacks are most of its size.
    """
    with mock.patch.object(pywrap_tf_session, "TF_SetOpStackTrace", lambda operation, stack: None, create=True):
        yield


class Compiled:
    """Wraps a function from arrays, or named tuples of them, to a list of tensors. Traces once per set of shapes."""

    running: ClassVar["weakref.WeakSet[Compiled]"] = weakref.WeakSet()  # those that were started, and not awaited yet

    def __init__(self, function: Callable[..., list[tf.Tensor]], jit_compile: bool) -> None:
        self._function = function
        self._jit_compile = jit_compile
        self._traces: dict[tuple[tuple[int, ...], ...], Any] = {}

    @property
    def compilations(self) -> int:
        return len(self._traces)

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        function, tensors = self._prepare(inputs)
        return _awaited(lambda: function(tensors))

    def trace(self, *inputs: Any) -> None:
        """Builds the graph for these shapes, and runs nothing."""
        self._prepare(inputs)

    def start(self, *inputs: Any) -> Callable[[], list[np.ndarray]]:
        """Starts the call on a TensorFlow thread, free of the GIL. Returns a function that waits for the outputs."""
        if not USES_PRIVATE_API:  # the call ends before this returns
            results = self(*inputs)
            return lambda: results
        function, tensors = self._prepare(inputs)
        self.running.add(self)
        # TensorFlow's public API for async execution affects the whole thread, and starts a new worker each time.
        with executor_scope(self._background):
            outputs = function(tensors)
        return functools.partial(self._finish, outputs)

    def _finish(self, outputs: list[tf.Tensor]) -> list[np.ndarray]:
        try:
            return _awaited(lambda: outputs)
        except (UserError, tf.errors.OpError):
            # The executor keeps the error, and would raise it again in the garbage collector.
            with contextlib.suppress(tf.errors.OpError):
                self._background.wait()
            self._background.clear_error()
            raise
        finally:
            self.running.discard(self)

    @functools.cached_property
    def _background(self) -> Any:
        return new_executor(enable_async=True)

    def _prepare(self, inputs: tuple[Any, ...]) -> tuple[Any, list[tf.Tensor]]:
        arrays = tf.nest.flatten(inputs)
        packed = b"".join([array.tobytes() for array in arrays if array.nbytes < _PACK_BELOW_BYTES])
        large = [array for array in arrays if array.nbytes >= _PACK_BELOW_BYTES]
        arguments = (np.frombuffer(packed, np.uint8), *large)
        if USES_PRIVATE_API:
            # tf.constant runs an op to place each tensor. The call moves its inputs to its device anyway.
            tensors = [EagerTensor(array, HOST) for array in arguments]
        else:
            tensors = [tf.constant(array) for array in arguments]
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._traces:
            self._traces[shapes] = self._trace(inputs, tensors)
        return self._traces[shapes], tensors

    def _trace(self, examples: tuple[Any, ...], tensors: Sequence[tf.Tensor]) -> Any:
        warn_of_few_memory_maps()
        layouts = [(array.shape, array.dtype, array.nbytes) for array in tf.nest.flatten(examples)]
        structure = tf.nest.map_structure(lambda _: None, examples)  # the trace must not keep the arrays

        def unpacking(packed: tf.Tensor, *large: tf.Tensor) -> list[tf.Tensor]:
            inputs = []
            offset = 0
            unpacked = iter(large)
            for shape, dtype, size in layouts:
                if size >= _PACK_BELOW_BYTES:
                    inputs.append(next(unpacked))
                    continue
                items = tf.reshape(packed[offset : offset + size], [-1, dtype.itemsize])
                values = items != 0 if dtype == np.bool_ else tf.bitcast(items, dtype)
                inputs.append(tf.reshape(values, shape))
                offset += size
            with tf.name_scope("compiled"):  # outside a scope, a layer class named _Block is an invalid name
                return self._function(*tf.nest.pack_sequence_as(structure, inputs))

        function = tf.function(unpacking, jit_compile=self._jit_compile, autograph=False)
        if not (self._jit_compile and USES_PRIVATE_API):
            trace = function.get_concrete_function(*tensors)
            return lambda tensors: trace(*tensors)
        with _without_stack_traces():
            trace = function.get_concrete_function(*tensors)
        # On a small network, the public call's checks take several times as long as XLA's work.
        name = trace.name.decode()
        count = len(trace.outputs)
        captured = trace.captured_inputs
        # The default argument keeps the trace alive, and with it the function of that name.
        return lambda tensors, trace=trace: quick_execute(name, count, tensors + captured, None, context())


def _awaited(outputs: Callable[[], list[tf.Tensor]]) -> list[np.ndarray]:
    try:
        with reporting_exhaustion():
            return [output.numpy() for output in outputs()]
    except tf.errors.InvalidArgumentError as error:
        if "unsupported operations" not in error.message:
            raise
        raise UserError(f"XLA cannot compile this agent. Set DQNAgent.jit_compile = False.\n{error.message}") from None


def drop_xla_executables() -> None:
    """Empties the CPU's cache. A function that is still in use is compiled again at its next call."""
    if not USES_PRIVATE_API:
        return
    handle = TensorProto(dtype=tf.resource.as_datatype_enum)
    handle.resource_handle_val.add(device=HOST, **_XLA_CACHE)
    with tf.device(HOST):
        resource = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)
        tf.raw_ops.DestroyResourceOp(resource=resource, ignore_lookup_error=True)


def registered_gradients() -> dict[str, dict[str, Any]]:
    """Returns TensorFlow's own registry, whose entries hold a function under "type". It is empty if out of reach."""
    if not USES_PRIVATE_API:
        return {}
    return getattr(_gradient_registry, "_registry", {})
