"""The few lines of Python that give a list of kept layers to `convert`, llm-compressor and ModelOpt."""

import re
from collections.abc import Collection

from ...specs.recipes import deployment_of
from .ranking import Ranking

_CONVERT = """\
import json
from pathlib import Path

import fewbits as fb

keep = json.loads(Path({file!r}).read_text())
fb.convert(model, {recipe!r}, also_skip=keep)
"""
_LLM_COMPRESSOR = """\
import json
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

keep = json.loads(Path({file!r}).read_text())
{more}recipe = QuantizationModifier(targets="Linear", scheme={scheme!r}, ignore=keep)
oneshot(model=model, recipe=recipe{calibration})
"""
_MODELOPT = """\
import copy
import json
from pathlib import Path

import modelopt.torch.quantization as mtq

keep = json.loads(Path({file!r}).read_text())
{more}config = copy.deepcopy(mtq.{config})
config["quant_cfg"] += [{{"quantizer_name": f"{{name}}.*", "enable": False}} for name in keep]
mtq.quantize(model, config, lambda model: [model(**batch) for batch in calibration])
"""


def _kept_experts(ranking: Ranking, kept: Collection[str]) -> list[str]:
    """The modules whose experts are all kept. Each library names the layers inside them in its own way."""
    rows = ranking.table.sort_index()
    rows = rows[rows.layer.isin(kept)]
    modules = (group for layer, group in zip(rows.layer, rows.group, strict=True) if layer.startswith(f"{group}."))
    return list(dict.fromkeys(modules))


def _adding(names: list[str], why: str) -> str:
    return f"keep += {names!r}  # {why}\n" if names else ""


def deployment_lines(ranking: Ranking, kept: Collection[str], file: str) -> dict[str, str]:
    """Python source for each tool that has the ranking's format. It reads `kept` from the JSON `file`.

    The source expects a `model`, and where scales are calibrated, a DataLoader of keyword dicts named `calibration`.
    """
    lines = {"fewbits": _CONVERT.format(file=file, recipe=ranking.recipe.name)}
    deployment = deployment_of(ranking.recipe)
    if deployment is None:
        return lines
    experts = _kept_experts(ranking, kept)
    patterns = _adding([f"re:{re.escape(module)}\\." for module in experts], "it renames the experts' layers")
    if not ranking.spared:
        patterns += _adding(["lm_head"], "the file does not name the output head: check this name")
    is_calibrated = deployment.inputs is not None and deployment.inputs.is_two_level
    lines["llm-compressor"] = _LLM_COMPRESSOR.format(
        file=file,
        more=patterns,
        scheme=deployment.llm_compressor,
        calibration=", dataset=calibration" if is_calibrated else "",
    )
    if deployment.modelopt:
        more = _adding(experts, "it renames the experts' layers")
        lines["ModelOpt"] = _MODELOPT.format(file=file, more=more, config=deployment.modelopt)
    return lines
