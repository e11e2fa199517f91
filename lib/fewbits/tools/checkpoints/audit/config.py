"""The file against its config. A server builds each layer as the config says, and only then loads the tensors."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ....files.stored import StoredTensor
from ....models.roles import EMBEDDING, HEAD, roles_of
from ....specs.fused_layers import FUSED, served_as
from ..entries import ScaledWeight
from ..reading import Checkpoint
from ..scaled_weights import clipped
from .activations import has_cache_scales
from .declarations import TOWER, Declaration, Expected, declaration_of
from .flags import Flag, format_of, layers_of, without_numbers

_PROJECTIONS = {"o_proj", "down_proj", "w2", "wo", *FUSED, *(part for parts in FUSED.values() for part in parts)}
# vLLM takes a multimodal model's layers under their names in transformers 4 and in transformers 5.
_RENAMED = ((r"^language_model\.model\.", "model.language_model."), (r"^language_model\.(?=lm_head)", ""))


@dataclass
class Comparison:
    flags: list[Flag] = field(default_factory=list)
    has_input_scale: dict[str, bool] = field(default_factory=dict)  # by weight, where a config says


def _names_of(layer: str, entry: StoredTensor) -> list[str]:
    """The names by which a config may mean this layer."""
    names = [layer, served_as(layer, join_experts=False), served_as(layer)]
    if len(entry.shape) == 3:
        module, _, projection = layer.rpartition(".")
        names += [f"{module}.0.{part}" for part in FUSED.get(projection, [projection])]
    for old, new in _RENAMED:
        names += [re.sub(old, new, name) for name in names]
    if TOWER.search(layer):
        names += [f"model.{name}" for name in names]
    return list(dict.fromkeys(names))


def _scales_are_powers_of_two(entry: ScaledWeight) -> bool:
    _, scales = entry.read_parts(slice(0), slice(None))
    return bool(((torch.frexp(scales).mantissa == 0.5) | (scales == 0)).all())


def _difference(entry: ScaledWeight, expected: Expected, declaration: Declaration) -> str | None:
    """What the config says of a quantized weight that is not so."""
    if not entry.scheme.element.name.startswith(expected.element or ""):
        return f"says {expected.element} elements, and it is {format_of(entry)}"
    if expected.block and clipped(expected.block, entry.shape) != clipped(entry.scheme.block, entry.shape):
        return f"says {expected.block[0] or 'all'}×{expected.block[1] or 'all'} blocks, and it is {format_of(entry)}"
    if entry.layout.startswith(declaration.foreign_layouts):
        return f"names a loader that does not know the tensors of {entry.layout}"
    if entry.scheme.is_two_level and entry.scale_dtype == "U8":
        return "says NVFP4, whose scales a server takes as E4M3. They are U8, so it would convert the codes as numbers"
    if expected.powers_of_two and not _scales_are_powers_of_two(entry):
        return "says ue8m0, and its scales are not all powers of two"
    return None


def _of_quantized(entry: ScaledWeight, names: list[str], source: str, declaration: Declaration) -> Iterator[Flag]:
    expected = declaration.expected(names)
    if declaration.ignores(names):
        listed = f"`{declaration.ignore_key}` in {source}, which takes {declaration.how_it_matches}"
        yield Flag(entry.name, "quantized, but ignored", f"it is {entry.layout}, but matches {listed}")
    elif expected is None:
        if not declaration.has_unseen_targets:
            yield Flag(entry.name, "quantized, but ignored", f"it is {entry.layout}, but {source} does not quantize it")
    elif difference := _difference(entry, expected, declaration):
        yield Flag(entry.name, "config differs", f"{source} {difference}")


def _of_plain(entry: StoredTensor, names: list[str], source: str, declaration: Declaration) -> Iterator[Flag]:
    if declaration.expected(names) is None or declaration.ignores(names):
        return
    evidence = f"it is {entry.layout}, but {source} says that it is quantized"
    if declaration.ignore_key:
        evidence += f". Add it to `{declaration.ignore_key}`, which takes {declaration.how_it_matches}"
    yield Flag(entry.name, "unquantized, but not ignored", evidence)


def _is_surely_quantizable(layer: str, quantized_kinds: set[str]) -> bool:
    """Whether a server would quantize it even in a model whose own code spares some layers."""
    is_projection = layer.rpartition(".")[2] in _PROJECTIONS and not TOWER.search(layer)
    return is_projection or without_numbers(layer) in quantized_kinds


def _compare(checkpoint: Checkpoint, source: str, declaration: Declaration, comparison: Comparison) -> None:
    layers = layers_of(checkpoint)
    roles = roles_of({entry.name: entry.shape for entry in layers.values()})
    quantized_kinds = {without_numbers(layer) for layer, entry in layers.items() if isinstance(entry, ScaledWeight)}
    model_config = checkpoint.configs.get("config.json", {})
    covers_head = declaration.covers_head and not model_config.get("tie_word_embeddings")
    for layer, entry in layers.items():
        role = roles.get(entry.name)
        names = _names_of(layer, entry)
        if role == EMBEDDING:
            continue
        if isinstance(entry, ScaledWeight):
            comparison.flags += _of_quantized(entry, names, source, declaration)
            expected = declaration.expected(names)
            if expected and expected.has_input_scale is not None:
                comparison.has_input_scale.setdefault(entry.name, expected.has_input_scale)
            if entry.is_swizzled and "model_type" in model_config:
                evidence = "a language model's server swizzles scales as it loads them, so it would do that twice"
                comparison.flags.append(Flag(entry.name, "swizzled scales", evidence))
            continue
        is_linear = role is None or (role == HEAD and covers_head)
        if is_linear and (declaration.lists_every_exception or _is_surely_quantizable(layer, quantized_kinds)):
            comparison.flags += _of_plain(entry, names, source, declaration)


def declarations_of(checkpoint: Checkpoint) -> tuple[dict[str, Declaration], list[Flag]]:
    """What each config that is understood here declares, and a flag for each that no server could read."""
    declarations = {}
    flags = []
    for source, config in checkpoint.configs.items():
        try:
            declaration = declaration_of(config)
        except ValueError as error:
            flags.append(Flag(source, "broken config", str(error)))
            continue
        # A config that is silent on quantization leaves the word to one that is not.
        is_overruled = declaration == Declaration() and len(checkpoint.configs) > 1
        if declaration and not is_overruled:
            declarations[source] = declaration
    return declarations, flags


def lost_cache_flags(checkpoint: Checkpoint) -> Iterator[Flag]:
    """For each config that says that the KV cache has static scales, if the file has none."""
    for source, declaration in declarations_of(checkpoint)[0].items():
        if declaration.stores_cache_scales and not has_cache_scales(checkpoint):
            yield Flag(source, "missing activation scale", "it gives the KV cache static scales, and no layer has any")


def compare_with_configs(checkpoint: Checkpoint) -> Comparison:
    """Each config is compared by itself, since one server reads config.json and another hf_quant_config.json."""
    declarations, flags = declarations_of(checkpoint)
    comparison = Comparison(flags)
    for source, declaration in declarations.items():
        _compare(checkpoint, source, declaration, comparison)
    return comparison
