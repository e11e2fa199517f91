"""Timed comparisons, each as a table.

The things compared take turns, and a ratio is taken within each round, so that a changing load cancels.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...studies.statistics import Estimate, estimate, geometric_estimate
from ...studies.timing import Work, added_memory, seconds_a_call, threads

PATIENCE = 15  # seconds, after which slow work stops
FEWEST_ROUNDS = 3

_START_UP = """
import json, time, torch
marks = {"torch": time.perf_counter()}
from fewbits import fake_quantize, gemm
marks["import fewbits"] = time.perf_counter()
x = torch.randn(64, 256)
fake_quantize(x, "nvfp4")
marks["first fake_quantize"] = time.perf_counter()
gemm(x.to(torch.float8_e4m3fn), x.to(torch.float8_e4m3fn), "hopper-wgmma-fp32")
marks["first gemm"] = time.perf_counter()
gemm(x.bfloat16(), x.bfloat16(), "hopper-wgmma-fp32")
marks["first BF16 gemm"] = time.perf_counter()
start = marks.pop("torch")
print(json.dumps({name: mark - start for name, mark in marks.items()}))
"""


def take_turns(works: Mapping[str, Work], rounds: int) -> pd.DataFrame:
    """Seconds a call: a column for each work, a row for each of up to `rounds`. An untimed call of each comes first."""
    for work in works.values():
        work()
    rows: list[dict[str, float]] = []
    deadline = time.perf_counter() + PATIENCE
    while len(rows) < rounds and (len(rows) < FEWEST_ROUNDS or time.perf_counter() < deadline):
        rows.append({name: seconds_a_call(work) for name, work in works.items()})
    return pd.DataFrame(rows)


def against_first(works: Mapping[str, Work], rounds: int) -> Iterator[dict[str, Any]]:
    """Each work's median time, and its time over the first's."""
    times = take_turns(works, rounds)
    for work in works:
        ratio = geometric_estimate(times[work] / times.iloc[:, 0])
        row = {"work": work, "over": times.columns[0], "rounds": len(times), "ms": 1e3 * times[work].median()}
        yield row | vars(ratio)


def against_aims(rows: pd.DataFrame) -> pd.Series:
    """Whether each row's interval lies below its `aim`, above it, or neither."""
    outcomes = np.select([rows.high <= rows.aim, rows.low > rows.aim], ["met", "missed"], "undecided")
    return pd.Series(outcomes, rows.index)


def by_size(cases: Sequence[tuple[Work, dict[str, Any]]], rounds: int) -> pd.DataFrame:
    """Each case's own columns, with its `seconds` in each round and the memory that it adds."""
    times = take_turns({str(index): call for index, (call, _) in enumerate(cases)}, rounds)
    return pd.concat(
        pd.DataFrame(row | {"round": times.index, "seconds": times[name], "added_mb": added_memory(call) / 1e6})
        for name, (call, row) in zip(times, cases, strict=True)
    )


def growth_power(sizes: pd.DataFrame) -> Estimate:
    """The power of the `work` that `seconds` grow as, over the three largest sizes, fitted in each round."""
    logs = np.log(sizes.pivot_table("seconds", "work", "round").iloc[-3:])
    return estimate(np.polyfit(np.log(logs.index), logs, 1)[0])


def by_threads(work: Work, rounds: int) -> pd.DataFrame:
    """The `speed_up` over one thread in each round, at powers of two up to torch's number of threads."""

    def on_threads(count: int) -> None:
        with threads(count):
            work()

    counts = sorted({min(2**power, torch.get_num_threads()) for power in range(9)})
    times = take_turns({str(count): partial(on_threads, count) for count in counts}, rounds)
    return pd.concat(pd.DataFrame({"threads": n, "speed_up": times["1"] / times[str(n)]}) for n in counts)


def _start_up(kernel_cache: str | None = None) -> dict[str, float]:
    """In a new process, the seconds from importing torch to each first result. An empty cache makes it compile."""
    environment = os.environ | ({"NUMBA_CACHE_DIR": kernel_cache} if kernel_cache else {})
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", _START_UP], env=environment))


def start_ups(warm: int, cold: int) -> pd.DataFrame:
    """Seconds to each first result, in `warm` processes that load the kernels and `cold` ones that compile them."""
    _start_up()  # fills the cache, whatever ran before
    starts: list[dict[str, Any]] = [{"kernels": "cached", **_start_up()} for _ in range(warm)]
    for _ in range(cold):
        with tempfile.TemporaryDirectory() as empty:
            starts.append({"kernels": "compiled", **_start_up(empty)})
    return pd.DataFrame(starts)


def cold_over_warm(starts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """From `start_ups`: the time to the first GEMM, and from there to a BF16 one, compiling over loading."""
    spans = {"first results": starts["first gemm"], "a further kind": starts["first BF16 gemm"] - starts["first gemm"]}
    for work, seconds in spans.items():
        cold, warm = (seconds[starts.kernels == kernels].to_numpy() for kernels in ("compiled", "cached"))
        if count := min(len(cold), len(warm)):
            row = {"work": f"{work}, compiled", "over": "read from disk", "rounds": count, "ms": 1e3 * np.median(cold)}
            yield row | vars(geometric_estimate(cold[:count] / warm[:count]))
