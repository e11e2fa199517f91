"""Outputs of imagined kernels, sound and faulty, made by the emulator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...ops.products.gemm import gemm
from ...ops.quantize import Quantized, quantize
from ...specs.accumulators import Accumulator
from ...studies.synthetic import draw, generator
from .explaining import Diagnosis, diagnose

HOPPER = "hopper-wgmma-fp32"
BLACKWELL = "blackwell-tcgen05-fp32"


def _fp8(q: Quantized) -> torch.Tensor:
    return q.elements.to(torch.float8_e4m3fn)


def save_sample(path: Path, seed: int) -> Path:
    """A dump of what a DeepSeek-style kernel on Hopper would return, in BF16."""
    x = draw("Gaussian", (192, 2048), seed)
    w = draw("heavy-tailed", (256, 2048), seed)
    a = quantize(x, "fp8-block")
    b = quantize(w, "fp8-block", block=(128, 128))
    content = {"a": _fp8(a), "b": _fp8(b), "a_scale": a.scales, "b_scale": b.scales}
    content |= {"a_original": x, "b_original": w, "d": gemm(a, b, HOPPER).bfloat16()}
    torch.save(content, path)
    return path


def planted_faults(seed: int) -> dict[str, tuple[Any, Any, torch.Tensor]]:
    """The operands and output of kernels with one fault each."""
    x = draw("heavy-tailed", (64, 1152), seed)
    w = draw("heavy-tailed", (48, 1152), seed)
    a = quantize(x, "fp8-block")
    b = quantize(w, "fp8-block")
    a4 = quantize(x, "nvfp4")
    b4 = quantize(w, "nvfp4")
    a8 = _fp8(a)
    b8 = _fp8(b)
    order = torch.randperm(1152, generator=generator("order", seed))
    bad_tile = gemm(a, b, HOPPER)
    bad_tile[48:, 32:] = bad_tile[32:48, 32:]
    first, second, third = (gemm(*run, HOPPER) for run in zip(a8.chunk(3, 1), b8.chunk(3, 1), strict=True))
    return {
        "swapped nibbles": (a4, b4, gemm(a4, replace(b4, elements=b4.elements[:, torch.arange(1152) ^ 1]), BLACKWELL)),
        "divides by a global scale": (a4, b4, gemm(a4, replace(b4, tensor_scale=1 / b4.tensor_scale), BLACKWELL)),
        "scales read by columns": (a, b, gemm(replace(a, scales=a.scales.T.reshape(64, 9)), b, HOPPER)),
        "stops at K = 1,120": (a8, b8, gemm(a8[:, :1120], b8[:, :1120], HOPPER)),
        "splits K in three (no fault)": (a8, b8, first + second + third),
        "shuffles K (no fault)": (a8, b8, gemm(a8[:, order], b8[:, order], HOPPER)),
        "keeps partial sums in BF16": (a8, b8, first.bfloat16() + second.bfloat16() + third.bfloat16()),
        "is 1% too large": (a, b, 1.01 * gemm(a, b, HOPPER)),
        "repeats a tile": (a, b, bad_tile),
    }


def grouped_gemm(a: Quantized, b: Quantized, offs: torch.Tensor, accumulator: str | Accumulator) -> torch.Tensor:
    """`a[M, K]`, which has scales for each row, times the experts `b[G, N, K]`. Group g's rows end at `offs[g]`."""
    ends = offs.tolist()
    parts = []
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        rows = replace(a, elements=a.elements[start:end], scales=a.scales[start:end])
        weights = replace(b, elements=b.elements[expert], scales=b.scales[expert])
        parts.append(gemm(rows, weights, accumulator))
    return torch.cat(parts)


def grouped_and_dense_checks(
    groups: int = 64, rows: int = 4096, width: int = 512, depth: int = 1024, seed: int = 0
) -> dict[str, Callable[[], Diagnosis]]:
    """Two calls of `diagnose` to time, `dense` and `grouped`, on sound BF16 outputs of as many products.

    Both get FP8 tensors with DeepSeek's scales beside them. Rows fall into the groups at random.
    """
    a = quantize(draw("Gaussian", (rows, depth), "a", seed), "fp8-block")
    stack = draw("Gaussian", (groups * width, depth), "b", seed).view(groups, width, depth)
    experts = quantize(stack, "fp8-block", block=(128, 128))
    first = replace(experts, elements=experts.elements[0], scales=experts.scales[0])
    routes = torch.randint(groups, (rows,), generator=generator("routes", seed))
    offs = routes.bincount(minlength=groups).cumsum(0).int()

    def check(b: Quantized, d: torch.Tensor, **options: Any) -> Callable[[], Diagnosis]:
        return partial(diagnose, _fp8(a), _fp8(b), d.bfloat16(), a_scale=a.scales, b_scale=b.scales, **options)

    return {
        "dense": check(first, gemm(a, first, HOPPER)),
        "grouped": check(experts, grouped_gemm(a, experts, offs, HOPPER), offs=offs),
    }
