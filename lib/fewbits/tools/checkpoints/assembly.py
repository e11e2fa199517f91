"""Sorting a file's tensors into weights. A safetensors layer finds its row in the table of layouts."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch

from ...files.gguf_file import GgufTensor
from ...files.gguf_types import FP4_TYPES, decode_rows, fp4_parts
from ...files.refused_layouts import RefusedWeight, refused_weights
from ...files.safetensors_file import FLOATS
from ...files.stored import Mapped, Rows, StoredTensor
from ...specs.schemes import SCHEMES
from .entries import ScaledWeight, Unreadable
from .layouts import FOREIGN_PARTS, LAYOUTS, Layout
from .scaled_weights import Parts, scaled_weight
from .settings import Settings, gather, json_object

_ELEMENTS = {layout.elements for layout in LAYOUTS}
_ENDINGS = {part for layout in LAYOUTS for part in layout.parts} | FOREIGN_PARTS
_LAYER_AND_PART = re.compile(rf"(.*?)(?:(?:^|(?<!\.)[._])({'|'.join(sorted(_ENDINGS - {''}))}))?", re.DOTALL)
# Parts of a quantized weight, which mean nothing when read alone.
_ORPHAN = re.compile(
    r"(qzeros|qdata|weight_packed|weight_(global_)?scale\w*|scale_inv|qscale_weight|[._](scales|blocks)|"
    r"\.(absmax|SCB|bitsandbytes__\w+))$"
)
_EXPORT = "Export it in an FP4 or FP8 layout that docs/files.md lists."


def _agrees(layout: Layout, parts: Parts) -> bool:
    """Whether the layout has all these parts, in these dtypes. It may need more."""
    if layout.elements not in parts or not parts.keys() <= layout.parts:
        return False
    if layout.scales in parts and parts[layout.scales].layout not in layout.encoding.scale_dtypes:
        return False
    elements = parts[layout.elements]
    fewest_axes = 3 if layout.split_rows or layout.transposed else 2
    return elements.layout in layout.encoding.element_dtypes and len(elements.shape) >= fewest_axes


def _is_allowed(layout: Layout, settings: Settings) -> bool:
    """Whether the config leaves room for this layout. Packed integers have the names and dtypes of packed FP4."""
    kinds = [str(kind) for key in ("type", "dtype") for kind in settings.get(key, [])]
    if kinds and all(kind.startswith(("int", "uint")) for kind in kinds):
        return False
    if layout.needs is None:
        return True
    key, start = layout.needs
    return any(str(value).lower().startswith(start.lower()) for value in settings.get(key, []))


def _unknown(tensors: list[Mapped], settings: Settings) -> str:
    found = ", ".join(f"{stored.name} {stored.layout} {list(stored.shape)}" for stored in tensors)
    keys = ("quant_method", "quant_algo", "format", "mode", "type", "dtype")
    said = ", ".join(f"{key} {value}" for key in keys for value in settings.get(key, []))
    config = f"The config says {said}" if said else "No config.json beside it names a quantization"
    return f"unknown layout: found {found}. {config}. {_EXPORT}"


def _missing_part(layout: Layout, parts: Parts) -> str | None:
    """The name of a tensor that the layout needs, spelled as the layer's other scale is."""
    missing = layout.parts - parts.keys()
    present = [ending for ending in parts if ending != layout.elements]
    if not missing or not present:
        return None
    return parts[present[0]].name.removesuffix(present[0]) + min(missing)


def _weight(name: str, parts: Parts, settings: Settings, swizzled: bool | None) -> StoredTensor:
    """The weight in the first layout that fits. If none does, the nearest one says what is wrong."""
    near = [layout for layout in LAYOUTS if _agrees(layout, parts) and _is_allowed(layout, settings)]
    failures = []
    for layout in near:
        if layout.parts == parts.keys():
            try:
                return scaled_weight(name, layout, parts, settings, swizzled)
            except ValueError as error:
                failures.append((layout.name, str(error)))
    for layout in near:
        if missing := _missing_part(layout, parts):
            failures.append((layout.name, f"{missing} is missing, which {layout.name} needs."))
    largest = max(parts.values(), key=lambda stored: stored.stored_bytes)
    label, problem = failures[0] if failures else (largest.layout, _unknown(list(parts.values()), settings))
    return Unreadable(name, label, largest.shape, largest.stored_bytes, problem)


def _looks_quantized(stored: Mapped) -> bool:
    if stored.layout.startswith(("F8", "F6", "F4")) or _ORPHAN.search(stored.name):
        return True
    if stored.name.endswith("weight"):
        return stored.layout not in FLOATS
    is_mask = stored.name.endswith(("bias", "mask"))
    return stored.layout in ("U8", "I8") and len(stored.shape) > 1 and not is_mask


def _alone(stored: Mapped, settings: Settings) -> StoredTensor:
    """A tensor with no scale beside it, which is plain unless its dtype or its name says that it is quantized."""
    if _looks_quantized(stored):
        return Unreadable(stored.name, stored.layout, stored.shape, stored.stored_bytes, _unknown([stored], settings))
    return stored


def _refused(weight: RefusedWeight, tensors: dict[str, Mapped]) -> Unreadable:
    elements = tensors[weight.keys[0]]
    size = sum(tensors[key].stored_bytes for key in weight.keys)
    problem = f"unknown layout: it is stored as {weight.layout}, which is not read. {_EXPORT}"
    return Unreadable(elements.name, weight.layout, elements.shape, size, problem)


def _by_layer(tensors: list[Mapped]) -> dict[str, Parts]:
    layers: dict[str, Parts] = defaultdict(dict)
    for stored in tensors:
        layer, ending = _LAYER_AND_PART.fullmatch(stored.name).groups("")  # type: ignore[union-attr]
        if ending in layers[layer]:  # such as a.weight and a_weight
            layers[stored.name][""] = stored
        else:
            layers[layer][ending] = stored
    return layers


def safetensors_entries(
    tensors: dict[str, Mapped], settings: Settings, metadata: dict[str, str], swizzled: bool | None
) -> dict[str, StoredTensor]:
    """Each quantized weight under `<layer>.weight`, and each other tensor under its own name."""
    refused = refused_weights(tensors, [str(method).lower() for method in settings.get("quant_method", [])])
    entries: dict[str, StoredTensor] = {weight.keys[0]: _refused(weight, tensors) for weight in refused}
    taken = {key for weight in refused for key in weight.keys}
    for layer, parts in _by_layer([stored for key, stored in tensors.items() if key not in taken]).items():
        matrices = [stored for ending, stored in parts.items() if ending in _ELEMENTS and len(stored.shape) > 1]
        if not matrices or parts.keys() <= _ELEMENTS:
            entries |= {stored.name: _alone(stored, settings) for stored in parts.values()}
            continue
        name = matrices[0].name.removesuffix("_packed")
        own_settings = settings
        if "qdata" in parts:  # torchao saves `a.weight` as `a._weight_qdata`, and its settings under the first name
            layer = name = re.sub(r"(^|\.)_(?=\w+$)", r"\1", layer)
            own_settings = gather(json_object(metadata.get(name, "{}"), f"The metadata of {name}"))
        if not name.endswith("weight"):
            name = f"{layer}.weight"
        entries[name] = _weight(name, parts, own_settings, swizzled)
    return entries


def _gguf_entry(tensor: GgufTensor) -> StoredTensor:
    name, kind, shape, region, problem = tensor
    described = (name, f"GGUF {kind}", shape, region.size)
    if problem:
        return Unreadable(*described, problem)
    if kind not in FP4_TYPES or len(shape) < 2:
        return Mapped(*described, region, partial(decode_rows, kind=kind))

    def read(rows: Rows, _: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        return fp4_parts(region.read(rows), kind)

    return ScaledWeight(*described, SCHEMES[FP4_TYPES[kind][0]], read, torch.ones(1))


def _with_global_scale(entry: ScaledWeight, scale: StoredTensor) -> StoredTensor:
    values = scale.whole() if isinstance(scale, Mapped) else None
    if values is None or values.numel() not in (1, math.prod(entry.shape[:-2])):
        problem = f"wrong scale shape: {scale.name} is {list(scale.shape)}, not one value or one for each expert."
        return Unreadable(entry.name, entry.layout, entry.shape, entry.stored_bytes, problem)
    return replace(entry, tensor_scales=values.float().flatten())


def gguf_entries(tensors: dict[str, GgufTensor]) -> dict[str, StoredTensor]:
    """Each tensor under its own name. An NVFP4 weight takes in the `.scale` tensor beside it."""
    entries = {name: _gguf_entry(tensor) for name, tensor in tensors.items()}
    for name, entry in list(entries.items()):
        scale_name = f"{name.removesuffix('.weight')}.scale"
        if isinstance(entry, ScaledWeight) and entry.scheme.is_two_level and scale_name in entries:
            entries[name] = _with_global_scale(entry, entries.pop(scale_name))
    return entries
