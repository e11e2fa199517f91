"""What a config promises a server about each layer. The rules follow the loaders of vLLM 0.36."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ....specs.schemes import Block
from ..settings import SECTIONS, with_text_config

Matcher = Callable[[Sequence[str]], bool]  # of the names that one layer goes by
Section = dict[str, Any]

# The parts of a multimodal model that vLLM often builds unquantized, whatever the config says.
TOWER = re.compile(r"vision|visual|audio|projector|patch_merger")


@dataclass(frozen=True)
class Expected:
    """How a quantized layer should be stored. None is for what the config does not say."""

    element: str | None = None  # the start of its format's name
    block: Block | None = None
    has_input_scale: bool | None = None
    powers_of_two: bool = False  # its scales, though they are stored as floats


def _nothing(_: Sequence[str]) -> bool:
    return False


@dataclass(frozen=True)
class Declaration:
    """One config's word on which layers are quantized, and how."""

    ignore_key: str = ""
    ignores: Matcher = _nothing
    how_it_matches: str = ""
    groups: list[tuple[Matcher, Expected]] = field(default_factory=list)
    others: Expected | None = None  # linear layers in no group. None: they are not quantized
    lists_every_exception: bool = True  # if not, a model's own code keeps some layers unquantized
    covers_head: bool = False
    has_unseen_targets: bool = False  # it names classes, which a file does not show
    foreign_layouts: tuple[str, ...] = ()  # its loader does not know their tensors' names
    stores_cache_scales: bool = False  # the KV cache has static scales
    quantizes_cache: bool = False  # it says only that much, so a scale of 1 may be what was meant

    def expected(self, names: Sequence[str]) -> Expected | None:
        """For a layer that is not ignored."""
        return next((expected for matches, expected in self.groups if matches(names)), self.others)


def _listed(section: Section, *keys: str) -> tuple[str, list[str]]:
    """The first of `keys` that holds a list of names, and that list."""
    key = next((key for key in keys if section.get(key)), keys[0])
    names = section.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"`{key}` is not a list of names")
    return key, names


def _whole_or_regex(patterns: list[str]) -> Matcher:
    whole = set(patterns)
    regexes = [re.compile(pattern.removeprefix("re:")) for pattern in patterns if pattern.startswith("re:")]
    return lambda names: any(name in whole or any(regex.match(name) for regex in regexes) for name in names)


def _part_or_wildcard(patterns: list[str]) -> Matcher:
    wildcards = [fnmatch.translate(pattern) for pattern in patterns if re.search(r"[*?\[]", pattern)]
    wildcard = re.compile("|".join(wildcards))

    def matches(names: Sequence[str]) -> bool:
        together = "\n".join(names)
        return any(pattern in together for pattern in patterns) or bool(wildcards and any(map(wildcard.match, names)))

    return matches


def _whole_or_tower(patterns: list[str]) -> Matcher:
    """Whole names. A tower may be named by its parent alone, as transformers allows."""
    whole = set(patterns)
    towers = _part_or_wildcard([pattern for pattern in patterns if TOWER.search(pattern)])
    return lambda names: not whole.isdisjoint(names) or towers(names)


def _of_group(group: Section) -> Expected:
    """From one of the `config_groups` that compressed-tensors defines."""
    weights = group["weights"]
    element = {4: "e2m1", 8: "e4m3"}.get(weights.get("num_bits")) if weights.get("type") == "float" else "int"
    blocks: dict[str, Any] = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, weights.get("group_size")),
        "tensor_group": (1, weights.get("group_size")),
        "block": _block(weights.get("block_structure")),
    }
    inputs = group.get("input_activations") or {}
    # "local" is NVFP4's: block scales are found at run time, under a stored global one.
    has_input_scale = bool(inputs) and inputs.get("dynamic") in (None, False, "local")
    return Expected(element, blocks.get(weights.get("strategy")), has_input_scale)


def _block(sides: Any) -> Block | None:
    if sides is None:
        return None
    rows, columns = sides.split("x") if isinstance(sides, str) else sides
    return int(rows), int(columns)


def _compressed_tensors(section: Section) -> Declaration:
    key, ignored = _listed(section, "ignore")
    cache = section.get("kv_cache_scheme")
    groups = []
    by_class: dict[str, Expected] = {}
    for group in (section.get("config_groups") or {}).values():
        if group.get("weights"):
            _, targets = _listed(group, "targets")
            groups.append((_whole_or_regex(targets), _of_group(group)))
            by_class |= {target: _of_group(group) for target in targets if re.fullmatch(r"[A-Z]\w*", target)}
    return Declaration(
        key,
        _whole_or_regex(ignored),
        "whole names, or `re:` and a regular expression",
        groups,
        others=by_class.get("Linear"),
        covers_head=True,
        has_unseen_targets=bool(by_class.keys() - {"Linear"}),
        foreign_layouts=("ModelOpt",),
        stores_cache_scales=bool(cache and cache.get("dynamic") is not True),
    )


# NVFP4 does not say that there are input scales: exports of weights alone have carried that name too.
_MODELOPT_ALGORITHMS = {
    "NVFP4": Expected("e2m1", (1, 16)),
    "W4A16_NVFP4": Expected("e2m1", (1, 16)),
    "MXFP4": Expected("e2m1", (1, 32)),
    "MXFP8": Expected("e4m3", (1, 32)),
    "FP8": Expected("e4m3", (None, None), has_input_scale=True),
    "W8A16_FP8": Expected("e4m3", (None, None)),
    "FP8_PER_CHANNEL_PER_TOKEN": Expected("e4m3", (1, None)),
    "FP8_PB_WO": Expected("e4m3", (128, 128)),
}


def _of_algorithm(settings: Section) -> Expected:
    expected = _MODELOPT_ALGORITHMS.get(settings["quant_algo"].upper(), Expected())
    if expected.block == (1, 16) and settings.get("group_size"):
        return replace(expected, block=(1, int(settings["group_size"])))
    return expected


def _modelopt(section: Section) -> Declaration:
    key, ignored = _listed(section, "ignore" if "ignore" in section else "exclude_modules")
    declaration = Declaration(
        key,
        _part_or_wildcard(ignored),
        "parts of names, or wildcards",
        covers_head=True,
        foreign_layouts=("compressed-tensors",),
        quantizes_cache=bool(section.get("kv_cache_quant_algo") or section.get("kv_cache_scheme")),
    )
    if section["quant_algo"].upper() == "MIXED_PRECISION":
        layers = defaultdict(list)
        for layer, settings in (section.get("quantized_layers") or {}).items():
            layers[_of_algorithm(settings)].append(layer)
        groups = [(_whole_or_regex(names), expected) for expected, names in layers.items()]
        return replace(declaration, groups=groups, has_unseen_targets=not groups)
    expected = _of_algorithm(section)
    inputs = [group.get("input_activations") or {} for group in (section.get("config_groups") or {}).values()]
    if any(each.get("dynamic") is False for each in inputs):
        expected = replace(expected, has_input_scale=True)
    return replace(declaration, others=expected)


_ROUTED_EXPERTS = _whole_or_regex([r"re:.*\bexperts\."])
_MXFP4 = Expected("e2m1", (1, 32))


def _fp8(section: Section) -> Declaration:
    key, ignored = _listed(section, "ignored_layers", "modules_to_not_convert")
    block = _block(section.get("weight_block_size"))
    if block is None and section["quant_method"] != "mistral":  # whose scales may also be one for each row
        block = (None, None)
    is_static = section.get("activation_scheme") == "static"
    experts_are_fp4 = any(str(section.get(key)).endswith("fp4") for key in ("expert_dtype", "store_dtype"))
    return Declaration(
        key,
        _whole_or_tower(ignored),
        "whole names",
        groups=[(_ROUTED_EXPERTS, _MXFP4)] if experts_are_fp4 else [],
        others=Expected("e4m3", block, is_static, powers_of_two=section.get("scale_fmt") == "ue8m0"),
        lists_every_exception=bool(ignored),
    )


def _gpt_oss(_: Section) -> Declaration:
    return Declaration(groups=[(_ROUTED_EXPERTS, _MXFP4)])


def _of_quark(settings: Section) -> Expected | None:
    weight = settings.get("weight")
    inputs = settings.get("input_tensors") or {}
    if not weight:
        return None
    if isinstance(weight, list) or isinstance(inputs, list):  # quantized in stages
        return Expected()
    element = {"fp4": "e2m1", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"}.get(weight.get("dtype"))
    blocks = {"per_tensor": (None, None), "per_channel": (1, None), "per_group": (1, weight.get("group_size"))}
    return Expected(element, blocks.get(weight.get("qscheme")), bool(inputs) and not inputs.get("is_dynamic"))


def _quark(section: Section) -> Declaration:
    key, ignored = _listed(section, "exclude")
    groups = [
        (_whole_or_regex([f"re:{fnmatch.translate(pattern)}"]), _of_quark(settings) or Expected())
        for pattern, settings in (section.get("layer_quant_config") or {}).items()
    ]
    others = Expected() if section.get("layer_type_quant_config") else _of_quark(section["global_quant_config"])
    return Declaration(key, _whole_or_regex(ignored), "whole names, or `re:` and a regular expression", groups, others)


_METHODS: dict[str, Callable[[Section], Declaration]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mistral": _fp8,
    "mxfp4": _gpt_oss,
    "quark": _quark,
}


def section_of(config: dict[str, Any]) -> Section | None:
    """The part of a config that speaks of quantization."""
    for part in with_text_config(config):
        for key in SECTIONS:
            if part.get(key):
                section = {**part[key]}
                if isinstance(section.get("quantization"), dict):  # hf_quant_config.json, pasted whole
                    section = section["quantization"]
                return {"expert_dtype": part.get("expert_dtype")} | section
    return None


def declaration_of(config: dict[str, Any]) -> Declaration | None:
    """None if the config's method is not known here. A `ValueError` if a server could not read it either."""
    try:
        section = section_of(config)
        if section is None:
            # To transformers and diffusers, such a config means that nothing is quantized.
            return Declaration() if config.keys() & {"model_type", "architectures", "_class_name"} else None
        method = str(section.get("quant_method")).lower().replace("_", "-")
        read = _METHODS.get(method, _modelopt if section.get("quant_algo") else None)
        return read(section) if read else None
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is not a regular expression: {error}") from None
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(f"its quantization settings are not laid out as their method's are ({error!r})") from None
