"""An output's errors against the exact product.

They are taken in units of each output's size: the root of its square plus the squares of its products.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn.functional import avg_pool2d

from ...backends.reference.bounds import power_in
from ...ops.products.operands import values_of
from .problem import EXACT, Problem

TILE = 4


@dataclass(frozen=True)
class Errors:
    """`values` against the exact product, over the outputs that are `used`: a slope, an offset, and the rest."""

    values: torch.Tensor
    exact: torch.Tensor
    size: torch.Tensor
    slack: torch.Tensor  # what rounding the output can account for
    used: torch.Tensor

    def _mean(self, x: torch.Tensor) -> float:
        return x[self.used].mean().item()

    @cached_property
    def count(self) -> int:
        """Of independent outputs: equal ones may share their error."""
        return len(self.values[self.used].unique())

    @cached_property
    def signal(self) -> float:
        return math.sqrt(self._mean((self.exact / self.size) ** 2))

    @cached_property
    def slope(self) -> float:
        return self._mean((self.values - self.exact) * self.exact / self.size**2) / (self.signal**2 or 1)

    @cached_property
    def rest(self) -> torch.Tensor:
        return (self.values - (1 + self.slope) * self.exact) / self.size

    @cached_property
    def offset(self) -> float:
        return self._mean(self.rest)

    @cached_property
    def scatter(self) -> float:
        """With a share of the slope, which few outputs cannot tell from scatter."""
        return math.sqrt(self._mean(self.rest**2) + self.slope**2 / int(self.used.sum()) ** 2)

    @cached_property
    def excess(self) -> torch.Tensor:
        """The error that rounding the output cannot account for."""
        return torch.where(self.used, ((self.values - self.exact).abs() - self.slack).clamp(min=0) / self.size, 0)

    @cached_property
    def typical(self) -> float:
        return self.excess[self.used].median().item()

    @cached_property
    def rms(self) -> float:
        return math.sqrt(self._mean(((self.values - self.exact) / self.size) ** 2))

    @cached_property
    def groups(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """The excess's root mean square over each group of outputs, and how many each holds."""
        height, width = self.used.shape[1:]
        windows = {
            "row": (1, width),
            "column": (height, 1),
            "tile": (min(TILE, height), min(TILE, width)),
            "output": (1, 1),
        }
        stacked = torch.stack([self.excess**2, self.used.double()])
        sums = {"": stacked.sum((1, 2, 3))}
        sums |= {name: avg_pool2d(stacked, each, ceil_mode=True, divisor_override=1) for name, each in windows.items()}
        return {
            name: ((total / count.clamp(min=1)).sqrt(), count.clamp(min=1)) for name, (total, count) in sums.items()
        }


def errors_of(problem: Problem, used: torch.Tensor) -> Errors:
    """Of the problem's own output."""

    def squared_products() -> torch.Tensor:
        return values_of(problem.a).double().square() @ values_of(problem.b).double().square().mT

    output = problem.output
    scale = problem.scale_result or 1
    d = problem.d.double()
    exact = problem.run(EXACT).double() * scale
    addend = 0 if problem.c is None else problem.c.double() * scale
    squares = problem.remembered("squares", squared_products) * scale**2
    size = (exact**2 + squares + addend**2).sqrt().clamp(min=output.smallest)
    rounded_at = power_in(output, d)
    if problem.c is not None:  # the addend may come after a first rounding
        rounded_at += power_in(output, exact - addend)
    return Errors(d, exact, size, rounded_at * output.epsilon / 2, used)
