"""What differs on a GPU, as far as a machine without one can show it."""

import numpy as np
import pytest
import tensorflow as tf

from dopamine_lm.errors import UserError
from dopamine_lm.utils.compiled import Compiled, reporting_exhaustion


@pytest.mark.parametrize(
    "message",
    [
        "Failed copying input tensor from CPU:0 to GPU:0 in order to run _EagerConst: Dst tensor is not initialized.",
        "Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "CUDNN_STATUS_ALLOC_FAILED",
        "Failed to allocate scratch buffer for device 0",
    ],
)
def test_a_full_gpu_is_reported_as_out_of_memory(message):
    with pytest.raises(UserError, match=r"Out of memory\. Lower it") as caught, reporting_exhaustion("Lower it."):
        raise tf.errors.InternalError(None, None, message)
    assert message in str(caught.value)


def test_other_internal_errors_pass():
    with pytest.raises(tf.errors.InternalError), reporting_exhaustion():
        raise tf.errors.InternalError(None, None, "libdevice not found at ./libdevice.10.bc")


def test_a_compiled_function_that_exhausts_memory_names_the_settings():
    one = tf.Variable(1.0)
    huge = Compiled(lambda size: [tf.fill(size, one)], jit_compile=False)
    with pytest.raises(UserError, match=r"Out of memory\. Lower DQNAgent"):
        huge(np.int64([2**55]))
