"""Scoring every accumulator and promotion interval against a recorded output."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ...backends.reference.steps import Promotion
from ...base.integers import round_up
from ...specs.accumulators import ACCUMULATORS
from ...specs.kernels import Kernel
from .problem import Fit, Problem

if TYPE_CHECKING:
    import pandas as pd

INTERVALS = (16, 32, 64, 128, 256, 512, 1024)
RANKING_PRODUCTS = 2**23  # for each candidate


def candidates(problem: Problem, intervals: Iterable[int] = INTERVALS, **choices: Any) -> Iterator[Kernel]:
    """Every accumulator and interval that can take the operands, each with the interval that it really has."""
    tried: list[int | None] = [None, *(interval for interval in intervals if interval < problem.depth)]
    if problem.c is not None:  # one promotion, at the end: the addend comes last
        tried.append(round_up(problem.depth, 64))
    for accumulator in ACCUMULATORS.values():
        wanted = [None] if accumulator.uses_blas else tried
        steps = filter(None, (problem.step_of(Kernel(accumulator, each, **choices)) for each in wanted))
        for interval in dict.fromkeys(step.width if isinstance(step, Promotion) else None for step in steps):
            yield Kernel(accumulator, interval, **choices)


def _presets(problem: Problem) -> list[Kernel]:
    return problem.remembered("presets", lambda: list(candidates(problem)))


def has_match(problem: Problem) -> bool:
    """Whether a preset has the bits of every output."""
    return any(problem.same(problem.run(kernel)).all() for kernel in _presets(problem))


def ranked(problem: Problem, kernels: Sequence[Kernel] = ()) -> list[tuple[Kernel, Fit]]:
    """Those kernels, or else the presets, best first."""
    fits = problem.fits(kernels or _presets(problem))
    return sorted(fits.items(), key=lambda each: (-each[1].matched, each[1].distance))


def rank(problem: Problem, kernels: Sequence[Kernel] = ()) -> "pd.DataFrame":
    """`ranked` as a table: `accumulator`, `promote_every`, `output`, `matched` and `distance`."""
    import pandas as pd  # slow to import, and a test that only asserts needs no table

    output = problem.output.name
    rows = [(each.accumulator.name, each.promote_every, output, *fit) for each, fit in ranked(problem, kernels)]
    # As objects, so that an interval is an int or None, which `gemm` takes back.
    table = pd.DataFrame(rows, columns=["accumulator", "promote_every", "output", "matched", "distance"], dtype=object)
    return table.astype({"accumulator": str, "output": str, "matched": float, "distance": float})


def label(row: "pd.Series") -> str:
    """A row of `rank`, in words."""
    promoted = "" if row.promote_every is None else f" promoted every {row.promote_every}"
    return f"{row.accumulator}{promoted}"
