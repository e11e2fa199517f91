"""A checkpoint's weights against the original model's, and against what a sound quantizer makes of those."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ....base.checks import padded
from ....files.safetensors_file import FLOATS
from ....files.stored import Mapped, StoredTensor
from ....ops.products.operands import values_of
from ....ops.quantize import Quantized, fake_quantize
from ....studies.errors import norm
from ..entries import ScaledWeight
from ..reading import Checkpoint
from .flags import Flag, without_numbers

EXCESS = 1.5  # over our own quantizer's error
RECAST = 0.01  # more than a change between FP32, FP16 and BF16 costs
RUINED = 0.9  # nearly the error of all zeros
FITTED_ROWS = 128  # of a weight that may be smoothed
FEWEST_ROWS = 8  # a factor for each column would explain anything in fewer
_UNDOABLE = ("swapped nibbles", "inverted global scale", "inverted scales")


def _names_of_original(name: str) -> tuple[str, str]:
    """A stack of experts has no `.weight` before it is quantized."""
    return name, name.removesuffix(".weight")


def original_of(entry: StoredTensor, reference: Checkpoint) -> StoredTensor | None:
    """The reference's namesake, turned if it is a stack of experts that the model holds as [K, N]."""
    original = next((reference.entries[name] for name in _names_of_original(entry.name) if name in reference), None)
    is_stack = isinstance(entry, ScaledWeight) and len(entry.shape) == 3 and 0 not in entry.shape
    if not (is_stack and isinstance(original, Mapped)) or original.layout.startswith("GGUF"):
        return original
    if original.shape != (entry.shape[0], *entry.shape[:0:-1]):
        return original
    if original.shape != entry.shape:
        return original.transposed()
    # Square matrices fit either way round, so their first rows decide.
    rows = slice(16)
    stored = values_of(entry.take(rows))
    return min(original, original.transposed(), key=lambda each: norm(stored - each.take(rows).float()))


def squared_errors(stored: torch.Tensor | Quantized, original: torch.Tensor, entry: StoredTensor) -> dict[str, float]:
    """Of a band of rows: as stored, from our quantizer, and with each fault undone. `size` is the original's."""

    def squared(values: torch.Tensor) -> float:
        return norm(values - original) ** 2

    squares = {"size": norm(original) ** 2, "error": squared(values_of(stored))}
    if isinstance(entry, ScaledWeight) and isinstance(stored, Quantized):
        squares["our_error"] = squared(fake_quantize(original, entry.scheme))
        if entry.scheme.element.bits == 4:
            swapped = stored.elements.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
            squares["swapped nibbles"] = squared(replace(stored, elements=swapped).dequantize())
        if entry.scheme.is_two_level:
            inverted = replace(stored, tensor_scale=1 / stored.tensor_scale)
            squares["inverted global scale"] = squared(inverted.dequantize())
        elif not entry.scheme.scale.powers_only:
            squares["inverted scales"] = squared(replace(stored, scales=1 / stored.scales).dequantize())
    return squares


def _fitted(original: torch.Tensor, stored: torch.Tensor, axis: int) -> torch.Tensor:
    """`original`, with each line along `axis` times the factor, not below zero, that brings it nearest to `stored`."""
    factors = (stored * original).sum(axis, keepdim=True) / original.square().sum(axis, keepdim=True)
    return original * factors.nan_to_num().clamp(min=0)


def is_smoothed(band: Quantized, original: torch.Tensor, entry: ScaledWeight) -> bool:
    """Whether a factor for each row and column explains a first band, where no other scales for its blocks would."""
    rows = min(FITTED_ROWS, entry.shape[-2])
    stored = band.dequantize()[:rows]
    before = original[:rows]
    smoothed = before
    for _ in range(4):
        smoothed = _fitted(_fitted(smoothed, stored, 0), stored, 1)
    length = entry.scheme.block[1] or entry.shape[-1]
    blocks_before, blocks = (padded(each, length).reshape(-1, length) for each in (before, stored))
    under_best_scales = norm(blocks - _fitted(blocks_before, blocks, 1))
    sound = norm(fake_quantize(smoothed, entry.scheme) - smoothed)
    return len(stored) >= FEWEST_ROWS and norm(stored - smoothed) < min(EXCESS * sound, 0.9 * under_best_scales)


def is_near_ours(errors: dict[str, float]) -> bool:
    """Whether a weight was compared, and lost no more than a sound quantizer does."""
    return errors.get("error", math.inf) <= 1.1 * errors.get("our_error", 0) + 1e-6


def reference_flags(entry: StoredTensor, errors: dict[str, float], smoothed: bool) -> Iterator[Flag]:
    """From the roots of `squared_errors`, relative to the original."""
    error = errors["error"]
    if "our_error" not in errors:
        is_unquantized = entry.layout.removeprefix("GGUF ") in FLOATS
        if error > (RECAST if is_unquantized else RUINED):
            yield Flag(entry.name, "large error", f"{error:.3g}, in {entry.layout}")
        return
    ours = errors["our_error"]
    if not error > EXCESS * ours + 1e-3:
        return
    for fault in _UNDOABLE:
        if errors.get(fault, math.inf) < min(error / 2, 3 * ours + 1e-3):
            yield Flag(entry.name, fault, f"undoing it takes the error from {error:.3g} to {errors[fault]:.3g}")
            return
    if smoothed:
        yield Flag(entry.name, "smoothed", f"its error of {error:.3g} is that of a factor on each channel, as in AWQ")
    else:
        yield Flag(entry.name, "large error", f"{error:.3g}, where a sound quantizer gives {ours:.3g}")


def allowing_for_smoothing(flags: Sequence[Flag], checkpoint: Checkpoint) -> Iterator[Flag]:
    """Smoothing folds its inverse factors into the norms and biases before a layer, so their errors tell nothing."""
    has_smoothed = any(each.flag == "smoothed" for each in flags)
    for each in flags:
        if has_smoothed and each.flag == "large error" and len(checkpoint.entries[each.tensor].shape) == 1:
            yield Flag(each.tensor, "smoothed", f"its error is {each.evidence}, and it may hold the layers' factors")
        else:
            yield each


def unmatched(checkpoint: Checkpoint, reference: Checkpoint) -> tuple[list[str], list[str]]:
    """The quantized tensors that have no original, and the reference's tensors that the checkpoint lacks."""
    quantized = [name for name, entry in checkpoint.entries.items() if isinstance(entry, ScaledWeight)]
    ours = [name for name in quantized if not any(each in reference for each in _names_of_original(name))]
    matched = {name for key in checkpoint for name in _names_of_original(key)}
    return ours, [name for name in reference if name not in matched]


def missing_flags(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Flag]:
    """A tensor is missing if its namesakes in other blocks are there. Any other may only have been renamed."""
    kinds = {without_numbers(name) for key in checkpoint for name in _names_of_original(key)}
    for name in unmatched(checkpoint, reference)[1]:
        if without_numbers(name) in kinds:
            yield Flag(name, "missing tensor", "the reference has it")
