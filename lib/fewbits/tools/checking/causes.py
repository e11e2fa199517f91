"""Which of the usual mistakes, if any, explains an output that no sound kernel reproduces."""

from dataclasses import dataclass, replace

import torch

from ...ops.products.operands import Input, values_of
from ...specs.kernels import Kernel
from .faults import FLUSHED, Fault, dropped_tail, element_faults, scale_faults
from .groups import GroupedProblem
from .problem import EXACT, Indices, Problem, map_rows
from .ranking import ranked
from .screening import RowErrors

NEARLY_ALL = 0.9
PROMISING = 0.97  # a fault is emulated if it brings the exact product this much closer
EXPLAINS = 0.25  # a fault must shrink the distance to this share
AS_GOOD = 1.1  # distances within this factor do not choose between two faults
UNRELATED = 0.5  # a row with an error of this share of a usual output may be another expert's
ROWS_TRIED = 16
COLUMNS_TRIED = 32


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
