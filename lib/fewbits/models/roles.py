"""Which weights count: the one rule that tells embeddings, output heads and routers from a model's other matrices.

It reads only the names and shapes of parameters, so it serves a live model and the headers of a file alike.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

HEAD = "output head"
ROUTER = "router"
EMBEDDING = "embedding"
BIAS = "bias"  # such as those of stacked experts, which have two axes

Shapes = Mapping[str, Sequence[int]]

_EMBEDDING = re.compile(r"embed|embs?(_|$)|^(wte|wpe|shared|relative_attention_bias)$")
_ROUTER = re.compile(r"gate$|gating|router")
_HEADS = {"lm_head", "embed_out"}
_HEADS_IF_VOCABULARY = {"decoder", "head", "output", "output_layer"}  # other layers have these names too
# Under any wrapper, but not inside one of a model's numbered blocks.
_TASK_HEAD = re.compile(r"(\d+\.)*([^.\d][^.]*\.)*(classifier|score|qa_outputs|head)(\.|$)")


def is_router_name(part: str) -> bool:
    """Whether one dotted part of a name is what a router would be called, if it stood beside experts."""
    return bool(_ROUTER.search(part))


def is_task_head(name: str) -> bool:
    """Whether a layer is named like the head of a classifier or a reward model, or is part of one."""
    return bool(_TASK_HEAD.match(name))


def _own_name(key: str) -> str:
    """The last part of a name that says something: `embed_tokens` of `model.embed_tokens.0.weight`."""
    telling = [part for part in key.split(".") if part != "weight" and not part.isdigit()]
    return telling[-1] if telling else ""


def _blocks(shapes: Shapes) -> dict[str, dict[str, Sequence[int]]]:
    """Each module that has a child named like a router, with the shapes of all else in it, by their names within it."""
    splits = []
    for key in shapes:
        parts = key.split(".")
        splits += [(".".join(parts[:depth]), parts[depth:], key) for depth in range(len(parts))]
    candidates = {block for block, within, _ in splits if is_router_name(within[0])}
    blocks: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
    for block, within, key in splits:
        if block in candidates and not is_router_name(within[0]):
            blocks[block][".".join(within)] = shapes[key]
    return blocks


def _member_counts(shapes: Shapes) -> set[int]:
    """How many members each stack or numbered list among these weights has."""
    lists = defaultdict(set)
    for name in shapes:
        if numbered := re.match(r"(\w+)\.(\d+)\.", name):
            lists[numbered[1]].add(numbered[2])
    return {len(numbers) for numbers in lists.values()} | {shape[0] for shape in shapes.values() if len(shape) == 3}


def _routes(shape: Sequence[int], beside: Shapes) -> bool:
    """Whether a matrix that is named like a router chooses among these weights. A SwiGLU's `gate` does not."""
    has_output_for_each = 1 < min(shape) < max(shape) and min(shape) in _member_counts(beside)
    experts = [each for name, each in beside.items() if "experts" in name.partition(".")[0]]
    is_unlike_an_expert = bool(experts) and all(sorted(each[-2:]) != sorted(shape) for each in experts)
    return has_output_for_each or is_unlike_an_expert


def _is_router(key: str, shape: Sequence[int], blocks: Mapping[str, Shapes]) -> bool:
    parts = key.split(".")
    parents = [".".join(parts[:depth]) for depth, part in enumerate(parts) if is_router_name(part)]
    return len(shape) == 2 and any(_routes(shape, blocks.get(parent, {})) for parent in parents)


def roles_of(shapes: Shapes) -> dict[str, str]:
    """The parameters that do not count as linear layers, each with `EMBEDDING`, `HEAD`, `ROUTER` or `BIAS`.

    Args:
        shapes: The shape of every parameter, by its name in the `state_dict`. Those of one axis are passed over.
    """
    roles = {key: BIAS for key, shape in shapes.items() if len(shape) >= 2 and key.endswith("bias")}
    matrices = {key: shape for key, shape in shapes.items() if len(shape) >= 2 and key not in roles}
    embeddings = {key for key in matrices if _EMBEDDING.search(_own_name(key))}
    vocabularies = {matrices[key][0] for key in embeddings}
    blocks = _blocks(matrices)
    for key, shape in matrices.items():
        is_named_head = not _HEADS.isdisjoint(key.split("."))
        is_in_block = re.search(r"\.\d+\.", key)
        scores_vocabulary = _own_name(key) in _HEADS_IF_VOCABULARY and shape[0] in vocabularies and not is_in_block
        if is_named_head or scores_vocabulary:
            roles[key] = HEAD
        elif key in embeddings:
            roles[key] = EMBEDDING
        elif _is_router(key, shape, blocks):
            roles[key] = ROUTER
    return roles
