"""Grouped GEMMs, in which each expert's weights multiply a stretch of a's rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch

from ....base.integers import ceil_div
from ....ops.products.operands import Input
from .problem import Indices, Problem, by_rows, map_rows, shuffled_parts

BUNDLE = 2**21  # weights that are copied together
SPARE_ROWS = 8  # that a group may repeat to join a taller one


def group_sizes(offs: torch.Tensor, a: torch.Size, b: torch.Size, d: torch.Size) -> list[int]:
    """The rows in each group, if `offs` and these shapes make a GEMM that is grouped along M."""
    wanted = "With offs, a is [M, K], b is [G, N, K] and d is [M, N]"
    if len(a) == 2 and len(b) == 2:
        raise ValueError(f"Groups along K, as in a weight gradient, are not supported: check each apart. {wanted}.")
    if len(a) == 3 and len(b) == 2:
        raise ValueError(f"Groups along N are not supported: exchange a and b, and pass d.T. {wanted}.")
    if len(a) != 2 or len(b) != 3:
        raise ValueError(f"{wanted}, but a is {list(a)} and b is {list(b)}. A batch of matrices takes no offs.")
    if d != (a[0], b[1]):
        raise ValueError(
            f"{wanted}, but they are {list(a)}, {list(b)} and {list(d)}. For [G, K, N], set b_layout='kn'."
        )
    if offs.shape != (b[0],) or (offs.long() != offs).any():
        raise ValueError(
            f"offs must be {b[0]} whole numbers, the row at which each group ends, with no 0 before them. "
            f"Its shape is {list(offs.shape)}."
        )
    sizes = offs.long().diff(prepend=torch.zeros(1, dtype=torch.long)).tolist()
    if min(sizes) < 0 or not 0 < sum(sizes) <= a[0]:
        raise ValueError(
            f"offs must rise to at most a's {a[0]} rows, and past 0, but it is {offs.long().tolist()}. "
            "If those are the groups' sizes, pass their cumsum."
        )
    return sizes


def row_addends(c: torch.Tensor | None, sizes: list[int], shape: torch.Size) -> torch.Tensor | None:
    """`c` as `[M, N]`, from one that broadcasts to that, or from a bias for each expert, `[G, N]` or `[G, 1, N]`."""
    if c is None:
        return None
    height, width = shape
    if c.shape == (len(sizes), 1, width) or (c.shape == (len(sizes), width) and len(sizes) != height):
        rows = c.reshape(-1, width).repeat_interleave(torch.tensor(sizes), 0)
        return torch.nn.functional.pad(rows, (0, 0, 0, height - len(rows)))
    if c.dim() > 2 or any(size not in (1, wanted) for size, wanted in zip(c.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"c is {list(c.shape)}. It must broadcast to {list(shape)}, or be [{len(sizes)}, {width}].")
    return c.expand(shape)


def _weights(x: torch.Tensor, experts: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Those rows of those experts' matrices, with as little copying as will do."""
    if not torch.equal(columns, torch.arange(x.shape[1])):
        return x[experts[:, None], columns]
    return x[int(experts)][None] if len(experts) == 1 else x.index_select(0, experts)


@dataclass(frozen=True, eq=False)
class GroupedProblem(Problem):
    """`a[1, M, K]`, `b[G, N, K]`, and `c` and `d` as `[1, M, N]`. Group g's rows end at `ends[g]`.

    Its indices treat it as a batch, with a matrix for each group that has rows, as tall as the tallest. A shorter group
    repeats its rows. So one sample spans many groups, and one search serves them all. Only its parts can be run.
    """

    ends: torch.Tensor = field(kw_only=True)

    @classmethod
    def of(cls, problem: Problem, ends: torch.Tensor) -> "GroupedProblem":
        """From a problem that holds `a[M, K]`, `b[G, N, K]` and `d[M, N]`."""
        a, b = problem.a, problem.b
        if a.shape[-1] != b.shape[-1] or not a.shape[-1] or not b.shape[1]:
            raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}, but they must be [M, K] and [G, N, K].")
        c = None if problem.c is None else problem.c[None]
        d = problem.d.float()[None]
        grouped = cls(a, b, c, d, problem.output, problem.a_format, problem.b_format, ends=ends.long())
        return grouped.with_operands(a, b)

    def with_operands(self, a: Input, b: Input) -> "GroupedProblem":
        return replace(self, a=map_rows(by_rows(a), lambda x: x[None]), b=by_rows(b), memory={})

    @cached_property
    def sizes(self) -> torch.Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    @cached_property
    def experts(self) -> torch.Tensor:
        """Those that have rows."""
        return self.sizes.nonzero().flatten()

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.experts), int(self.sizes.max()), self.d.shape[-1]

    @property
    def owners(self) -> torch.Tensor:
        return torch.arange(len(self.ends)).repeat_interleave(self.sizes)[None]

    def at(self, indices: Indices) -> Indices:
        matrices, rows, columns = indices
        experts = self.experts[matrices, None]
        sizes = self.sizes[experts]
        own_rows = self.ends[experts] - sizes + rows % sizes
        return torch.zeros(1, 1, 1, dtype=torch.long), own_rows[..., None], columns

    def locate(self, outputs: torch.Tensor) -> torch.Tensor:
        _, rows, columns = outputs.T
        experts = self.owners[0, rows]
        within = rows - (self.ends - self.sizes)[experts]
        return torch.stack([torch.searchsorted(self.experts, experts), within, columns], 1)

    def take(self, indices: Indices) -> Problem:
        rows = self.at(indices)[1][..., 0]
        part = self.gather(rows, self.experts[indices[0]], indices[2])
        places = torch.arange(rows.numel()).view(rows.shape)
        first_places = places.new_zeros(self.d.shape[1])
        first_places.scatter_reduce_(0, rows.flatten(), places.flatten(), "amin", include_self=False)
        repeats = (first_places[rows] != places)[..., None]
        return replace(part, repeats=repeats, memory=self.memory_of(indices))

    def gather(self, rows: torch.Tensor, experts: torch.Tensor, columns: torch.Tensor) -> Problem:
        """A batch in which matrix i holds `rows[i]` of a and d, and those `columns` of the weights of `experts[i]`."""
        b = map_rows(self.b, lambda x: _weights(x, experts, columns))
        at = 0, rows[..., None], columns
        settings = {each.name: getattr(self, each.name) for each in fields(Problem)}
        return replace(
            Problem(**settings),
            a=map_rows(self.a, lambda x: x[0, rows]),
            b=b,
            c=None if self.c is None else self.c[at],
            d=self.d[at],
            memory={},
        )

    def sample(self, products: int) -> Indices:
        # Half as many, since each suspect that joins the sample brings a matrix as well as a row and a column.
        return super().sample(products // 2)

    def _bundles(self, columns: int) -> Iterator[tuple[torch.Tensor, int]]:
        """Matrices of about one height, and the greatest. Small groups cost less together than each in its own call."""
        heights, order = self.sizes[self.experts].sort(descending=True)
        most = max(1, BUNDLE // (columns * self.depth))
        first = 0
        while first < len(order):
            height = int(heights[first])
            alike = int((heights[first:] >= height - SPARE_ROWS).sum())
            count = min(alike, most)
            yield order[first : first + count], height
            first += count

    def cover(self, products: int) -> Iterator[Indices]:
        width = self.d.shape[-1]
        pieces = ceil_div(self.d.numel() * self.depth, products)
        for matrices, height in self._bundles(ceil_div(width, pieces)):
            for rows, columns in shuffled_parts(height, width, pieces):
                yield matrices, rows, columns
