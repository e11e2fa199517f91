"""The time and the memory that a call takes, and its number of threads."""

import ctypes
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

Work = Callable[[], object]


def seconds_a_call(work: Work, turn: float = 0.05, calls: int = 1) -> float:
    """The median over at least `calls` calls, and as many as fill `turn` seconds."""
    times: list[float] = []
    end = time.perf_counter() + turn
    while time.perf_counter() < end or len(times) < calls:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def added_memory(work: Work) -> float:
    """The bytes by which a call raises the resident memory at its peak. NaN without Linux and glibc."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the call would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return math.nan
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


@contextmanager
def threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
