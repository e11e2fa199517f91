"""A checkpoint's weights against the original model's, and against what a sound quantizer makes of those."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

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


def reference_flags(entry: StoredTensor, errors: dict[str, float]) -> Iterator[Flag]:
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
    yield Flag(entry.name, "large error", f"{error:.3g}, where a sound quantizer gives {ours:.3g}")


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
