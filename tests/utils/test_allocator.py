import platform
import subprocess
import sys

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


GAPS = """
import time, psutil
from dopamine_lm.utils import allocator

allocator._SECONDS_BETWEEN_TRIMS = 0.01
with allocator.reusing_large_blocks():
    blocks = [b"x" * (20 << 20) for _ in range(8)]
    full = psutil.Process().memory_info().rss
    del blocks[:-1]
    while psutil.Process().memory_info().rss > full - (100 << 20):
        time.sleep(0.01)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_the_gaps_between_blocks_go_back_to_the_system_during_a_run():
    subprocess.run([sys.executable, "-c", GAPS], check=True, timeout=60)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_threads_second_update_reuses_the_pages_of_its_first():
    first, second = map(int, python("-c", UPDATES_ON_A_THREAD).stdout.split())
    assert second < first / 10
