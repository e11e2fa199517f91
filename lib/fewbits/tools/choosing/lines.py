"""Handing a list of unquantized layers over: in words, and as lines for `convert`, llm-compressor and ModelOpt."""

import re
from collections.abc import Collection, Iterator, Sequence

from ...models.layer_names import by_kind
from ...specs.deployments import DEPLOYMENTS
from ...specs.recipes import deployment_of
from .ranking import Ranking

_CONVERT = """\
import json
from pathlib import Path

import fewbits as fb

unquantized = json.loads(Path({file!r}).read_text())
fb.convert(model, {recipe!r}, skip=unquantized)
"""
_LLM_COMPRESSOR = """\
import json
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

unquantized = json.loads(Path({file!r}).read_text())
{before}recipe = QuantizationModifier(targets="Linear", scheme={scheme!r}, ignore=unquantized)
oneshot(model=model, recipe=recipe{calibration})
{after}"""
_BEFORE_EXPERTS = """\
experts = {patterns!r}  # every library names their layers in its own way
unquantized += experts
Path("quantized").mkdir()
"""
_AFTER_EXPERTS = """\
model.save_pretrained("quantized")

# The saved config names each expert's gate_proj, where vLLM may look for its w1. The patterns match both.
config = json.loads(Path("quantized/config.json").read_text())
config["quantization_config"]["ignore"] += experts
Path("quantized/config.json").write_text(json.dumps(config, indent=2))
"""
_MODELOPT = """\
import copy
import json
from pathlib import Path

import modelopt.torch.quantization as mtq

unquantized = json.loads(Path({file!r}).read_text())
{before}config = copy.deepcopy(mtq.{config})
config["quant_cfg"] += [{{"quantizer_name": f"{{name}}.*", "enable": False}} for name in unquantized]
mtq.quantize(model, config, lambda model: [model(**batch) for batch in calibration])
"""


def _kept_experts(ranking: Ranking, kept: Collection[str]) -> list[str]:
    """The modules whose experts are all kept."""
    rows = ranking.table.sort_index()
    rows = rows[rows.layer.isin(kept)]
    modules = (group for layer, group in zip(rows.layer, rows.group, strict=True) if layer.startswith(f"{group}."))
    return list(dict.fromkeys(modules))


def _pattern_of(experts: str) -> str:
    """All of a block's experts. transformers' `mlp.experts` may be a checkpoint's `block_sparse_moe.experts`."""
    in_block = re.fullmatch(r"(.*\d)\.\w+\.experts", experts)
    module = rf"{re.escape(in_block[1])}\.\w+\.experts" if in_block else re.escape(experts)
    return rf"re:{module}\."


def deployment_lines(ranking: Ranking, kept: Collection[str], file: str) -> dict[str, str]:
    """Python source for each tool that can give this model the ranking's format. It reads `kept` from the JSON `file`.

    The source expects a `model`, and where scales are calibrated, a DataLoader of keyword dicts named `calibration`.
    """
    lines = {"fewbits": _CONVERT.format(file=file, recipe=ranking.recipe.name)}
    deployment = deployment_of(ranking.recipe)
    if deployment is None:
        return lines
    experts = _kept_experts(ranking, kept)
    if not ranking.may_have_conv1d:
        before = "" if ranking.spared else 'unquantized += ["lm_head"]  # the file does not name the head: check this\n'
        if experts:
            before += _BEFORE_EXPERTS.format(patterns=list(map(_pattern_of, experts)))
        is_calibrated = deployment.inputs is not None and deployment.inputs.is_two_level
        lines["llm-compressor"] = _LLM_COMPRESSOR.format(
            file=file,
            before=before,
            scheme=deployment.llm_compressor,
            calibration=", dataset=calibration" if is_calibrated else "",
            after=_AFTER_EXPERTS if experts else "",
        )
    if deployment.modelopt:
        before = f"unquantized += {experts!r}  # it renames the experts' layers\n" if experts else ""
        lines["ModelOpt"] = _MODELOPT.format(file=file, before=before, config=deployment.modelopt)
    return lines


def cautions(ranking: Ranking) -> Iterator[str]:
    """Sentences on what stands between this model, in the ranking's format, and a server."""
    name = ranking.recipe.name
    deployment = deployment_of(ranking.recipe)
    if deployment is None:
        yield f"Neither llm-compressor nor ModelOpt has a preset for {name}. docs/recipes.md lists theirs."
        return
    length = deployment.weights.block[1]
    ragged = int((ranking.table.depth % length != 0).sum()) if length else 0
    if ragged:
        yield (
            f"The blocks of {name} do not divide the inputs in {ragged} of the layers. They are padded here, but a "
            "server may refuse them."
        )
    if ranking.may_have_conv1d:
        yield "No lines are saved for llm-compressor, which does not reach Conv1D layers like GPT-2's."
    if not deployment.modelopt:
        yield f"ModelOpt has no preset for {name}."
    if deployment.differences:
        yield f"On {name}: {deployment.differences}"


def as_served(name: str) -> str:
    """The scheme that a server makes of a checkpoint in this one. That is the same, unless it rounds it again."""
    deployment = deployment_of(name)
    again = (row.name for row in DEPLOYMENTS.values() if deployment and row.stored == deployment.weights)
    return next(again, name)


def in_words(ranking: Ranking, kept: Collection[str]) -> str:
    """A list by the kinds of its groups, such as `mlp.down_proj in blocks 2, 11; self_attn.qkv_proj in block 0`."""
    rows = ranking.table.sort_index()
    groups = rows[rows.layer.isin(kept)].drop_duplicates("group")
    blocks_by_kind: dict[str, list[str]] = {}
    for group, block in zip(groups.group, groups.block, strict=True):
        blocks = blocks_by_kind.setdefault(group.removeprefix(f"{block}."), [])
        if group != block:
            blocks.append(block.rpartition(".")[2])
    phrases = [
        f"{kind} in block{'s' * (len(blocks) > 1)} {', '.join(blocks)}" if blocks else kind
        for kind, blocks in blocks_by_kind.items()
    ]
    return "; ".join([*phrases, *by_kind(ranking.spared)]) or "none"


def file_names(recipes: Sequence[str]) -> dict[str, str]:
    """For each recipe, the name of its list's file, without the suffix. No two are the same."""
    names: dict[str, str] = {}
    for recipe in recipes:
        name = "keep_" + re.sub(r"[^\w-]+", "_", recipe)[:100]
        names[recipe] = f"{name}_{len(names)}" if name in names.values() else name
    return names
