"""How often the check of a GEMM errs under its defaults: sound kernels and planted faults, on seeded operands."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch

from fewbits.ops.hadamard import hadamard
from fewbits.ops.products.gemm import gemm, run_kernel
from fewbits.ops.quantize import Quantized, quantize
from fewbits.specs.accumulators import ACCUMULATORS
from fewbits.specs.formats import FORMATS
from fewbits.specs.kernels import Kernel
from fewbits.studies.synthetic import draw, generator
from fewbits.tools.checking.calls import Arguments
from fewbits.tools.checking.declared import check
from fewbits.tools.checking.gemms.judging import judge
from fewbits.tools.checking.gemms.problem import Arithmetic, Problem
from fewbits.tools.checking.gemms.wording import GPUS

SIDE = 8  # M and N: the fewest outputs that the manual asks for
OUTPUTS = ("fp32", "bf16", "e4m3")
SIZES = (1e-4, 2e-4, 5e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
HOPPER = ACCUMULATORS["hopper-wgmma-fp32"]
FP32_SUMS = Arithmetic(tuple(each for each in ACCUMULATORS.values() if each.output.bits == 32), (FORMATS["fp32"],), ())
Fault = Callable[[torch.Tensor, float], torch.Tensor]


def _shuffled(a: Quantized, b: Quantized, seed: int) -> tuple[Quantized, Quantized]:
    order = torch.randperm(a.shape[-1], generator=generator("order", seed))
    return replace(a, elements=a.elements[:, order]), replace(b, elements=b.elements[:, order])


def sound_results(a: Quantized, b: Quantized, seed: int) -> dict[str, torch.Tensor]:
    """The first three can be matched. The search knows none of the others."""
    return {
        "Hopper, promoted": gemm(a, b, HOPPER, promote_every=128),
        "Hopper, one-level": gemm(a, b, HOPPER),
        "Ada, split in 3": run_kernel("cublas-ada-fast", a, b, split_k=3),
        "Hopper, promoted every 96": gemm(a, b, HOPPER, promote_every=96),
        "Hopper, 14 bits kept": gemm(a, b, HOPPER.with_kept_bits(14)),
        "Ada, K shuffled": gemm(*_shuffled(a, b, seed), "ada-mma-fp32"),
        "Hopper, interleaved in 5": run_kernel(Kernel(HOPPER, split_k=5, tile=32, interleaved=True), a, b),
        "FP32, K shuffled": gemm(*_shuffled(a, b, seed), "ieee-fp32"),
    }


def _faults(seed: int) -> tuple[dict[str, Fault], dict[str, Fault]]:
    """Those that have a size, as a share of the outputs' root mean square, and those that have none."""
    noise = draw("Gaussian", (SIDE, SIDE), "noise", seed)
    rows = torch.arange(SIDE)[:, None]

    def misplaced(y: torch.Tensor, _: float) -> torch.Tensor:
        half = SIDE // 2
        return torch.cat([torch.cat([y[:half, :half], y[half:, :half]], 1), y[half:]])

    sized: dict[str, Fault] = {
        "too large": lambda y, size: y * (1 + size),
        "too small": lambda y, size: y * (1 - size),
        "offset": lambda y, size: y + size * y.square().mean().sqrt(),
        "noise": lambda y, size: y + size * y.square().mean().sqrt() * noise,
        "one row too large": lambda y, size: y * (1 + size * (rows == 0)),
    }
    return sized, {"wrong sign": lambda y, _: -y, "misplaced tile": misplaced}


def _status(blank: Problem, given: tuple[Quantized, Quantized], result: torch.Tensor) -> str:
    return judge(replace(blank, d=blank.rounded(result)[None]), given, seek_cause=False).status


def _smallest_caught(
    status: Callable[[torch.Tensor], str], fault: Fault, result: torch.Tensor, sizes: Sequence[float]
) -> float:
    """By bisection; infinity if no size is caught."""
    first = bisect.bisect_left(sizes, True, key=lambda size: status(fault(result, size)) == "wrong")
    return sizes[first] if first < len(sizes) else math.inf


def _cell(depth: int, seed: int) -> Iterator[dict[str, Any]]:
    a, b = (quantize(draw("Gaussian", (SIDE, depth), side, seed), "fp8-row") for side in "ab")
    sound = sound_results(a, b, seed)
    sized, fixed = _faults(seed)
    # One problem serves every verdict, so that each kernel is emulated once.
    problem = Problem(a, b, None, gemm(a, b, "exact"), allowed=FP32_SUMS).stacked()
    for output in OUTPUTS:
        blank = replace(problem, output=FORMATS[output], scale_result=depth**-0.5 if output == "e4m3" else None)
        status = partial(_status, blank, (a, b))
        labels = {"depth": depth, "output": output, "seed": seed}
        yield from (labels | {"kernel": name, "status": status(y)} for name, y in sound.items())
        for kernel in ("Hopper, promoted", "Hopper, one-level"):
            for name, fault in (sized | fixed).items():
                caught = _smallest_caught(status, fault, sound[kernel], SIZES if name in sized else [1])
                yield labels | {"kernel": kernel, "fault": name, "sized": name in sized, "caught_from": caught}


def measure(depths: Sequence[int], seeds: Sequence[int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The status of each sound kernel, and the smallest size at which each fault is called wrong."""
    rows = [row for depth in depths for seed in seeds for row in _cell(depth, seed)]
    sound = [row for row in rows if "fault" not in row]
    faults = [row for row in rows if "fault" in row]
    return pd.DataFrame(sound), pd.DataFrame(faults)


def _flushed(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.float().abs() < torch.finfo(x.dtype).smallest_normal, 0, x.float()).to(x.dtype)


def _disguised_faults(depth: int, seed: int) -> Iterator[tuple[str, tuple[Any, Any, torch.Tensor], dict[str, Any]]]:
    """Faults that resemble something that sound hardware does: a name, then `diagnose`'s arguments."""
    x, w = (draw("Gaussian", (2 * SIDE, depth), side, seed) for side in "ab")
    a, b = (quantize(each, "fp8-row") for each in (x, w))
    sound = gemm(a, b, HOPPER, promote_every=128)
    yield "all NaN", (a, b, sound * math.nan), {}
    yield "half the rows NaN", (a, b, torch.cat([sound[:SIDE], sound[SIDE:] * math.nan])), {}
    yield "an FP16 sum that overflows", (a, b, gemm(a, b, "hopper-wgmma-fp16")), {}
    yield "an original from before its rotation", (a, b, sound), {"a_original": hadamard(x, 16, seed)}

    a8, b8 = (each.to(torch.float8_e4m3fn) for each in (x, w))
    yield "flushed E4M3 subnormals", (a8, b8, gemm(_flushed(a8), _flushed(b8), HOPPER, promote_every=128)), {}
    a16, b16 = ((each * 2.0**-11).half() for each in (x, w))
    yield "flushed FP16 subnormals", (a16, b16, gemm(_flushed(a16), _flushed(b16), HOPPER)), {}
    a, b = (quantize(draw("uniform", (2 * SIDE, depth), side, seed), "fp8-row") for side in "ab")
    yield "2% too small, on positive operands", (a, b, 0.98 * gemm(a, b, HOPPER, promote_every=128)), {}


def measure_disguised(depths: Sequence[int], seeds: Sequence[int]) -> pd.DataFrame:
    """For each fault in a BF16 output that resembles sound hardware: its `status`, and the `gpu` that is named."""
    rows = []
    for depth, seed in itertools.product(depths, seeds):
        for fault, (a, b, y), options in _disguised_faults(depth, seed):
            found = check(Arguments(a, b, y.bfloat16(), **options))
            of_fault = found.verdict.partition("Of the product alone")[0]
            gpu = next((name for name in GPUS.values() if name in of_fault), "")
            rows.append({"fault": fault, "depth": depth, "seed": seed, "status": found.status, "gpu": gpu})
    return pd.DataFrame(rows)
