"""How often the check errs on grouped GEMMs: sound kernels and planted faults, on seeded operands."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import torch

from fewbits import gemm
from fewbits.ops.quantize import Quantized, quantize
from fewbits.specs.accumulators import ACCUMULATORS, Accumulator
from fewbits.studies.synthetic import draw
from fewbits.tools.checking.calls import Arguments
from fewbits.tools.checking.declared import check

HOPPER = "hopper-wgmma-fp32"
BLACKWELL = "blackwell-tcgen05-fp32"
SIZES = (24, 0, 1, 40, 16)  # rows in each group
WIDTH = 64
DEPTH = 256
SCHEMES = {"fp8-block": HOPPER, "mxfp8": BLACKWELL, "nvfp4": BLACKWELL}


class Planted(NamedTuple):
    """A kernel's output, the groups that it gets wrong, and words that its verdict should hold."""

    kernel: str
    result: torch.Tensor
    groups: tuple[int, ...] = ()
    cause: str = ""


def grouped_gemm(a: Quantized, b: Quantized, offs: torch.Tensor, accumulator: str | Accumulator) -> torch.Tensor:
    """`a[M, K]`, which has scales for each row, times the experts `b[G, N, K]`. Group g's rows end at `offs[g]`."""
    ends = offs.tolist()
    parts = []
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        rows = replace(a, elements=a.elements[start:end], scales=a.scales[start:end])
        weights = replace(b, elements=b.elements[expert], scales=b.scales[expert])
        parts.append(gemm(rows, weights, accumulator))
    return torch.cat(parts)


def _outputs(a: Quantized, b: Quantized, offs: torch.Tensor, sums: Accumulator) -> Iterator[Planted]:
    sound = grouped_gemm(a, b, offs, sums)
    yield Planted("a GPU's sums", sound)
    yield Planted(
        "sums that no preset has", grouped_gemm(a, b, offs, sums.with_kept_bits(24 if a.scheme.scale.bits == 8 else 14))
    )

    late = offs.clone()
    late[3] += 1
    yield Planted("a group ends one row late", grouped_gemm(a, b, late, sums), (4,), "neighbouring expert")
    skipping = replace(b, scales=b.scales[[0, 1, 1, 2, 3]])
    yield Planted("scales skip the empty group", grouped_gemm(a, skipping, offs, sums), (2, 3, 4), "skip the empty")
    first_only = replace(b, scales=b.scales[[0] * len(SIZES)])
    yield Planted("one expert's scales for all", grouped_gemm(a, first_only, offs, sums), (2, 3, 4), "first expert")

    owners = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))[:, None]
    yield Planted("the one-row group is left as NaN", sound.where(owners != 2, math.nan), (2,), "written")
    yield Planted("the one-row group is left as zeros", sound.where(owners != 2, 0), (2,))
    yield Planted("one group is 2% too large", sound.where(owners != 3, 1.02 * sound), (3,))


def measure(seeds: Sequence[int], schemes: Sequence[str] = tuple(SCHEMES)) -> pd.DataFrame:
    """A row for each BF16 output: its `status`, whether just the right groups are `blamed`, and its cause `named`."""
    offs = torch.tensor(SIZES).cumsum(0)
    rows = []
    for scheme, seed in itertools.product(schemes, seeds):
        a = quantize(draw("Gaussian", (sum(SIZES), DEPTH), "a", seed), scheme)
        weights = draw("heavy-tailed", (len(SIZES) * WIDTH, DEPTH), "b", seed)
        b = quantize(weights.view(len(SIZES), WIDTH, DEPTH), scheme)
        for planted in _outputs(a, b, offs, ACCUMULATORS[SCHEMES[scheme]]):
            found = check(Arguments(a, b, planted.result.bfloat16(), offs=offs))
            labels = {"kernel": planted.kernel, "sound": not planted.groups, "scheme": scheme, "seed": seed}
            named = bool(planted.cause) and planted.cause in found.verdict
            rows.append(labels | {"status": found.status, "blamed": found.groups == planted.groups, "named": named})
    return pd.DataFrame(rows)
