"""Rounding values to a format's grid."""

import hashlib

import torch

from ..backends import choose_backend
from ..base.checks import float_tensor
from ..specs.formats import Format, get_format
from ..specs.modes import get_rounding


def derive_seed(*keys: object) -> int:
    """A seed of its own for each combination of keys, so that no two uses share draws."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, keys)).encode(), digest_size=7).digest())


def cast(
    x: torch.Tensor,
    format: str | Format | torch.dtype,
    rounding: str = "nearest",
    saturate: bool = True,
    seed: int | None = None,
    *,
    backend: str = "auto",
) -> torch.Tensor:
    """Round each value once to a format, with no scale.

    NaN stays NaN, and loses its sign. E8M0 has no sign or zero: a negative value gives NaN, and one below 2^-127
    gives 2^-127, as does zero when saturating (NaN otherwise).

    Args:
        x: A tensor of any float dtype, or numbers.
        format: A name in `FORMATS` (`e2m1`, `e4m3`, `bf16`, ...), a torch dtype, or a `Format`.
        rounding: `nearest` (ties to even), `stochastic` or `toward-zero`.
        saturate: Overflow and infinity give the largest value. If false they give infinity, or NaN where the format
            has only that. A format with neither always saturates, and so does a finite value rounded toward zero.
        seed: For stochastic rounding. With None, it is drawn from torch's generator.
        backend: `auto`, `numba` or `torch`. They give the same bits.

    Returns:
        A float32 tensor of the same shape, on the format's grid.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> fb.cast(torch.tensor([0.3, 2.5, 100.0]), "e2m1").tolist()
        [0.5, 2.0, 6.0]
    """
    x = float_tensor(x)
    format = get_format(format)
    how = get_rounding(rounding, seed)
    return choose_backend(backend, x).cast(x, format, how, saturate)
