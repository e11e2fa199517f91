"""What `convert` did to each of a model's weights."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ..base.display import html_table
from ..specs.recipes import GEMMS, Recipe, Treatment
from .attention_layers import converted_attention
from .experts import separate_experts
from .layer_names import NUMBER, kind_of
from .quantized_forward import conversion_of
from .roles import EMBEDDING
from .survey import Matrix, survey

UNCALLED = "the model has run without calling it"
_HEADER = ("layer", "count", "weights", "recipe, or why none")


@dataclass(frozen=True)
class Row:
    """A matrix or a converted attention, with the name of its `recipe`, or else the `reason` that it has none.

    A row has both if the layer's `forward` was replaced after the conversion, so that the recipe is in doubt.
    `gemms` says which of a layer's GEMMs the recipe quantizes, and under which scale rule.
    """

    layer: str
    weights: int
    recipe: str | None
    reason: str | None
    gemms: str | None = None


def _status(row: Row) -> str:
    if row.recipe is None:
        return f"none: {row.reason}"
    return f"{row.recipe}, {row.reason}" if row.reason else row.recipe


def _ranges(numbers: Iterable[str]) -> str:
    """Such as `[0-3,7]`, or a lone number."""
    present = set(map(int, numbers))
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    ranges = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    text = ",".join(ranges)
    return f"[{text}]" if len(present) > 1 else text


def _one_name(names: list[str]) -> str:
    """For names that differ only in their numbers, such as `layers.[0-3].mlp`."""
    numbers_by_place = zip(*map(NUMBER.findall, names), strict=True)
    ranges = map(_ranges, numbers_by_place)
    return NUMBER.sub(lambda _: next(ranges), names[0])


@dataclass(frozen=True, repr=False)
class Coverage:
    """Shown, rows that differ only in their numbers share a line. `pandas.DataFrame(table.rows)` has them all."""

    rows: list[Row]

    @property
    def share(self) -> float:
        """Of the weights in matrices other than embeddings, the share that has a recipe."""
        total = sum(row.weights for row in self.rows if row.reason != EMBEDDING)
        return sum(row.weights for row in self.rows if row.recipe) / max(total, 1)

    def _title(self) -> str:
        share = f"{self.share:.1%}"
        if share == "100.0%":
            share = "100%" if self.share == 1 else "Over 99.9%"
        return f"{share} of the weights have a recipe, not counting embeddings."

    def _legend(self) -> list[str]:
        return list(dict.fromkeys(f"{row.recipe} quantizes {row.gemms}." for row in self.rows if row.gemms))

    def _lines(self) -> list[tuple[str, ...]]:
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((kind_of(row.layer), _status(row)), []).append(row)
        return [
            (_one_name([row.layer for row in rows]), str(len(rows)), f"{sum(row.weights for row in rows):,}", status)
            for (_, status), rows in groups.items()
        ]

    def __repr__(self) -> str:
        lines = [_HEADER, *self._lines()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = [
            f"{layer:{widths[0]}}  {count:>{widths[1]}}  {weights:>{widths[2]}}  {status}"
            for layer, count, weights, status in lines
        ]
        return "\n".join([self._title(), *table, *self._legend()])

    def _repr_html_(self) -> str:
        return html_table(" ".join([self._title(), *self._legend()]), self._lines(), _HEADER)


def _scaling(operand: Treatment) -> str:
    """How a quantized operand gets its scales."""
    if operand.scheme is None:
        return "no scales"
    if operand.blocks is None:
        return "your function"
    if operand.blocks.scale_rule:
        return f"scale rule {operand.blocks.scale_rule.name}"
    return "exact scales" if operand.scale is None else "a static scale"


def _quantized_gemms(recipe: Recipe) -> str:
    """Such as `fprop (scale rule four-over-six); dgrad, wgrad (scale rule nearest)`."""
    by_scaling: dict[str, list[str]] = {}
    for gemm, names in GEMMS.items():
        operands = [getattr(recipe, name) for name in names]
        scalings = dict.fromkeys(_scaling(each) for each in operands if each.scheme or each.format)
        if scalings:
            by_scaling.setdefault(" and ".join(scalings), []).append(gemm)
    text = "; ".join(f"{', '.join(gemms)} ({scaling})" for scaling, gemms in by_scaling.items())
    if list(by_scaling.values()) == [["fprop"]]:
        return f"{text}, and neither gradient"
    return text or "no operand"


def _uncalled(matrices: list[Matrix]) -> set[Matrix]:
    """Converted layers of a kind that was never called, though others were. An idle expert's kind has been."""
    conversions = {each: conversion for each in matrices if (conversion := conversion_of(each.owner))}
    called = {kind_of(each.name) for each, conversion in conversions.items() if conversion.was_called}
    return {each for each in conversions if called and kind_of(each.name) not in called}


def _row(matrix: Matrix, otherwise: str) -> Row:
    if matrix.recipe is None:
        return Row(matrix.name, matrix.size, None, matrix.role or matrix.obstacle or otherwise)
    doubt = "if the forward that was set later still calls it" if matrix.obstacle else None
    return Row(matrix.name, matrix.size, matrix.recipe.name, doubt, _quantized_gemms(matrix.recipe))


def coverage(model: nn.Module) -> Coverage:
    """Each linear layer, expert and other matrix of a model, with its recipe or the reason that it has none.

    A layer that the model bypasses has none. That is read from the code of the module that holds it, and once the
    model has run, also from which kinds of layer were called.

    Args:
        model: Any `nn.Module`, converted or not.

    Returns:
        A table to print. Its `rows` suit `pandas.DataFrame`, and its `share` is that of the weights with a recipe,
        not counting embeddings.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
        >>> fb.coverage(fb.convert(model, "mxfp8", skip="3"))
        75.0% of the weights have a recipe, not counting embeddings.
        layer  count  weights  recipe, or why none
        [0-2]      3    3,072  mxfp8
        3          1    1,024  none: skipped
        mxfp8 quantizes fprop, dgrad, wgrad (scale rule ceil).
    """
    with separate_experts(model):
        matrices = survey(model)
    otherwise = "skipped" if any(each.recipe for each in matrices) else "not converted"
    uncalled = _uncalled(matrices)
    rows = [
        Row(each.name, each.size, None, UNCALLED) if each in uncalled else _row(each, otherwise) for each in matrices
    ]
    rows += [Row(name, 0, recipe.name, None) for name, recipe in converted_attention(model).items()]
    return Coverage(rows)
