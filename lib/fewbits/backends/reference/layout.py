"""How results lie in memory. A BLAS adds in another order for another layout, so both backends follow one rule."""

import torch

from ...base.integers import round_up
from ...specs.formats import FP32, Format
from ...specs.modes import MS_EDEN
from ...specs.schemes import Scheme

Shape = tuple[int, ...]


def is_turned(x: torch.Tensor) -> bool:
    """Whether its matrices lie column by column, as a transpose's do."""
    return not x.is_contiguous() and x.dim() > 1 and (x.stride() == (1, x.shape[0]) or x.mT.is_contiguous())


def padded_shape(shape: Shape, rotation: int) -> Shape:
    """The shape after a rotation of this size, or of 0 for none."""
    return (*shape[:-1], round_up(shape[-1], rotation)) if rotation else tuple(shape)


def rounds_by_addition(format: Format) -> bool:
    """Whether an FP32 addition can round to it, as in the kernels: that needs a spare bit, and a mantissa for ties."""
    return 0 < format.mantissa_bits < FP32.mantissa_bits


def sums_along_rows(scheme: Scheme, mode: int) -> bool:
    """Whether choosing the scales takes sums over each block, as MS-EDEN and four over six do."""
    return mode == MS_EDEN or scheme.tries_several_scales


def stays_turned(shape: Shape, scheme: Scheme, mode: int, rotation: int) -> bool:
    """Whether quantizing a turned tensor gives a turned result. Every other result is contiguous."""
    if sums_along_rows(scheme, mode) or not rounds_by_addition(scheme.element):
        return False
    return not rotation or (len(shape) == 2 and shape[-1] % rotation == 0)


def laid_out(x: torch.Tensor, turned: bool) -> torch.Tensor:
    """The same values, turned or contiguous. Axes of length 1 get the usual strides too."""
    if turned:
        return laid_out(x.mT, False).mT
    return x.contiguous().view(-1).view(x.shape)
