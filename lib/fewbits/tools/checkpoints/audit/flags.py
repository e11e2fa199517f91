"""What the audit reports, and the layers that it speaks of."""

import re
from typing import NamedTuple

from ....files.safetensors_file import FLOATS
from ....files.stored import StoredTensor
from ..entries import ScaledWeight
from ..reading import Checkpoint

# A server may compute in FP16, and no trained layer comes near either end of its range.
FP16_LARGEST = 65504.0
FP16_LEAST_NORMAL = 2.0**-14
FP16_LEAST = 2.0**-24

# These say that something could not be checked. Every other flag says that something looks wrong.
NOT_CHECKED = ("unknown layout", "unreadable", "reference differs", "smoothed")


class Flag(NamedTuple):
    tensor: str
    flag: str
    evidence: str


def _is_plain_weight(entry: StoredTensor) -> bool:
    if entry.layout not in FLOATS:
        return False
    is_stack = len(entry.shape) == 3 and "experts." in entry.name and not re.search("bias|scale", entry.name)
    return is_stack or (len(entry.shape) == 2 and entry.name.endswith(".weight"))


def layers_of(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Each readable matrix or stack of experts, quantized or not, by the name of its layer."""
    weights = (each for each in checkpoint.entries.values() if isinstance(each, ScaledWeight) or _is_plain_weight(each))
    return {entry.name.removesuffix(".weight"): entry for entry in weights}


def without_numbers(name: str) -> str:
    """What the namesakes in other blocks and experts have in common."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "#", name)


def format_of(entry: StoredTensor) -> str:
    if not isinstance(entry, ScaledWeight):
        return "unquantized"
    rows, columns = entry.scheme.block
    return f"{entry.scheme.element.name} in {rows or 'all'}×{columns or 'all'} blocks"
