"""A checkpoint's weights that are more than one plain tensor: those with scales, and those that cannot be read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...base.checks import check_size
from ...base.integers import ceil_div
from ...files.stored import Rows, StoredTensor, numbered
from ...ops.quantize import Quantized
from ...specs.schemes import Scheme


@dataclass(frozen=True, eq=False)
class Unreadable(StoredTensor):
    """Reading it raises its `problem`."""

    problem: str

    def whole(self) -> torch.Tensor:
        raise ValueError(f"{self.name}: {self.problem}")


@dataclass(frozen=True, eq=False)
class ScaledWeight(StoredTensor):
    """Elements and their scales, which are read together as a `Quantized`."""

    scheme: Scheme
    read_parts: Callable[[Rows, Rows], tuple[torch.Tensor, torch.Tensor]]  # rows of the elements, and of the scales
    tensor_scales: torch.Tensor  # as multipliers: one value, or one for each matrix
    in_other_order: "ScaledWeight | None" = None  # where the header leaves open whether the scales are swizzled
    is_fused: bool = True  # as in its `Layout`
    is_swizzled: bool = False
    scale_dtype: str = ""  # as a safetensors header spells it

    def reordered(self) -> "ScaledWeight":
        """The same bytes, with the scales read in the other order."""
        return replace(self.in_other_order, in_other_order=self) if self.in_other_order else self

    @property
    def block_rows(self) -> int:
        return self.scheme.block[0] or max(self.shape[-2], 1)

    @property
    def blocks_down(self) -> int:
        """The rows of scales that one matrix has."""
        return ceil_div(self.shape[-2], self.block_rows)

    def take(self, rows: Rows) -> Quantized:
        """These rows, each with its own copy of its scales."""
        matrices, rows_within = np.divmod(numbered(rows, self.row_count), self.shape[-2])
        scale_rows = matrices * self.blocks_down + rows_within // self.block_rows
        elements, scales = self.read_parts(rows, scale_rows)
        scheme = replace(self.scheme, block=(1, self.scheme.block[1]))
        if len(self.tensor_scales) == 1:
            return Quantized(elements, scales, self.tensor_scales[0], scheme)
        return Quantized(elements, scales, self.tensor_scales[matrices, None], replace(scheme, outer_block=(1, None)))

    def whole(self) -> Quantized:
        check_size(self.name, self.shape)
        *batch, height, _ = self.shape
        elements, scales = self.read_parts(slice(None), slice(None))
        elements = elements.view(self.shape)
        scales = scales.view(*batch, self.blocks_down, scales.shape[-1])
        if len(self.tensor_scales) == 1:
            return Quantized(elements, scales, self.tensor_scales[0], self.scheme)
        scheme = replace(self.scheme, outer_block=(height, None))
        return Quantized(elements, scales, self.tensor_scales.view(*batch, 1, 1), scheme)
