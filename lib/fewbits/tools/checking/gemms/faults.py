"""The usual mistakes, each as the operands that such a kernel would in effect multiply; and which fits an output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ....base.integers import ceil_div
from ....ops.cast import cast
from ....ops.codes import decode, encode
from ....ops.products.operands import Input, elements_of, values_of
from ....ops.quantize import Quantized
from ....ops.swizzling import in_whole_tiles, swizzled, unswizzled
from ....specs.formats import FORMATS, Format
from ....specs.kernels import Kernel
from ..stored.elements import BF16, FP16
from ..stored.operands import can_be_swizzled, times
from .groups import GroupedProblem
from .problem import EXACT, Indices, Problem, map_rows, with_elements
from .screening import RowErrors
from .search import ranked, wide_side

ScaleFault = Callable[[Quantized], Quantized]
TRANSPOSED = "transposed scales: those of {} are read along the wrong axis"
PLAIN_AS_SWIZZLED = "the scales of {} are plain, but are read as swizzled"
SWIZZLED_AS_PLAIN = "swizzled scales read as plain: those of {}"
FLUSHED = "flushed subnormals: those of {} are read as zero"
FNUZ_AS_OCP = "FNUZ bytes read as OCP: those of {}. The same byte is twice as large in OCP's FP8 as in AMD's FNUZ"
OCP_AS_FNUZ = "OCP bytes read as FNUZ: those of {}. The same byte is half as large in AMD's FNUZ as in OCP's FP8"
_OTHER_FAMILY = {"e4m3": "e4m3fnuz", "e5m2": "e5m2fnuz", "e4m3fnuz": "e4m3", "e5m2fnuz": "e5m2"}
_SIDES = ("a", "b", "ab")

NEARLY_ALL = 0.9
PROMISING = 0.97  # a fault is emulated if it brings the exact product this much closer
EXPLAINS = 0.25  # a fault must shrink the distance to this share
AS_GOOD = 1.1  # distances within this factor do not choose between two faults
UNRELATED = 0.5  # a row with an error of this share of a usual output may be another expert's
ROWS_TRIED = 16
COLUMNS_TRIED = 32


class Fault(NamedTuple):
    """`problem` is the sample as a kernel with this fault sees it. `words` may have a place for the `sides`."""

    words: str
    sides: str
    problem: Problem


def dropped_tail(problem: Problem) -> Iterator[Fault]:
    """The products up to the point where the running sums lie closest to the output."""
    few = problem.take(problem.sample(2**21))
    x = values_of(few.a).double()
    y = values_of(few.b).double()
    wanted = few.d / (few.scale_result or 1) - (0 if few.c is None else few.c)
    running_sums = (x[:, :, None] * y[:, None]).cumsum(-1)
    residuals = (running_sums - wanted[..., None]).nan_to_num(0, 0, 0)
    kept = int(residuals.square().sum((0, 1, 2)).argmin()) + 1
    if kept < problem.depth:
        words = f"a dropped tail of K: the last {problem.depth - kept} products are missing"
        yield Fault(words, "", problem.only(0, kept))


def has_subnormals(x: Input, format: Format) -> bool:
    sizes = elements_of(x).float().abs()
    return not format.is_integer and bool(((sizes > 0) & (sizes < format.smallest_normal)).any())


def _flushed_subnormals(problem: Problem) -> Iterator[Fault]:
    flushed: dict[str, Any] = {}
    for side, x, format in zip("ab", (problem.a, problem.b), problem.formats, strict=True):
        if has_subnormals(x, format):
            elements = elements_of(x)
            is_subnormal = elements.float().abs() < format.smallest_normal
            flushed[side] = with_elements(x, elements.where(~is_subnormal, torch.zeros_like(elements)))
    for sides in _SIDES:
        if set(sides) <= set(flushed):
            yield Fault(FLUSHED, sides, replace(problem, **{side: flushed[side] for side in sides}, memory={}))


def _other_family(problem: Problem) -> Iterator[Fault]:
    """FP8 bytes read with the other family's bias: by its hardware, or by our own after a conversion."""
    reread: dict[str, Any] = {}
    rescaled: dict[str, Any] = {}
    words = ""
    for side, x, format in zip("ab", (problem.a, problem.b), problem.formats, strict=True):
        if format.name not in _OTHER_FAMILY:
            continue
        other = FORMATS[_OTHER_FAMILY[format.name]]
        words = FNUZ_AS_OCP if format.specials == "fnuz" else OCP_AS_FNUZ
        elements = decode(encode(elements_of(x).float(), format), other)
        if isinstance(x, Quantized):
            reread[side] = replace(x, elements=elements, scheme=replace(x.scheme, element=other))
        else:
            reread |= {side: elements, f"{side}_format": other}
        factor = torch.tensor(2.0 ** (format.bias - other.bias))
        rescaled |= {side: times(x, format, factor), f"{side}_format": None}
    sides = "".join(side for side in "ab" if side in reread)
    if sides:
        yield Fault(words, sides, replace(problem, **reread, memory={}))
        yield Fault(words, sides, replace(problem, **rescaled, memory={}))


def element_faults(problem: Problem) -> Iterator[Fault]:
    if problem.depth % 2 == 0:
        swapped = elements_of(problem.a)[..., torch.arange(problem.depth) ^ 1]
        words = "swapped nibbles: in one operand, each pair of values is exchanged"
        yield Fault(words, "", problem.with_a_elements(swapped))
    if problem.c is not None:
        yield Fault("a missing addend: c is never added", "", replace(problem, c=None, memory={}))
    yield from _flushed_subnormals(problem)
    yield from _other_family(problem)


def _inverted(q: Quantized) -> Quantized:
    return replace(q, tensor_scale=1 / q.tensor_scale) if q.scheme.is_two_level else replace(q, scales=1 / q.scales)


def _written_by_columns(q: Quantized) -> Quantized:
    return replace(q, scales=q.scales.mT.reshape(q.scales.shape))


def _read_by_columns(q: Quantized) -> Quantized:
    return replace(q, scales=q.scales.reshape(q.scales.mT.shape).mT)


def _as_powers(q: Quantized, round_exponent: Callable[[torch.Tensor], torch.Tensor]) -> Quantized:
    return replace(q, scales=round_exponent(q.scales.abs().log2()).exp2().copysign(q.scales))


def _in_16_bits(q: Quantized, format: Format) -> Quantized:
    return replace(q, scales=cast(q.scales, format), tensor_scale=cast(q.tensor_scale, format))


def _reused(q: Quantized, runs: int) -> Quantized:
    blocks = q.scales.shape[-1]
    return replace(q, scales=q.scales[..., torch.arange(blocks) % ceil_div(blocks, runs)])


def _read_as_plain(q: Quantized) -> Quantized:
    """As a kernel sees it that is given its scales swizzled, and takes them for a matrix."""
    if not can_be_swizzled(q):
        return q
    height, across = q.scales.shape[-2:]
    return replace(q, scales=swizzled(q.scales)[..., :height, :across])


def _read_as_swizzled(q: Quantized) -> Quantized:
    """As a kernel sees it that is given its scales as a matrix, and takes them for swizzled."""
    if not can_be_swizzled(q):
        return q
    height, across = q.scales.shape[-2:]
    padded = in_whole_tiles(q.scales)
    plain = unswizzled(padded, padded[..., 0].numel(), across).view(padded.shape)
    return replace(q, scales=plain[..., :height, :across])


def _of_experts(q: Quantized, experts: torch.Tensor, block_scales: bool) -> Quantized:
    """With the scales of those experts: all of them, or only the tensor scales."""
    tensor_scale = q.tensor_scale[experts] if q.tensor_scale.dim() else q.tensor_scale
    return replace(q, scales=q.scales[experts] if block_scales else q.scales, tensor_scale=tensor_scale)


_SCALE_FAULTS: list[tuple[str, ScaleFault]] = [
    ("inverted scales: the kernel divides by the scale of {}", _inverted),
    (TRANSPOSED, _written_by_columns),
    (TRANSPOSED, _read_by_columns),
    (PLAIN_AS_SWIZZLED, _read_as_swizzled),
    (SWIZZLED_AS_PLAIN, _read_as_plain),
    ("missing scales: those of {} are never applied", lambda q: replace(q, scales=torch.ones_like(q.scales))),
    (
        "missing scales: the tensor scale of {} is never applied",
        lambda q: replace(q, tensor_scale=torch.ones_like(q.tensor_scale)),
    ),
    *(
        (
            "scales rounded to powers of two: those of {}, with the elements kept",
            partial(_as_powers, round_exponent=how),
        )
        for how in (torch.ceil, torch.floor, torch.round)
    ),
    *(
        (
            f"the split reuses scales: each of {runs} runs takes the first run's scales of {{}}",
            partial(_reused, runs=runs),
        )
        for runs in (2, 3, 4, 8)
    ),
]


_ROUNDED_SCALES: list[tuple[str, ScaleFault]] = [
    (f"scales rounded to {format.name.upper()}: those of {{}}", partial(_in_16_bits, format=format))
    for format in (BF16, FP16)
]


def _expert_faults(whole: GroupedProblem) -> Iterator[tuple[str, ScaleFault]]:
    """Ways to pick the wrong expert's scales from b's."""
    without_empty = ((whole.sizes > 0).cumsum(0) - 1).clamp(min=0)
    choices = {
        "scales that skip the empty groups: later groups take an earlier expert's scales of {}": without_empty,
        "one expert's scales for all: every group takes the first expert's scales of {}": without_empty * 0,
    }
    for words, experts in choices.items():
        for block_scales in (True, False):
            yield words, partial(_of_experts, experts=experts, block_scales=block_scales)


def _changed(x: Input, fault: ScaleFault) -> Quantized | None:
    """None if the fault makes no difference to this operand, which then cannot be blamed."""
    if not isinstance(x, Quantized):
        return None
    changed = fault(x)
    is_same = torch.equal(changed.scales, x.scales) and torch.equal(changed.tensor_scale, x.tensor_scale)
    return None if is_same else changed


def scale_faults(whole: Problem, given: tuple[Input, Input], indices: Indices) -> Iterator[Fault]:
    """Made on the whole operands as `given`, because a wrong layout brings in the scales of other rows."""
    a, b = given

    def fault_of(words: str, sides: str, a: Input, b: Input) -> Fault:
        return Fault(words, sides, whole.with_operands(a, b).take(indices))

    # A weight-only kernel may hold its scales in the format of its activations.
    for words, fault in _SCALE_FAULTS if wide_side(whole) else _SCALE_FAULTS + _ROUNDED_SCALES:
        other_a = _changed(a, fault)
        other_b = _changed(b, fault)
        if other_a:
            yield fault_of(words, "a", other_a, b)
        if other_b:
            yield fault_of(words, "b", a, other_b)
        if other_a and other_b:
            yield fault_of(words, "ab", other_a, other_b)
    for words, fault in _expert_faults(whole) if isinstance(whole, GroupedProblem) else ():
        if other_b := _changed(b, fault):
            yield fault_of(words, "b", a, other_b)
    if isinstance(a, Quantized) and isinstance(b, Quantized) and a.scales.shape == b.scales.shape:
        words = "transposed scales: a and b have each other's"
        yield fault_of(words, "ab", replace(a, scales=b.scales), replace(b, scales=a.scales))


@dataclass(frozen=True)
class Cause:
    """With `name` assumed, `arithmetic` reproduces the share `matched`. A split K is a choice, not a fault."""

    name: str
    arithmetic: str
    matched: float
    is_fault: bool = True


def _gap(problem: Problem, result: torch.Tensor) -> float:
    """The distance over the outputs that both have finite, plus the share that only one has."""
    ours = problem.rounded(result).isfinite()
    theirs = problem.d.isfinite()
    distance = problem.distance(result) if (ours & theirs).any() else 0
    return distance + (ours != theirs).double().mean().item()


def _likeliest(faults: list[Fault], kernel: Kernel) -> tuple[str, Problem, float]:
    """The name of the closest fault, its problem and its gap. It blames both operands only if one will not do."""
    gaps = [_gap(fault.problem, fault.problem.run(kernel)) for fault in faults]
    least = min(gaps)
    words = faults[gaps.index(least)].words
    rivals = [
        (len(fault.sides), gap, fault)
        for fault, gap in zip(faults, gaps, strict=True)
        if fault.words == words and gap <= AS_GOOD * least
    ]
    _, gap, best = min(rivals, key=lambda each: each[:2])
    is_either = {"a", "b"} <= {fault.sides for _, _, fault in rivals}
    return words.format("a or b" if is_either else " and ".join(best.sides)), best.problem, gap


def _gap_after_rescaling(problem: Problem) -> float:
    """Of the exact product, times the factor that brings it closest."""
    exact = problem.run(EXACT)
    ours = problem.rounded(exact).double().nan_to_num(0, 0, 0)
    theirs = problem.d.double().nan_to_num(0, 0, 0)
    factor = ((ours * theirs).sum() / ours.square().sum()).nan_to_num()
    return _gap(problem, exact * factor)


def _gross_fault(problem: Problem, faults: list[Fault], closest: Kernel) -> Cause | None:
    """A fault that shows even beside the exact product."""
    if not faults:
        return None
    name, faulty, gap = _likeliest(faults, EXACT)
    rescaled = _gap_after_rescaling(problem)
    if gap > PROMISING * _gap(problem, problem.run(EXACT)) or EXPLAINS * gap > rescaled:
        return None
    kernel, fit = ranked(faulty)[0]
    without = min(_gap(problem, problem.run(each)) for each in (closest, EXACT))
    if fit.matched < NEARLY_ALL:  # many faults resemble one factor on every output, so a name must say more than that
        without = min(without, rescaled)
    return Cause(name, kernel.sums, fit.matched) if _gap(faulty, faulty.run(kernel)) < EXPLAINS * without else None


def _fine_fault(problem: Problem, faults: list[Fault], closest: Kernel) -> Cause | None:
    """Flushed subnormals may err less than the sums do, and then show only in a known kernel's bits."""
    faults = [fault for fault in faults if fault.words == FLUSHED]
    if not faults:
        return None
    name, faulty, _ = _likeliest(faults, closest)
    matched = faulty.fit(closest).matched
    mends = 1 - matched < EXPLAINS * (1 - problem.fit(closest).matched)
    return Cause(name, closest.sums, matched) if mends else None


def find_fault(whole: Problem, given: tuple[Input, Input], indices: Indices, closest: Kernel) -> Cause | None:
    """The one mistake that explains the sampled outputs. `given` holds a and b with their scales as stored."""
    problem = whole.take(indices)
    known = problem.remembered("faults", lambda: [*element_faults(problem), *scale_faults(whole, given, indices)])

    def with_this_output(fault: Fault) -> Fault:
        """They were remembered for these operands, perhaps with another output."""
        changed = replace(fault.problem, d=problem.d, output=problem.output, scale_result=problem.scale_result)
        return fault._replace(problem=changed)

    faults = [*map(with_this_output, known), *dropped_tail(problem)]
    return _gross_fault(problem, faults, closest) or _fine_fault(problem, faults, closest)


def _spread(count: int, most: int) -> torch.Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()


def find_misrouted_rows(whole: GroupedProblem, errors: RowErrors) -> Cause | None:
    """Whether the rows that are far off are those of other experts' weights."""
    far_off = (errors.worst[0] > UNRELATED).nonzero().flatten()
    if not len(far_off):
        return None
    rows = far_off[_spread(len(far_off), ROWS_TRIED)]
    columns = _spread(whole.d.shape[-1], COLUMNS_TRIED)
    own = whole.owners[0, rows]
    asked = whole.gather(rows[:, None], own, columns)
    weights = values_of(map_rows(whole.b, lambda x: x[:, columns]))
    products = values_of(asked.a)[:, 0] @ weights.mT  # [experts, rows, columns]
    if asked.c is not None:
        products += asked.c[:, 0].float()
    distances = (asked.rounded(products) - asked.d[:, 0]).norm(dim=-1).nan_to_num(torch.inf)
    least, used = distances.min(0)
    sizes = asked.d[:, 0].norm(dim=-1)
    if not (least < EXPLAINS * torch.minimum(sizes, distances.gather(0, own[None])[0])).all():
        return None

    between = (whole.experts > torch.minimum(own, used)[:, None]) & (whole.experts < torch.maximum(own, used)[:, None])
    whom = "another expert" if between.any() else "a neighbouring expert"
    name = f"rows given to {whom}: row {int(rows[0])} is in group {int(own[0])}, but meets expert {int(used[0])}"
    kernel, fit = ranked(whole.gather(rows[:, None], used, columns))[0]
    return Cause(name, kernel.sums, fit.matched)
