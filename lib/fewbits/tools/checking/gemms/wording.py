"""A diagnosis in words."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....base.integers import ceil_div
from ....specs.formats import FP32
from ....specs.kernels import KERNELS, Kernel
from .faults import Cause, has_subnormals
from .problem import Problem
from .screening import DIFFERENT, UNCHECKED
from .search import ranked

# A well-known GPU of each architecture, by the first word of its accumulators' names.
GPUS = {
    "volta": "V100",
    "ampere": "A100",
    "ada": "RTX 4090",
    "hopper": "H100",
    "blackwell": "B200",
    "cdna1": "MI100",
    "cdna2": "MI250",
    "cdna3": "MI300X",
}
MOST_LISTED = 8  # groups
MOST_RIVALS = 4  # kernels that have the same bits

ZEROS = "The output is wrong: it is all zeros, and the exact product is not."
UNDERFLOW = (
    "The data cannot decide: the output is all zeros, which is all that a sound kernel keeps of so small a product. "
    "Dump larger operands or a wider output."
)
ALL_NAN = (
    "The data cannot decide: the output is all NaN, where the exact product is NaN or out of range. "
    "Dump finite operands and scales that keep it in range."
)
AT_THE_EDGE = (
    "The data cannot decide: a sound FP32 sum can overflow here, though the exact product is in range. "
    "Scale the operands down."
)
NO_SCALES = "No scales were given. If the kernel applied any, pass them as a_scale and b_scale."
SQUARE_SCALES = (
    "The data cannot decide: the output is right if {0}_scale is transposed, as some libraries take it, and wrong "
    "if it is laid out like {0}. Its shape fits both. If it is transposed, pass {0}_scale.T."
)
IF_BF16_IS_MEANT = "If they are meant, pass accumulator='bf16', or to diagnose allow_bf16_partials"


def listed(items: Sequence[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 10 else f"{share:.3g} times its size"


def _gpu_of(kernel: Kernel) -> str | None:
    return GPUS.get(kernel.accumulator.name.partition("-")[0])


def on_its_gpu(kernel: Kernel) -> str:
    """The kernel's sums, with a GPU that takes them."""
    gpu = _gpu_of(kernel)
    return f"{kernel.sums} ({gpu})" if gpu else kernel.sums


def resembled(closest: Kernel, others: Sequence[Kernel]) -> str:
    """The sums that an output's errors are most like, and the other GPUs whose sums would serve."""
    name = on_its_gpu(closest) if closest.accumulator.datapaths else "IEEE sums"
    gpus = [gpu for gpu in dict.fromkeys(map(_gpu_of, others)) if gpu and gpu != _gpu_of(closest)]
    return f"{name}, or sums on the {' or '.join(gpus)}" if gpus else name


def flushing(kernel: Kernel, problem: Problem) -> list[str]:
    """A sentence, if these sums pass only because their GPU reads subnormal operands as zero."""
    paths = kernel.accumulator.datapaths
    flushes = any(path.kind == "pairwise" and problem.formats[0] in path.inputs for path in paths)
    if flushes and any(map(has_subnormals, (problem.a, problem.b), problem.formats)):
        return [f"An {GPUS['cdna2']} flushes subnormal operands to zero; on any other GPU, that is a fault."]
    return []


def where(mismatches: torch.Tensor) -> str:
    different = mismatches == DIFFERENT
    checked = int((mismatches != UNCHECKED).sum())
    spans = []
    for axis, name in enumerate(("matrices", "rows", "columns")):
        hit = different.any([other for other in range(3) if other != axis]).nonzero().flatten()
        if len(hit) and different.shape[axis] > 1:
            spans.append(f"{len(hit)} of {different.shape[axis]} {name} ({int(hit[0])} to {int(hit[-1])})")
    places = f", in {' and '.join(spans)}" if spans else ""
    return f"{int(different.sum()):,} of {checked:,} checked outputs differ{places}"


def some_of(groups: Sequence[int], is_grouped: bool) -> str:
    """Such as "groups 2 and 3", or in a batch "matrix 1"."""
    one, many = ("group", "groups") if is_grouped else ("matrix", "matrices")
    shown: list[object] = list(groups[:MOST_LISTED])
    if len(groups) > MOST_LISTED:
        shown.append(f"{len(groups) - MOST_LISTED} more")
    return f"{one if len(groups) == 1 else many} {listed(shown)}"


def _libraries(kernel: Kernel, problem: Problem) -> list[str]:
    """The named kernels that make the same choices, but for the split, which is the caller's."""
    ignored: dict[str, Any] = {"split_k": 1, "reduction": "in-order"}
    if problem.c is None:
        ignored["bias"] = None
    if kernel.split_k == 1:
        ignored |= {"tile": 128, "interleaved": False}
    own = replace(kernel, **ignored)
    alike = [name for name, each in KERNELS.items() if replace(each, **ignored) == own]
    return [name for name in alike if kernel.split_k == 1 or name.startswith("cublas")]


def _match(kernel: Kernel, mismatches: torch.Tensor, problem: Problem) -> str:
    opening = (
        f"No preset matches as it stands, but with {' and '.join(kernel.choices)} the" if kernel.choices else "The"
    )
    rounding = "" if problem.output == FP32 else f", rounded to {problem.output.name.upper()}"
    checked = int((mismatches != UNCHECKED).sum())
    total = mismatches.numel()
    extent = f"all {total:,} outputs have its bits"
    if checked < total:
        extent = f"{checked:,} of {total:,} outputs were checked, and all have its bits"
    return f"{opening} output is consistent on these inputs with {on_its_gpu(kernel)}{rounding}: {extent}."


def consistent(kernel: Kernel, sample: Problem, mismatches: torch.Tensor, whole: Problem) -> str:
    sentences = [_match(kernel, mismatches, whole), *flushing(kernel, sample)]
    interval = kernel.promote_every or 0
    if kernel.split_k == 1 and 256 <= interval < whole.depth:
        sentences.append(f"That is the same as K split into {ceil_div(whole.depth, interval)} runs.")
    libraries = _libraries(kernel, whole) if kernel.choices else []
    if libraries:
        sentences.append(f"That is the order of {' and '.join(libraries)}.")
    rivals = [each.sums for each, fit in ranked(sample) if fit.matched == 1 and each.sums != kernel.sums]
    if rivals:
        more = f" and {len(rivals) - MOST_RIVALS} more" if len(rivals) > MOST_RIVALS else ""
        sentences.append(f"The data cannot tell it apart from {', '.join(rivals[:MOST_RIVALS])}{more}.")
    special = int((~whole.d.isfinite()).sum())
    if special:
        sentences.append(
            f"But {special:,} outputs are infinite or NaN, where the exact product is too, or out of range."
        )
    return " ".join(sentences)


def unmatched(status: str, reason: str, cause: Cause | None) -> str:
    if cause:
        assumed = f"Assuming that, {cause.arithmetic} reproduces {cause.matched:.1%} of the sample."
        return f"The output is wrong, and no preset matches. The cause: {cause.name}. {assumed}"
    opening = {
        "plausible": "No preset matches, but the output is plausible",
        "undecided": "No preset matches, and the data cannot decide",
        "wrong": "The output is wrong, and no preset matches",
    }
    return f"{opening[status]}: {reason}."


def overflow(kernel: Kernel) -> str:
    if kernel.accumulator.output == FP32:
        return "the sum overflowed, as partial sums that are kept in FP16 do"
    return f"the sum overflowed, as it does in the FP16 of {on_its_gpu(Kernel(kernel.accumulator))}"


def strays(places: torch.Tensor, cause: Cause | None) -> str:
    count = "1 output is" if len(places) == 1 else f"{len(places):,} outputs are"
    first = int(places[:, 1].min())
    last = int(places[:, 1].max())
    rows = f"in row {first}" if first == last else f"between rows {first} and {last}"
    text = f"The output is wrong: {count} NaN or infinite where the exact product is finite and in range, {rows}."
    if cause:
        return f"{text} Either they were never written, or this is the cause: {cause.name}."
    return f"{text} They may never have been written."
