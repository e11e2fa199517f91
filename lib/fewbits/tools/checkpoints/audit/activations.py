"""The static scales of inputs and of the KV cache, as a server uses them: in FP32, and joined where layers are."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from ....files.safetensors_file import FLOATS
from ....files.stored import Mapped, StoredTensor
from ..entries import ScaledWeight
from ..reading import Checkpoint
from .flags import FP16_LARGEST, FP16_LEAST_NORMAL, Flag, without_numbers
from .groups import fused_gemms, own_name

FP8_REACH = 448.0  # the largest activation that a scale of 1 allows
NVFP4_REACH = 448.0 * 6
UNEQUAL = 1.01  # layers with one input measure one range, but for rounding

_INPUT_SCALE = re.compile(
    r"(.*?)(?:\._weight)?[._](?:input_(?:global_)?scale|activation_scale|act_per_tensor_scale|qscale_act)"
)
_OTHER_SCALE = re.compile(r".*\.(?:[qkv]|kv|output|prob|pre_quant)_scale")
_CACHE_SCALE = re.compile(r"(.*?)(?:\.[kv]_proj)?\.([kv])_scale")
_KEYS = re.compile(r"(.*)\.(?:k_proj|qkv_proj)\.weight")
_LOOKED_UP = re.compile(r"(embed\w*|wte)\.weight$")  # a table has no input to scale


def is_activation_scale(key: str) -> bool:
    return bool(_INPUT_SCALE.fullmatch(key) or _OTHER_SCALE.fullmatch(key))


def input_scales(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The scale of each weight's input, by the weight's name."""
    scales = {}
    for key, entry in checkpoint.entries.items():
        found = _INPUT_SCALE.fullmatch(key)
        if found and f"{found[1]}.weight" in checkpoint:
            scales[f"{found[1]}.weight"] = entry
    return scales


def has_cache_scales(checkpoint: Checkpoint) -> bool:
    return any(key.endswith((".k_scale", ".v_scale", ".kv_scale")) for key in checkpoint)


def _multipliers(scale: StoredTensor) -> torch.Tensor:
    values = scale.whole().float().flatten()
    return values.reciprocal() if scale.name.endswith("input_global_scale") else values


def _value_flags(scale: StoredTensor, weight: StoredTensor | None) -> Iterator[Flag]:
    name = (weight or scale).name
    values = scale.whole().float().flatten()
    faults = {"zero": values == 0, "negative": values < 0, "infinite or NaN": ~values.isfinite()}
    is_nvfp4 = isinstance(weight, ScaledWeight) and weight.scheme.is_two_level
    reach = _multipliers(scale).double() * (NVFP4_REACH if is_nvfp4 else FP8_REACH)
    if not scale.name.endswith("pre_quant_scale"):  # which smooths, and is no measure of range
        is_plausible = (reach >= FP16_LEAST_NORMAL) & (reach <= FP16_LARGEST)
        faults["implausible"] = (values > 0) & values.isfinite() & ~is_plausible
    for fault, is_bad in faults.items():
        if not is_bad.any():
            continue
        evidence = f"{scale.name} is {values[is_bad][0]:g} in FP32"
        if len(values) > 1:
            evidence += f", in {int(is_bad.sum())} of its {len(values)} values"
        if fault == "implausible":
            evidence += f", which sets the range of activations to {reach[is_bad][0]:.3g}"
        yield Flag(name, f"{fault} activation scale", evidence)


def _scale_flags(scale: StoredTensor, weight: StoredTensor | None) -> Iterator[Flag]:
    count = math.prod(scale.shape)
    fits = count > 0
    if isinstance(weight, ScaledWeight):
        fits = count in (1, math.prod(weight.shape[:-2]))
    if fits and scale.layout.removeprefix("GGUF ") in FLOATS:
        yield from _value_flags(scale, weight)
    else:
        evidence = f"{scale.name} is {scale.layout} {list(scale.shape)}, not one float or one for each expert"
        yield Flag((weight or scale).name, "wrong scale shape", evidence)


def _presence_flags(
    checkpoint: Checkpoint, scales: Mapping[str, StoredTensor], declared: Mapping[str, bool]
) -> Iterator[Flag]:
    """Where the config does not say, a server expects a scale for all the layers of a format or for none."""
    peers = defaultdict(list)
    for name, entry in checkpoint.entries.items():
        if name in declared:
            if declared[name] and name not in scales:
                yield Flag(name, "missing activation scale", "the config says that its input has a static scale")
            if name in scales and not declared[name]:
                yield Flag(name, "stray activation scale", f"the config has no place for {scales[name].name}")
        elif isinstance(entry, ScaledWeight) and not _LOOKED_UP.search(name):
            peers[entry.scheme.name, entry.scheme.block].append(name)
        elif name in scales and entry.layout in FLOATS:
            yield Flag(name, "stray activation scale", f"it is {entry.layout}, yet has {scales[name].name}")
    for names in peers.values():
        without = [name for name in names if name not in scales]
        if len(without) < len(names):
            evidence = f"{len(names) - len(without):,} of the {len(names):,} layers in its format have one"
            yield from (Flag(name, "missing activation scale", evidence) for name in without)


def _fused_flags(checkpoint: Checkpoint, scales: Mapping[str, StoredTensor]) -> Iterator[Flag]:
    """A joined layer keeps the largest stored number. Where that is a divisor, the other inputs are clipped."""
    for members in fused_gemms(checkpoint):
        values = {entry: float(_multipliers(scales[entry.name]).max()) for entry in members if entry.name in scales}
        if values and max(values.values()) > UNEQUAL * min(values.values()):
            listed = ", ".join(f"{own_name(entry)} {value:.6g}" for entry, value in values.items())
            for entry in values:
                yield Flag(entry.name, "unequal fused activation scales", f"as multipliers: {listed}")


def _cache_flags(checkpoint: Checkpoint) -> Iterator[Flag]:
    """A server gives a missing scale its partner's value, or 1."""
    present = {found.groups() for key in checkpoint if (found := _CACHE_SCALE.fullmatch(key))}
    scaled = {module for module, _ in present}
    kinds = {without_numbers(f"{module}.") for module in scaled}
    attending = {found[1] for key in checkpoint if (found := _KEYS.fullmatch(key))}
    for module in sorted(scaled | {module for module in attending if without_numbers(f"{module}.") in kinds}):
        for side in "kv":
            if (module, side) not in present:
                yield Flag(f"{module}.{side}_scale", "missing activation scale", "the cache's other scales are there")


def activation_flags(checkpoint: Checkpoint, declared: Mapping[str, bool]) -> Iterator[Flag]:
    """`declared` says, for some weights, whether the config gives their input a static scale."""
    scales = input_scales(checkpoint)
    weights = {scale.name: checkpoint.entries[name] for name, scale in scales.items()}
    readable = [
        each for key, each in checkpoint.entries.items() if is_activation_scale(key) and isinstance(each, Mapped)
    ]
    flags = [flag for scale in readable for flag in _scale_flags(scale, weights.get(scale.name))]
    yield from flags
    yield from _presence_flags(checkpoint, scales, declared)
    flagged = {flag.tensor for flag in flags}
    sound = {name: scale for name, scale in scales.items() if isinstance(scale, Mapped) and name not in flagged}
    yield from _fused_flags(checkpoint, sound)
    yield from _cache_flags(checkpoint)
