import platform

import pytest
from helpers import python

UPDATES_ON_A_THREAD = """
import resource, threading
from dopamine_lm.utils.allocator import reusing_large_blocks

def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

def update_twice():
    for _ in range(2):
        before = page_faults()
        blocks = [b"x" * (20 << 20) for _ in range(8)]
        del blocks
        print(page_faults() - before)

with reusing_large_blocks():
    thread = threading.Thread(target=update_twice)
    thread.start()
    thread.join()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_threads_second_update_reuses_the_pages_of_its_first():
    first, second = map(int, python("-c", UPDATES_ON_A_THREAD).stdout.split())
    assert second < first / 10
