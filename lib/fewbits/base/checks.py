"""Argument checks shared by the public functions. Each error names the cause and the fix."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

from .integers import round_up

MAX_ELEMENTS = 2**32  # stochastic rounding counts elements in 32 bits
MAX_ROTATION = 4096


def is_whole(value: object) -> TypeGuard[int]:
    """Whether it is an integer of any kind, and no truth value."""
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def check_size(what: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"{what} has shape {list(shape)}, over the limit of 2^32 elements. Split it.")


def check_padding(shape: Sequence[int], multiple: int) -> None:
    """Refuse a tensor that would be too large once its last axis is padded to a multiple."""
    if shape[-1] % multiple:
        check_size(f"Padded to a multiple of {multiple}, a tensor", (*shape[:-1], round_up(shape[-1], multiple)))


def padded(x: torch.Tensor, multiple: int) -> torch.Tensor:
    """With zeros that bring the last axis to a multiple, if the result is within the limit."""
    check_padding(x.shape, multiple)
    missing = round_up(x.shape[-1], multiple) - x.shape[-1]
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


def check_rotation_size(size: object) -> None:
    if not (is_whole(size) and 2 <= size <= MAX_ROTATION and size & (size - 1) == 0):
        raise ValueError(f"A rotation's size must be a power of two from 2 to {MAX_ROTATION}, not {size!r}.")


def as_tensor(x: Any, what: str) -> torch.Tensor:
    """A tensor of any dtype as it is, or one made from an array. Python numbers are read as float64."""
    if isinstance(x, torch.Tensor):
        return x
    if isinstance(x, np.ndarray | np.generic):
        check_size(what, x.shape)
        return torch.from_numpy(np.array(x, order="C"))
    if isinstance(x, int | float | list | tuple):
        return torch.tensor(x, dtype=torch.float64)
    raise TypeError(f"{what} must be a tensor, not {type(x).__name__}.")


def float_tensor(x: Any, what: str = "x") -> torch.Tensor:
    """`x` as a detached floating-point tensor. Python numbers are read as float64, so none is rounded."""
    x = as_tensor(x, what)
    if not x.is_floating_point():
        raise TypeError(f"{what} has dtype {x.dtype}. Convert values with .float(), or codes with decode().")
    if x.dtype == torch.float4_e2m1fn_x2:
        raise TypeError(
            f"{what} holds packed FP4. Get its values from decode(unpack_fp4({what}.view(torch.uint8)), 'e2m1')."
        )
    check_size(what, x.shape)
    return (x.detach() if x.requires_grad else x).resolve_neg()


def narrow_to_float32(x: torch.Tensor, what: str = "x") -> torch.Tensor:
    """Round to float32, refusing a finite value that would become infinite."""
    if x.dtype == torch.float32:
        return x
    result = x.float()
    if x.dtype == torch.float64 and (result.isinf() & x.isfinite()).any():
        raise ValueError(f"{what} holds finite values beyond the range of float32. Scale it down first.")
    return result
