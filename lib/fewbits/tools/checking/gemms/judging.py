"""From a problem to its verdict: find the closest sound kernel, then ask what its differences mean."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch

from ....base.integers import ceil_div
from ....ops.products.operands import Input
from ....specs.formats import FP32
from ....specs.kernels import Kernel
from ..quantizers.judging import QuantizerDiagnosis
from ..stored.elements import BF16, FP16
from . import wording
from .errors import compare
from .faults import EXPLAINS, Cause, find_fault, find_misrouted_rows
from .groups import GroupedProblem
from .problem import EXACT, Indices, Problem
from .screening import (
    CHECKING_PRODUCTS,
    DIFFERENT,
    TELLING,
    Blame,
    RowErrors,
    Strays,
    blame,
    mismatches_of,
    row_errors,
    strays_of,
    widened,
)
from .search import RANKING_PRODUCTS, has_match, rank, ranked, search

if TYPE_CHECKING:
    import pandas as pd

STATUSES = ("consistent", "plausible", "undecided", "wrong")
ROUNDS = 3  # of searching, each with outputs that the last one's kernel missed
NEW_OUTPUTS = 16  # that join the sample in a round


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` found. It prints as its status and verdict.

    Attributes:
        status: `consistent`, `plausible`, `undecided` or `wrong`. The first two have `passed`.
        verdict: The finding, in words.
        cause: The fault, or the harmless choice, that explains the output; or None.
        kernel: The closest sound kernel, which `run_kernel` takes.
        mismatches: `[batch, M, N]`: 0 where the output has that kernel's bits, 1 where not, -1 if not checked.
        groups: The groups, or the matrices of a batch, that are at fault.
        operand_errors: For `"a"` and `"b"`, the relative distance from the original, if that was given.
        quantizers: For `"a"` and `"b"`, the verdict on the quantizer, if a scheme was named.
        sample: The outputs on which kernels were ranked, which are those at `indices` of `whole`.
        originals: Both operands before quantizing, if either was given so.
        explained_by: The kernel that has the output's bits, or errors like its own; None if it has not passed.
        undeclared: After `assert_gemm`, the arguments that would declare the arithmetic which explains the output.
    """

    verdict: str
    cause: Cause | None
    mismatches: torch.Tensor
    sample: Problem
    indices: Indices
    status: str = "undecided"
    kernel: Kernel = EXACT
    whole: Problem | None = None
    groups: tuple[int, ...] = ()
    operand_errors: dict[str, float] = field(default_factory=dict)
    quantizers: dict[str, QuantizerDiagnosis] = field(default_factory=dict)
    originals: tuple[Input, Input] | None = None
    explained_by: Kernel | None = None
    undeclared: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{self.status}: {self.verdict}"

    @property
    def passed(self) -> bool:
        return self.status in ("consistent", "plausible")

    @cached_property
    def ranking(self) -> "pd.DataFrame":
        """The presets, scored on `sample`, best first."""
        return rank(self.sample)

    def unquantized(self) -> torch.Tensor | None:
        """The exact product of the `originals`, at the outputs of `sample`. None if there are none."""
        if self.whole is None or self.originals is None:
            return None
        whole = replace(self.whole, a_format=None, b_format=None)
        return whole.with_operands(*self.originals).take(self.indices).run(EXACT)

    def table(self) -> "pd.DataFrame":
        """What `explain` returns: `ranking`, under a row for `kernel` if that is no plain preset."""
        import pandas as pd  # slow to import, and a test that only asserts needs no table

        kernels = [kernel for kernel, _ in ranked(self.sample)]
        table = self.ranking
        if self.kernel.choices or self.kernel.bias:
            kernels.insert(0, self.kernel)
            table = pd.concat([rank(self.sample, [self.kernel]), table], ignore_index=True)
        others = ["cannot be told apart from the first" if share == 1 else "differs" for share in table.matched[1:]]
        table = table.assign(
            verdict=[self.verdict, *others],
            split_k=[each.split_k for each in kernels],
            reduction=[each.reduction for each in kernels],
            kernel=[replace(each, output=self.sample.output) for each in kernels],
        )
        table.attrs |= {"verdict": self.verdict, "status": self.status}
        return table


@dataclass(frozen=True, eq=False)
class _Match:
    """The closest sound `kernel` on the `sample` at `indices`, and where the whole output differs from it."""

    indices: Indices
    sample: Problem
    kernel: Kernel
    barred: Kernel | None  # the closest of those that keep partial sums in BF16
    mismatches: torch.Tensor

    @cached_property
    def missed(self) -> torch.Tensor:
        return (self.mismatches == DIFFERENT).nonzero()


class _Finding(NamedTuple):
    status: str
    verdict: str
    cause: Cause | None = None
    groups: tuple[int, ...] = ()
    explained_by: Kernel | None = None


def _closest(problem: Problem) -> tuple[Kernel, Kernel | None]:
    """The closest sound kernel, and the closest of those that keep partial sums in BF16."""
    sound: dict[Kernel, tuple[float, float]] = {}
    barred: dict[Kernel, tuple[float, float]] = {}
    for kernel, fit in search(problem):
        too_narrow = problem.allowed.too_narrow(kernel)
        if not too_narrow and fit.matched == 1:
            return kernel, None
        if too_narrow in (None, BF16):
            (barred if too_narrow else sound)[kernel] = fit.matched, -fit.distance
    return max(sound, key=sound.__getitem__), max(barred, key=barred.__getitem__, default=None)


def _best_match(whole: Problem, indices: Indices) -> _Match:
    """A fault in a few outputs may escape a sample, as may the outputs that tell two kernels apart.

    So if a kernel has all of the sample's bits and misses others, some of those join the sample for another search.
    """
    for _ in range(ROUNDS):
        sample = whole.take(indices)
        kernel, barred = _closest(sample)
        match = _Match(indices, sample, kernel, barred, mismatches_of(whole, kernel, indices))
        if sample.fit(kernel).matched < 1 or not len(match.missed):
            break
        spread_out = match.missed[:: ceil_div(len(match.missed), NEW_OUTPUTS)]
        indices = widened(indices, whole.locate(spread_out))
    return match


@dataclass(frozen=True, eq=False)
class _Trial:
    """One output before the judge. Each method reaches the finding for one kind of output."""

    whole: Problem
    given: tuple[Input, Input]
    seek_cause: bool

    @cached_property
    def errors(self) -> RowErrors:
        return row_errors(self.whole)

    @cached_property
    def strays(self) -> Strays:
        return strays_of(self.whole)

    @cached_property
    def match(self) -> _Match:
        whole = self.whole
        indices = whole.sample(RANKING_PRODUCTS)
        if tuple(map(len, indices)) == whole.shape:
            return _best_match(whole, indices)
        # If a preset has every bit of the whole, there are no suspects to look for.
        if whole.d.numel() * whole.depth <= CHECKING_PRODUCTS and has_match(whole.take(indices)):
            match = _best_match(whole, indices)
            if not match.mismatches.any() and not len(self.strays.places):
                return match
        suspects = torch.cat([self.errors.suspects(), self.strays.places[:1]])
        return _best_match(whole, widened(indices, whole.locate(suspects)))

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.whole, GroupedProblem)

    @property
    def has_parts(self) -> bool:
        return self.is_grouped or len(self.whole.d) > 1

    def finding(self) -> _Finding:
        match = self.match
        has_all_bits = not len(match.missed)
        sums_in_fp32 = match.kernel.accumulator.output == FP32 and match.kernel.partials != FP16
        if not self.whole.d.any() and match.sample.run(EXACT).any():
            # An FP16 accumulator's underflow may reproduce zeros, which makes them no more of an answer.
            if has_all_bits and sums_in_fp32:
                return _Finding("undecided", wording.UNDERFLOW)
            return _Finding("wrong", wording.ZEROS, Cause("the output is all zeros", "", 1.0))

        has_strays = len(self.strays.places) > 0
        if has_strays and not (self.strays.at_the_edge or (has_all_bits and sums_in_fp32)):
            return self.of_strays()
        found = self.of_match() if has_all_bits else self.of_mismatches()
        if has_strays and found.status != "wrong":
            return _Finding("undecided", wording.AT_THE_EDGE)
        return found

    def of_match(self) -> _Finding:
        match = self.match
        kernel = match.kernel
        if self.whole.d.isnan().all():
            return _Finding("undecided", wording.ALL_NAN)
        choices = Cause(" and ".join(kernel.choices), kernel.sums, 1.0, is_fault=False) if kernel.choices else None
        verdict = wording.consistent(kernel, match.sample, match.mismatches, self.whole)
        return _Finding("consistent", verdict, choices, explained_by=kernel)

    def of_strays(self) -> _Finding:
        """NaN or infinity in place of an ordinary number is wrong, whichever kernel has the same."""
        kernel = self.match.kernel
        sample = self.match.sample
        is_fp16 = FP16 in (kernel.accumulator.output, kernel.partials)
        cause = self.fault() if self.seek_cause else None
        if not cause and is_fp16 and torch.equal(sample.rounded(sample.run(kernel)).isfinite(), sample.d.isfinite()):
            cause = Cause(wording.overflow(kernel), kernel.sums, sample.fit(kernel).matched)

        places = self.strays.places
        groups = self.whole.owners[places[:, 0], places[:, 1]].unique().tolist() if self.has_parts else []
        return self.naming(groups, _Finding("wrong", wording.strays(places, cause), cause))

    def of_mismatches(self) -> _Finding:
        match = self.match
        sample = match.sample
        status, reason, voucher = compare(sample)
        # Where the errors do not convict, a named fault does, but only if it mends enough outputs.
        differing = ~sample.same(sample.run(match.kernel)) & sample.counted
        is_worth_asking = self.seek_cause if status == "wrong" else differing.sum() >= TELLING
        cause = self.fault() if is_worth_asking else None
        if cause:
            status = "wrong"

        blamed = blame(self.whole, match.mismatches, self.errors) if self.has_parts else Blame((), False)
        if status == "plausible" and blamed.stand_out:
            status = "undecided"
            reason = (
                f"one kernel must explain the whole output, and {match.kernel.sums} has all the bits of only a part. "
                "If several kernels serve it, check each one's part alone"
            )
        closest = match.kernel.sums if sample.fit(match.kernel).matched > 0.5 else "the closest candidate"
        verdict = f"{wording.unmatched(status, reason, cause)} Against {closest}, {wording.where(match.mismatches)}."
        is_blamed = status == "wrong" or blamed.stand_out
        found = _Finding(status, verdict, cause, explained_by=voucher if status == "plausible" else None)
        return self.naming(list(blamed.groups) if is_blamed else [], found)

    def naming(self, groups: list[int], found: _Finding) -> _Finding:
        if not groups:
            return found
        opening, _, rest = found.verdict.partition(". ")
        blamed = f"At fault: {wording.some_of(groups, self.is_grouped)}, counting from 0"
        return found._replace(verdict=f"{opening}. {blamed}. {rest}", groups=tuple(groups))

    def fault(self) -> Cause | None:
        match = self.match
        misrouted = find_misrouted_rows(self.whole, self.errors) if isinstance(self.whole, GroupedProblem) else None
        return misrouted or self.bf16_partials() or find_fault(self.whole, self.given, match.indices, match.kernel)

    def bf16_partials(self) -> Cause | None:
        sample = self.match.sample
        barred = self.match.barred
        if barred is None or sample.fit(barred).distance >= EXPLAINS * sample.fit(self.match.kernel).distance:
            return None
        if len(self.strays.places):  # BF16 has the range of FP32, so it explains no overflow
            return None
        runs = f"in {barred.split_k} runs" if barred.split_k > 1 else "at every addition"
        name = f"BF16 partial sums, rounded {runs}. {wording.IF_BF16_IS_MEANT}"
        return Cause(name, barred.sums, sample.fit(barred).matched)


def judge(whole: Problem, given: tuple[Input, Input], seek_cause: bool = True) -> Diagnosis:
    """The verdict on the product alone, of a stacked or grouped problem. `given` holds a and b as they were stored.

    Without `seek_cause` the status is the same, but an output that its errors convict is not explained.
    """
    trial = _Trial(whole, given, seek_cause)
    found = trial.finding()
    match = trial.match
    return Diagnosis(
        found.verdict,
        found.cause,
        match.mismatches,
        match.sample,
        match.indices,
        found.status,
        match.kernel,
        whole,
        found.groups,
        explained_by=found.explained_by,
    )
