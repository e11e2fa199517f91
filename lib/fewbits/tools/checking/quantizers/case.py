"""One call of a quantizer: its input, its output, and the rules that it is held to."""

from dataclasses import dataclass
from functools import cached_property

import torch

from ....backends.reference.tiles import Tiling
from ....specs.formats import FP32, Format
from ....specs.schemes import Scheme

FP32_ROUNDING = 2.0**-24  # the most that one operation changes its result, as a share of it
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, eq=False)
class Case:
    """To try out a cause, `replace` a field and judge again."""

    x: torch.Tensor  # [matrices, M, K]
    elements: torch.Tensor  # like x
    amax: torch.Tensor  # [matrices, down, across]; not finite where the block holds NaN or infinity
    scales: torch.Tensor  # like amax
    tensor_scale: torch.Tensor  # like amax; ones where the scheme has none
    scheme: Scheme
    rounding: str
    precision: Format = FP32  # of the kernel's arithmetic
    min_scale: float = 0.0
    steps_up_from: float | None = None  # for a library's own rule: see `scales.LIBRARY_RULES`
    static: bool = False  # the scales were given to the kernel, so no rule holds them

    @property
    def tiling(self) -> Tiling:
        return Tiling.over(self.x.shape, self.scheme.block)

    @property
    def combined(self) -> torch.Tensor:
        """Each block's scale times the tensor scale, exactly."""
        return self.scales.double() * self.tensor_scale.double()

    @property
    def narrow_slack(self) -> float:
        """What a narrower arithmetic adds to FP32's error: it rounds a reciprocal, a product and perhaps x."""
        if self.precision == FP32:
            return 0.0
        roundings = 2 if self.x_is_exact else 3
        return roundings * self.precision.epsilon / 2

    @cached_property
    def x_is_exact(self) -> bool:
        """Whether the kernel's arithmetic holds the input without rounding it."""
        if self.precision == FP32:
            return True
        narrowed = self.x.to(PRECISIONS[self.precision.name])
        return bool(((narrowed == self.x) | self.x.isnan()).all())
