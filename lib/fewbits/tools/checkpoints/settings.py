"""What a checkpoint's config files and metadata say of its weights."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...files.text import read_text_file

# Every value given for a key, at any depth. Producers nest their settings differently, and a model may mix layouts.
Settings = dict[str, list[Any]]
Configs = dict[str, dict[str, Any]]  # each file's content, by its name

SECTIONS = ("quantization_config", "quantization", "compression_config")
_NOT_OF_WEIGHTS = re.compile(r"(input|output)_(activations|tensors)|act_quant_kwargs|kv_cache\w*|bias")


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        for name, child in node.items():
            if not _NOT_OF_WEIGHTS.fullmatch(name):
                yield from _leaves(child, name)
    elif isinstance(node, list) and any(isinstance(child, dict) for child in node):
        for child in node:
            yield from _leaves(child, key)
    elif node is not None:
        yield key, node


def gather(*sections: Any) -> Settings:
    """The settings of weights in these parts of a config."""
    settings: Settings = {}
    for key, value in _leaves(list(sections)):
        if value not in settings.setdefault(key, []):
            settings[key].append(value)
    return settings


def json_object(text: str, source: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{source} is not a JSON object of settings ({error}). Fetch it again.") from None


def _from_mistral(params: dict[str, Any]) -> dict[str, Any]:
    """Mistral's params.json, with its FP8 settings in the words of other configs. vLLM translates them so."""
    own = params.get("quantization")
    if not isinstance(own, dict) or own.get("qformat_weight") != "fp8_e4m3":
        return params
    is_dynamic = own.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    section: dict[str, Any] = {"quant_method": "mistral", "activation_scheme": "dynamic" if is_dynamic else "static"}
    if own.get("qscheme_weight") == "BLOCK":
        section["weight_block_size"] = [own.get("block_size_out", 0), own.get("block_size_in", 0)]
    if own.get("use_ue8m0_for_qscales"):
        section["scale_fmt"] = "ue8m0"
    return params | {"quantization": section}


def read_configs(weights: Path, metadata: dict[str, str]) -> Configs:
    """The configs that go with a safetensors file: those beside it, and the one in its metadata."""
    names = [name for name in ("config.json", "hf_quant_config.json") if weights.with_name(name).is_file()]
    # Mistral puts two copies of a model in one folder, each with its own config and its own names for layers.
    if weights.with_name("params.json").is_file() and (weights.name.startswith("consolidated") or not names):
        names = ["params.json"]
    configs = {name: _from_mistral(json_object(read_text_file(weights.with_name(name)), name)) for name in names}
    if "quantization_config" in metadata:
        section = json_object(metadata["quantization_config"], "The metadata's quantization_config")
        configs["the file's metadata"] = {"quantization_config": section}
    return configs


def with_text_config(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A config, and that of its language model if it has one inside."""
    inner = config.get("text_config")
    return [config, inner] if isinstance(inner, dict) else [config]


def settings_of(configs: Configs) -> Settings:
    parts = [part for config in configs.values() for part in with_text_config(config)]
    return gather(*({key: part.get(key) for key in (*SECTIONS, "model_type")} for part in parts))
