"""Timed comparisons, each as a table. A ratio is taken within each round, and averaged geometrically."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...models.convert import convert
from ...ops.products.gemm import gemm
from ...specs.accumulators import ACCUMULATORS
from ...tools.checking.explaining import diagnose
from .. import timing
from ..models.transformer import Shape, Transformer, make_optimizer, take_step
from ..statistics import Estimate, estimate, geometric_estimate
from ..synthetic import draw
from ..timing import Work
from .peers import attempt

PEER_COLUMNS = ["work", "peer", "check", "our_ms", "peer_ms", "mean", "low", "high"]


def against_peer(
    peer: str, work: str, ours: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], rounds: int
) -> dict[str, Any]:
    """A row of PEER_COLUMNS: the peer's time over ours, if its result agrees. With no `rounds` it is not run."""
    row = {"work": f"{work}, {' by '.join('×'.join(map(str, x.shape)) for x in inputs)}", "peer": peer}
    theirs = attempt(peer, work, *inputs) if rounds else "not asked for"
    if isinstance(theirs, str):
        return row | {"check": theirs}
    expected = ours(*inputs)
    found = theirs()
    if work == "nvfp4":  # torchao orders its FP32 operations differently
        share = torch.isclose(found, expected, rtol=1e-6, atol=0).double().mean()
        needed = 0.9999
        alike = "agree"
    else:
        share = (found.view(torch.int32) == expected.view(torch.int32)).double().mean()
        needed = 1
        alike = "same bits"
    if share < needed:
        return row | {"check": f"only {share:.4%} {alike}, so not timed"}
    times = timing.take_turns({"ours": partial(ours, *inputs), "theirs": theirs}, rounds)
    medians = {"our_ms": 1e3 * times.ours.median(), "peer_ms": 1e3 * times.theirs.median()}
    return row | {"check": f"{share:.4%} {alike}"} | medians | vars(geometric_estimate(times.theirs / times.ours))


def against_first(works: Mapping[str, Work], rounds: int) -> Iterator[dict[str, Any]]:
    """Each work's median time, and its time over the first's."""
    times = timing.take_turns(works, rounds)
    for work in works:
        ratio = geometric_estimate(times[work] / times.iloc[:, 0])
        row = {"work": work, "over": times.columns[0], "rounds": len(times), "ms": 1e3 * times[work].median()}
        yield row | vars(ratio)


def against_aims(rows: pd.DataFrame) -> pd.Series:
    """Whether each row's interval lies below its `aim`, above it, or neither."""
    outcomes = np.select([rows.high <= rows.aim, rows.low > rows.aim], ["met", "missed"], "undecided")
    return pd.Series(outcomes, rows.index)


def verdicts(a: torch.Tensor, b: torch.Tensor, rounds: int) -> Iterator[dict[str, Any]]:
    """The seconds that `diagnose` takes on a BF16 output that it matches, and on the two kinds that cost it most."""
    hopper = ACCUMULATORS["hopper-wgmma-fp32"]
    kept = a.shape[1] * 7 // 8
    outputs = {
        "a match": gemm(a, b, hopper, promote_every=128),
        "sound, with no match": gemm(a, b, hopper.with_kept_bits(14)),
        "a fault to name": gemm(a[:, :kept], b[:, :kept], hopper, promote_every=128),
    }
    statuses = {}

    def judge(case: str) -> None:
        statuses[case] = diagnose(a, b, outputs[case].bfloat16()).status

    times = timing.take_turns({case: partial(judge, case) for case in outputs}, rounds)
    for case, status in statuses.items():
        row = {"work": f"{len(a)}×{len(b)}×{a.shape[1]}, {case}", "status": status}
        yield row | vars(geometric_estimate(times[case]))


def training_step(recipe: str, seed: int) -> Work:
    """One step of the default small transformer."""
    shape = Shape()
    transformer = Transformer(shape, seed)
    if recipe != "unquantized":
        convert(transformer, recipe, skip=["head"])
    batch = (256 * draw("uniform", (shape.batch, shape.context + 1), seed)).long()
    return partial(take_step, transformer, make_optimizer(transformer), batch, 1e-4)


def by_size(cases: Sequence[tuple[Work, dict[str, Any]]], rounds: int) -> pd.DataFrame:
    """Each case's own columns, with its `seconds` in each round and the memory that it adds."""
    times = timing.take_turns({str(index): call for index, (call, _) in enumerate(cases)}, rounds)
    return pd.concat(
        pd.DataFrame(row | {"round": times.index, "seconds": times[name], "added_mb": timing.added_memory(call) / 1e6})
        for name, (call, row) in zip(times, cases, strict=True)
    )


def growth_power(sizes: pd.DataFrame) -> Estimate:
    """The power of the `work` that `seconds` grow as, over the three largest sizes, fitted in each round."""
    logs = np.log(sizes.pivot_table("seconds", "work", "round").iloc[-3:])
    return estimate(np.polyfit(np.log(logs.index), logs, 1)[0])


def by_threads(work: Work, rounds: int) -> pd.DataFrame:
    """The `speed_up` over one thread in each round, at powers of two up to torch's number of threads."""

    def on_threads(count: int) -> None:
        with timing.threads(count):
            work()

    counts = sorted({min(2**power, torch.get_num_threads()) for power in range(9)})
    times = timing.take_turns({str(count): partial(on_threads, count) for count in counts}, rounds)
    return pd.concat(pd.DataFrame({"threads": n, "speed_up": times["1"] / times[str(n)]}) for n in counts)


def start_ups(warm: int, cold: int) -> pd.DataFrame:
    """`timing.start_up` in `warm` processes that read the kernels from disk, and `cold` ones that compile them."""
    timing.start_up()  # fills the cache, whatever ran before
    starts: list[dict[str, Any]] = [{"kernels": "cached", **timing.start_up()} for _ in range(warm)]
    for _ in range(cold):
        with tempfile.TemporaryDirectory() as empty:
            starts.append({"kernels": "compiled", **timing.start_up(empty)})
    return pd.DataFrame(starts)


def cold_over_warm(starts: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """From `start_ups`: the time to the first GEMM, and from there to a BF16 one, compiling over loading."""
    spans = {"first results": starts["first gemm"], "a further kind": starts["first BF16 gemm"] - starts["first gemm"]}
    for work, seconds in spans.items():
        cold, warm = (seconds[starts.kernels == kernels].to_numpy() for kernels in ("compiled", "cached"))
        if count := min(len(cold), len(warm)):
            row = {"work": f"{work}, compiled", "over": "read from disk", "rounds": count, "ms": 1e3 * np.median(cold)}
            yield row | vars(geometric_estimate(cold[:count] / warm[:count]))
