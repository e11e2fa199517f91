"""A recorded GEMM, which can be cut down to some of its outputs and run again under any accumulator."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from ....backends import choose_backend
from ....backends.reference.steps import Step
from ....base.checks import check_size
from ....base.integers import ceil_div
from ....ops.products.batches import result_shape
from ....ops.products.operands import DTYPE_FORMATS, Input, elements_of
from ....ops.products.plans import Plan, plan, to_output
from ....ops.quantize import Quantized
from ....specs.accumulators import ACCUMULATORS, Accumulator
from ....specs.formats import FP32, Format, get_format
from ....specs.kernels import Kernel
from ..stored.elements import BF16, FP16

T = TypeVar("T")
Indices = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # of matrices, rows and columns
FIRST = torch.zeros(1, dtype=torch.long)
EXACT = Kernel(ACCUMULATORS["exact"])


class Fit(NamedTuple):
    matched: float  # the share of the outputs that a kernel reproduces
    distance: float


@dataclass(frozen=True)
class Arithmetic:
    """What counts as sound. By default that is any known arithmetic, but for sums that are kept in BF16."""

    accumulators: tuple[Accumulator, ...] = tuple(ACCUMULATORS.values())  # those that are searched
    sums: tuple[Format, ...] = (FP32, FP16)  # in which a sum, or a partial one, may be kept
    conversions: tuple[Format, ...] = (BF16, FP16)  # to which both operands may be rounded, scales and all

    def too_narrow(self, kernel: Kernel) -> Format | None:
        """A format in which the kernel keeps a sum, and may not."""
        return next((each for each in (kernel.accumulator.output, kernel.partials) if each not in self.sums), None)


KNOWN = Arithmetic()


def by_rows(x: Input) -> Input:
    """With scales repeated so that each row has its own."""
    if not isinstance(x, Quantized):
        return x
    has_its_own = x.scheme.block[0] == 1 and (not x.tensor_scale.dim() or x.scheme.outer_block[0] == 1)
    return x if has_its_own else x.by_rows()


def map_rows(x: Input, change: Callable[[torch.Tensor], torch.Tensor]) -> Input:
    """Apply an operation on the axes before the last to the elements and their scales alike, which are `by_rows`."""
    if not isinstance(x, Quantized):
        return change(x)
    tensor_scale = change(x.tensor_scale) if x.tensor_scale.dim() else x.tensor_scale
    return replace(x, elements=change(x.elements), scales=change(x.scales), tensor_scale=tensor_scale)


def with_elements(x: Input, elements: torch.Tensor) -> Input:
    return replace(x, elements=elements) if isinstance(x, Quantized) else elements


def shuffled_parts(height: int, width: int, count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Up to `count` sets of rows, each with a set of columns, that together hold every row and every column once."""
    count = min(count, height, width)
    source = torch.Generator().manual_seed(0)
    row_sets = torch.randperm(height, generator=source).tensor_split(count)
    column_sets = torch.randperm(width, generator=source).tensor_split(count)
    for rows, columns in zip(row_sets, column_sets, strict=True):
        yield rows.sort().values, columns.sort().values


def _pick(x: Input, matrices: torch.Tensor, rows: torch.Tensor) -> Input:
    # An operand that the whole batch shares has one matrix, and keeps only one.
    return map_rows(x, lambda tensor: tensor[:, rows] if len(tensor) == 1 else tensor[matrices[:, None], rows])


def _stack(x: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
    if math.prod(x.shape[:-2]) != 1:
        x = x.expand(*batch, -1, -1)
        check_size("A broadcast operand", x.shape)
    return x.reshape(-1, *x.shape[-2:])


def _element_format(x: Input, named: str | Format | None) -> Format:
    return x.scheme.element if isinstance(x, Quantized) else get_format(named or DTYPE_FORMATS.get(x.dtype, FP32))


@dataclass(frozen=True, eq=False)
class Problem:
    """`a[batch or 1, M, K]`, `b[batch or 1, N, K]`, and `c` and `d` as `[batch, M, N]`. `d` was rounded to `output`."""

    a: Input
    b: Input
    c: torch.Tensor | None
    d: torch.Tensor
    output: Format = FP32
    a_format: str | Format | None = None
    b_format: str | Format | None = None
    batch: tuple[int, ...] = ()  # the leading axes that the caller gave
    scale_result: float | None = None  # of an FP8 output
    memory: dict[Any, Any] = field(default_factory=dict, repr=False)  # results on these operands, whatever `d` is
    repeats: torch.Tensor | None = None  # `[batch, M, 1]`: rows that copy another, which statistics must count once
    allowed: Arithmetic = KNOWN

    def stacked(self) -> "Problem":
        """From the shapes that `gemm` takes, with the leading axes made one."""
        shape = result_shape(elements_of(self.a), elements_of(self.b), self.c)
        if self.d.shape != shape:
            fix = ""
            if self.d.dim() > 1 and self.d.mT.shape == shape:
                fix = " If d is transposed, pass d.mT."
            elif len(shape) == 3 and self.d.shape == shape[1:]:
                fix = " For a grouped GEMM, give offs: the row at which each group ends."
            raise ValueError(f"d is {list(self.d.shape)}, but a @ b.mT is {list(shape)}.{fix}")
        if not self.d.numel() or not self.depth:
            raise ValueError("The product is empty, so there is nothing to explain.")
        c = None if self.c is None else _stack(self.c.expand(shape), shape[:-2])
        return replace(self, c=c, d=_stack(self.d, shape[:-2]).float(), batch=shape[:-2]).with_operands(self.a, self.b)

    def with_operands(self, a: Input, b: Input) -> "Problem":
        """With other operands, shaped as the caller gave them."""

        def stacked(x: Input) -> Input:
            return map_rows(by_rows(x), lambda tensor: _stack(tensor, self.batch))

        return replace(self, a=stacked(a), b=stacked(b), memory={})

    def rounded_to(self, output: Format, scale_result: float | None) -> "Problem":
        """With that format of the output. As in `torch._scaled_mm`, only an FP8 one is scaled."""
        return replace(self, output=output, scale_result=scale_result if output.bits == 8 else None)

    @property
    def depth(self) -> int:
        return self.a.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """How many matrices, rows and columns `Indices` choose from."""
        return self.d.shape

    @property
    def formats(self) -> tuple[Format, Format]:
        """Of the elements of a and b."""
        return _element_format(self.a, self.a_format), _element_format(self.b, self.b_format)

    @property
    def owners(self) -> torch.Tensor:
        """`[batch, M]`: the number of the matrix, or of the group, that each row of `d` belongs to."""
        return torch.arange(len(self.d))[:, None].expand(self.d.shape[:2])

    @property
    def counted(self) -> torch.Tensor:
        """Which outputs are no copy of another."""
        return torch.ones_like(self.d, dtype=torch.bool) if self.repeats is None else ~self.repeats.expand_as(self.d)

    def at(self, indices: Indices) -> Indices:
        """Where those outputs lie in `d`, ready to index it with."""
        matrices, rows, columns = indices
        return matrices[:, None, None], rows[:, None], columns

    def locate(self, outputs: torch.Tensor) -> torch.Tensor:
        """The matrix, row and column that `take` knows each of these places of `d` by. Both are `[count, 3]`."""
        return outputs

    def take(self, indices: Indices) -> "Problem":
        """The problem that has only those matrices, rows and columns."""
        if all(torch.equal(each, torch.arange(size)) for each, size in zip(indices, self.d.shape, strict=True)):
            return self
        matrices, rows, columns = indices
        at = self.at(indices)
        return replace(
            self,
            a=_pick(self.a, matrices, rows),
            b=_pick(self.b, matrices, columns),
            c=None if self.c is None else self.c[at],
            d=self.d[at],
            memory=self.memory_of(indices),
            repeats=None,
        )

    def memory_of(self, indices: Indices) -> dict[Any, Any]:
        return self.memory.setdefault(tuple(each.numpy().tobytes() for each in indices), {})

    def with_a_elements(self, elements: torch.Tensor) -> "Problem":
        return replace(self, a=with_elements(self.a, elements), memory={})

    def only(self, first: int, stop: int) -> "Problem":
        """With the products outside `first:stop` set to zero."""
        kept = torch.zeros_like(elements_of(self.a))
        kept[..., first:stop] = elements_of(self.a)[..., first:stop]
        return self.with_a_elements(kept)

    def sample(self, products: int) -> Indices:
        """Evenly spread outputs, the first and last included, whose sums hold about that many products."""
        counts = list(self.shape)
        while math.prod(counts) * self.depth > products and max(counts) > 8:
            counts[counts.index(max(counts))] = max(counts) * 3 // 4
        matrices, rows, columns = (
            torch.linspace(0, size - 1, count, dtype=torch.float64).round().long()
            for size, count in zip(self.shape, counts, strict=True)
        )
        return matrices, rows, columns

    def cover(self, products: int) -> Iterator[Indices]:
        """Sets of outputs that together touch every matrix, row and column: all outputs, if the budget allows."""
        batch, height, width = self.d.shape
        for rows, columns in shuffled_parts(height, width, ceil_div(self.d.numel() * self.depth, products)):
            yield torch.arange(batch), rows, columns

    def remembered(self, key: Any, compute: Callable[[], T]) -> T:
        if key not in self.memory:
            self.memory[key] = compute()
        return self.memory[key]

    @cached_property
    def corner(self) -> "Problem":
        """One output, on which to see how a kernel would work."""
        return self.take((FIRST, FIRST, FIRST))

    def plan(self, kernel: Kernel) -> Plan:
        """Raises if the kernel cannot take these operands."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "c was rounded")
            formats = self.a_format, self.b_format
            backend = choose_backend("auto", self.d)
            return plan(replace(kernel, output=self.output), self.a, self.b, self.c, formats, backend)

    def step_of(self, kernel: Kernel) -> Step | None:
        """What the kernel does at each step here; None if it cannot take the operands."""

        def find() -> Step | None:
            with suppress(ValueError, TypeError):
                return self.corner.plan(kernel).step
            return None

        return self.remembered(("step", kernel), find)

    def compute(self, kernel: Kernel) -> torch.Tensor:
        """The kernel's result before its last rounding."""
        work = self.plan(kernel)
        return work.folding.result(work.evaluate(work.adder(choose_backend("auto", self.d))))

    def run(self, kernel: Kernel) -> torch.Tensor:
        """`compute`, remembered. Instructions that take the same steps share one result."""

        def shared() -> torch.Tensor:
            key = self.work_of(kernel), self.output if kernel.bias else None
            return self.remembered(key, lambda: self.compute(kernel))

        return self.remembered((kernel, self.output.name), shared)

    def work_of(self, kernel: Kernel) -> tuple[Step | None, Kernel]:
        """A key that two kernels share if they give the same result on these operands."""
        return self.remembered(
            ("work", kernel), lambda: (self.step_of(kernel), replace(kernel, accumulator=EXACT.accumulator))
        )

    def rounded(self, result: torch.Tensor) -> torch.Tensor:
        return to_output(result, self.output, self.scale_result)

    def same(self, result: torch.Tensor) -> torch.Tensor:
        """Where `result`, once rounded like the output, equals it. Zeros' signs and NaNs' payloads do not count."""
        result = self.rounded(result)
        return (result == self.d) | (result.isnan() & self.d.isnan())

    def distances(self, results: torch.Tensor) -> list[float]:
        """For each of a stack, ‖result − d‖ over the larger of their norms, where both are finite; 1 if nowhere."""
        results = self.rounded(results).flatten(1).double()
        finite = results.isfinite() & self.d.isfinite().flatten()
        ours = results.where(finite, 0)
        theirs = self.d.flatten().double().where(finite, 0)
        size = torch.maximum(ours.norm(dim=1), theirs.norm(dim=1))
        return ((ours - theirs).norm(dim=1) / size).where(size > 0, ~finite.any(1)).tolist()

    def distance(self, result: torch.Tensor) -> float:
        return self.distances(result[None])[0]

    def fits(self, kernels: Sequence[Kernel]) -> dict[Kernel, Fit]:
        results = torch.stack([self.run(kernel) for kernel in kernels])
        matched = self.same(results).flatten(1).double().mean(1).tolist()
        return dict(zip(kernels, map(Fit, matched, self.distances(results)), strict=True))

    def fit(self, kernel: Kernel) -> Fit:
        return self.fits([kernel])[kernel]
