"""What the chip would be doing: its queue, its compiled kernels and its memory.

Values are computed at once. But each `erf` also queues 50 ms of work, which only a
synchronization or a copy to the host waits for.
"""

import os
import time
import weakref
from collections import Counter

_ERF_SECONDS = 0.05
_FALLING_BACK = ("max_pool", "huber_loss")

counters, fallbacks, is_counting = Counter(), set(), False
opened_by = None
allocated = peak = 0
_kernels, _idle_at = set(), 0.0


def submit(name, shapes):
    global opened_by, _idle_at
    opened_by = opened_by or os.getpid()
    assert opened_by == os.getpid(), "the runtime was opened before this process was forked"
    if any(word in name for word in _FALLING_BACK):
        fallbacks.add(name)
    elif (name, shapes) not in _kernels:
        _kernels.add((name, shapes))
        if is_counting:
            counters["CompilationCache.InMemoryMisses"] += 1
    if name == "aten::erf":
        _idle_at = max(_idle_at, time.monotonic()) + _ERF_SECONDS


def synchronize(device=None):
    time.sleep(max(0, _idle_at - time.monotonic()))


def allocate(storage):
    _take(storage.nbytes())
    weakref.finalize(storage, _take, -storage.nbytes())


def _take(size):
    global allocated, peak
    allocated += size
    peak = max(peak, allocated)
