"""Which linear layers a server joins into one. They must be quantized alike, or all be left alone."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import product

# The joined layer's name, and its parts as checkpoints name them. All but diffusers' two rows follow the
# `packed_modules_mapping` of vLLM 0.36's models.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "merged_qkv": ("wq", "wk", "wv"),
    "qkv": ("query", "key", "value"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
# What only some of its models join. Names do not say which model it is, so a list keeps these whole wherever all the
# parts stand together. Where transformers renames a part, both spellings have a row.
SOMETIMES_FUSED = [
    ("q_proj", "k_proj", "g_proj"),  # OLMo-hybrid and Kimi K3, with v_proj
    ("q_proj", "k_proj", "v_proj", "b_proj"),  # Bailing V3
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"),  # Kimi K3
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"),  # GLM5-next
    ("q_proj", "k_proj", "v_proj", "output_gate_proj"),  # Beam
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),  # Kimi K3
    ("wk", "weights_proj"),  # GLM5-next's indexer
    ("wkv", "wgate"),  # DeepSeek-V4's compressor
    ("kv_proj", "gate_proj"),  # the same in transformers
    ("q_a_proj", "kv_proj"),  # its wq_a and wkv in transformers
    ("key_proj", "value_proj"),  # Qwen4-exp
    ("input_mix_weight_down", "block_inject_weight"),  # Qwen4-exp
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),  # Inkling
    ("gate_proj", "dense_h_to_4h"),  # GLM-4V
    ("fc1", "fc3"),  # dots.ocr
]
_JOINED_NAME = {part: joined for joined, parts in FUSED.items() for part in parts}
# Its input is not that of the keys and values.
_CROSS_QUERY = re.compile(r"\b(attn2|cross_?att\w+|encoder_attn)\.(.*\.)?(to_q|q_proj|wq|query)$")
_IN_EXPERTS = re.compile(r"(.*\bexperts)\.")


def served_as(layer: str, join_experts: bool = True) -> str:
    """The name of the server's module that holds `layer`. That is `layer` itself, unless it is joined to others."""
    in_experts = _IN_EXPERTS.match(layer)
    if in_experts and join_experts:
        return in_experts[1]
    parent, dot, own = layer.rpartition(".")
    if own not in _JOINED_NAME or _CROSS_QUERY.search(layer):
        return layer
    return parent + dot + _JOINED_NAME[own]


def group_names(layers: Iterable[str]) -> dict[str, str]:
    """For each layer, a name that it shares with all that a server may join it to, as an ignore list must allow."""
    # transformers moves f_a_proj into a module of its own.
    stored = {layer.replace("forget_gate.f_a_proj", "f_a_proj"): layer for layer in layers}
    groups = {name: served_as(name) for name in stored}
    parents = dict.fromkeys("".join(name.rpartition(".")[:2]) for name in stored)
    for parent, parts in product(parents, SOMETIMES_FUSED):
        members = [parent + part for part in parts]
        if all(member in groups for member in members):
            joined = {groups[member] for member in members}
            groups |= {name: groups[members[0]] for name, group in groups.items() if group in joined}
    return {layer: groups[name] for name, layer in stored.items()}


def fused_groups(layers: Iterable[str], join_experts: bool = True) -> list[list[str]]:
    """Sort layers into the groups that a server loads as one module.

    Args:
        layers: Module names, without `.weight`.
        join_experts: Whether the groups are an ignore list's: all the routed experts of a block are one, and so is
            `SOMETIMES_FUSED`. If not, each group is surely one GEMM, such as an expert's gate and up projections.

    Returns:
        Every name once, in groups that keep the given order. A layer that stands alone is a group of one.

    Examples:
        >>> from fewbits.specs.fused_layers import fused_groups
        >>> fused_groups(["mlp.gate_proj", "mlp.down_proj", "mlp.up_proj"])
        [['mlp.gate_proj', 'mlp.up_proj'], ['mlp.down_proj']]
    """
    names = group_names(layers) if join_experts else {layer: served_as(layer, False) for layer in layers}
    groups = defaultdict(list)
    for layer, name in names.items():
        groups[name].append(layer)
    return list(groups.values())
