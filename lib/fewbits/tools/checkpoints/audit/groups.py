"""Faults that show only beside other layers: among those that a server joins, and among a block's experts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from ....files.stored import StoredTensor
from ....specs.fused_layers import fused_groups
from ..entries import ScaledWeight
from ..reading import Checkpoint
from .flags import Flag, format_of, layers_of

_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,4})\.(.*\bweight)")


def _is_served_fused(members: list[StoredTensor]) -> bool:
    return len(members) > 1 and any(isinstance(entry, ScaledWeight) and entry.is_fused for entry in members)


def fused_gemms(checkpoint: Checkpoint) -> Iterator[list[StoredTensor]]:
    """The weights that a server joins into one GEMM. They must share their input for that, and so its width."""
    layers = layers_of(checkpoint)
    for group in fused_groups(layers, join_experts=False):
        by_width = defaultdict(list)
        for layer in group:
            by_width[layers[layer].shape[-1]].append(layers[layer])
        yield from filter(_is_served_fused, by_width.values())


def own_name(entry: StoredTensor) -> str:
    return entry.name.removesuffix(".weight").rpartition(".")[2]


def _unequal_global_scales(members: list[StoredTensor]) -> Iterator[Flag]:
    two_level = [entry for entry in members if isinstance(entry, ScaledWeight) and entry.scheme.is_two_level]
    if any(not entry.tensor_scales.equal(two_level[0].tensor_scales) for entry in two_level[1:]):
        listed = ", ".join(f"{own_name(entry)} {entry.tensor_scales[0]:.6g}" for entry in two_level)
        yield from (Flag(entry.name, "unequal fused scales", f"as multipliers: {listed}") for entry in two_level)


def _odd_formats(members: list[StoredTensor]) -> Iterator[Flag]:
    """Those that differ from the commonest format. Between equally common ones, a quantized one counts as right."""
    counts = Counter(map(_kind_of_format, members))
    usual = max(counts, key=lambda kind: (counts[kind], kind is not None))
    example = next(entry for entry in members if _kind_of_format(entry) == usual)
    for entry in members:
        if _kind_of_format(entry) != usual:
            evidence = f"it is {format_of(entry)}, but is loaded as one with {example.name}: {format_of(example)}"
            yield Flag(entry.name, "unlike its fused layers", evidence)


def _kind_of_format(entry: StoredTensor) -> tuple[object, ...] | None:
    """A block as high as its matrix differs from layer to layer, so the height counts only as being 1 or not."""
    if not isinstance(entry, ScaledWeight):
        return None
    rows, columns = entry.scheme.block
    return entry.scheme.element, rows == 1, columns


def fused_flags(checkpoint: Checkpoint) -> Iterator[Flag]:
    """A joined layer has one format and one global scale. All of a block's routed experts have one format."""
    for members in fused_gemms(checkpoint):
        yield from _unequal_global_scales(members)
        yield from _odd_formats(members)
    layers = layers_of(checkpoint)
    for group in fused_groups(layer for layer in layers if re.search(r"\bexperts\.", layer)):
        members = [layers[layer] for layer in group]
        if _is_served_fused(members):
            yield from _odd_formats(members)


def expert_flags(checkpoint: Checkpoint) -> Iterator[Flag]:
    """A server loads a block's experts into one stack, and may leave a missing one's place as it was allocated."""
    blocks: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for name in checkpoint:
        if found := _EXPERT.fullmatch(name):
            blocks[found[1]].add((int(found[2]), found[3]))
    for block, present in blocks.items():
        numbers = [number for number, _ in present]
        parts = sorted({part for _, part in present})
        for number in range(min(numbers), max(numbers) + 1):
            for part in parts:
                if (number, part) not in present:
                    yield Flag(f"{block}.{number}.{part}", "missing tensor", "the block's other experts have it")
