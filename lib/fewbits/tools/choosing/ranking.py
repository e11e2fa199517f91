"""Which layers suffer most under a recipe, and which of them to leave in 16 bits."""

import math
import numbers
import os
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from torch import nn

from ...base.checks import is_whole
from ...base.integers import ceil_div
from ...models.layer_names import by_kind, kind_of
from ...ops.linear import checked_recipe
from ...ops.matmul import check_seed
from ...specs.fused_layers import group_names
from ...specs.recipes import Recipe, deployment_of
from .passes import Batch, Visited, visit_file, visit_model
from .scores import GRADIENT_COLUMNS, STRETCHES, Tally, Totals

KEPT_BITS = 16
GROUPINGS = ("group", "kind", "block")
_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")  # a name, up to its first part that is a number


@dataclass(frozen=True, eq=False)
class Ranking:
    """What `rank_layers` found for one recipe.

    Attributes:
        recipe: The recipe that was scored.
        table: A row for each `layer`, worst first. `score` estimates the KL, in nats a token, that quantizing it alone
            would add, and `share` is its part of all the scores. From a file, a score carries the square of the
            step's loss scale, so read only the shares. `group` is the module that a server joins the layer into,
            `kind` the pattern of such groups, and `block` its block. Then come its `weights`, its `depth` (K), its
            `bits` for each weight with scales, and the `tokens` that reached it. A training recipe adds `dgrad_bias`,
            `dgrad_noise`, `wgrad_bias` and `wgrad_noise`, as shares of each gradient's norm. The index is the
            layer's place in the model.
        spared: The linear layers that are not ranked, and in every list: the head, routers, and any out of reach.
        tokens: How many tokens the scores are a mean over.
        stretches: Each layer's score again, from each of eight separate stretches of the tokens.
        may_have_conv1d: Whether a ranked layer is transformers' `Conv1D`, or in a file is named like one.
    """

    recipe: Recipe
    table: pd.DataFrame
    spared: list[str]
    tokens: int
    stretches: pd.DataFrame = field(repr=False)
    may_have_conv1d: bool = field(default=False, repr=False)

    def keep(self, budget: float, by: str = "group") -> list[str]:
        """The layers to leave unquantized, in 16 bits.

        Groups are taken in the order of their score for each weight, and one that no longer fits is passed over.

        Args:
            budget: The largest share of the ranked layers' weights to keep, from 0 to 1.
            by: What is kept or quantized as one: a server's `group`, every group of a `kind`, or a whole `block`.

        Returns:
            Exact names in the model's order, then `spared`: for `convert`'s `skip`, or an ignore list.
        """
        if isinstance(budget, bool) or not (isinstance(budget, numbers.Real) and 0 <= budget <= 1):
            raise ValueError(f"budget is a share of the weights from 0 to 1, like 0.05, not {budget!r}.")
        room = round(budget * self.table.weights.sum(), 3)  # so that 0.3 of 10 weights is 3
        chosen = []
        for name, weights in self.groups(by).weights.items():
            if weights <= room:
                chosen.append(name)
                room -= weights
        return self._members(by, chosen)

    def groups(self, by: str = "group") -> pd.DataFrame:
        """The `score` and `weights` of each group, kind or block, with the highest score for each weight first."""
        if by not in GROUPINGS:
            raise ValueError(f"by must be one of {', '.join(GROUPINGS)}, not {by!r}.")
        totals = self.table.groupby(by, sort=False)[["score", "weights"]].sum()
        order = (totals.score / totals.weights).sort_values(ascending=False, kind="stable")
        return totals.loc[order.index]

    def last_blocks(self, share: float = 0.15) -> list[str]:
        """The usual rule's list: every layer in the last `share` of the blocks, rounded up to a whole block."""
        blocks = [block for block in self.table.sort_index().block.unique() if _BLOCK.fullmatch(block)]
        count = math.ceil(round(share * len(blocks), 6))
        return self._members("block", blocks[len(blocks) - count :])

    def kept_share(self, kept: Collection[str]) -> float:
        """The share of the ranked layers' weights that a list keeps."""
        return float(self.table.weights[self.table.layer.isin(kept)].sum() / self.table.weights.sum())

    def bits(self, kept: Collection[str]) -> float:
        """The mean bits for each weight of the ranked layers, scales included, with a list kept in 16 bits."""
        bits = self.table.bits.mask(self.table.layer.isin(kept), KEPT_BITS)
        return float((bits * self.table.weights).sum(skipna=False) / self.table.weights.sum())

    def predicted(self, kept: Collection[str]) -> pd.Series:
        """The scores of the layers that a list leaves quantized, added up, for each stretch of the tokens."""
        return self.stretches[~self.stretches.index.isin(kept)].sum()

    def _members(self, by: str, chosen: list) -> list[str]:
        layers = self.table.sort_index()
        return [*layers.layer[layers[by].isin(chosen)], *self.spared]

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False, max_rows=20)


def _blocks_in(shape: tuple[int, ...], block: tuple[int | None, int | None]) -> int:
    return math.prod(ceil_div(length, side or length) for length, side in zip(shape, block, strict=True))


def weight_bits(recipe: Recipe, shape: tuple[int, ...]) -> float:
    """The bits that each value of a weight takes, with its part of the scales. An unquantized one takes 16."""
    if recipe.fprop_w.scheme is None:
        return recipe.fprop_w.format.bits if recipe.fprop_w.format else KEPT_BITS
    scheme = recipe.fprop_w.blocks
    if scheme is None:
        return math.nan  # a user's function does not say
    widest_scale = KEPT_BITS if deployment_of(recipe) else 32  # a checkpoint stores scales in the model's own type
    scale_bits = min(scheme.scale.bits, widest_scale) * _blocks_in(shape, scheme.block)
    if scheme.is_two_level:
        scale_bits += 32 * _blocks_in(shape, scheme.outer_block)
    return scheme.element.bits + scale_bits / math.prod(shape)


def _describe(group: str, shape: tuple[int, ...], recipe: Recipe) -> dict[str, object]:
    block = _BLOCK.match(group)
    return {
        "group": group,
        "kind": kind_of(group),
        "block": block[0] if block else group,
        "weights": math.prod(shape),
        "depth": shape[1],
        "bits": weight_bits(recipe, shape),
    }


def _ranking(recipe: Recipe, totals: dict[str, Totals], visited: Visited, with_gradients: bool) -> Ranking:
    groups = group_names(visited.shapes)
    rows = []
    for name, shape in visited.shapes.items():
        own = totals[name]
        row = {"layer": name, "score": own.scores.sum() / visited.tokens}
        row |= _describe(groups[name], shape, recipe) | {"tokens": own.tokens}
        if with_gradients:
            row |= {column: own.gradient_error(column) for column in GRADIENT_COLUMNS}
        rows.append(row)
    table = pd.DataFrame(rows).sort_values("score", ascending=False, kind="stable")
    table.insert(2, "share", table.score / (table.score.sum() or 1))
    stretches = pd.DataFrame({name: totals[name].scores for name in visited.shapes}).T * STRETCHES / visited.tokens
    return Ranking(recipe, table, visited.spared, visited.tokens, stretches, visited.may_have_conv1d)


def rank_for_each(
    model: nn.Module | str | Path,
    recipes: Sequence[str | Recipe],
    batches: Iterable[Batch] | Batch | None = None,
    *,
    draws: int = 4,
    seed: int = 0,
) -> list[Ranking]:
    """`rank_layers` for several recipes, which share one forward and backward pass."""
    resolved = [checked_recipe(recipe) for recipe in recipes]
    check_seed(seed)
    if not (is_whole(draws) and (draws == 0 or draws >= 2)):
        raise ValueError(f"draws must be at least 2, or 0 to leave the gradients out, not {draws!r}.")
    tally = Tally(resolved, draws, seed)
    if isinstance(model, nn.Module):
        if batches is None:
            raise ValueError("A model needs batches: tensors of token ids, or dicts of its arguments.")
        visited = visit_model(model, batches, seed, tally)
    elif isinstance(model, str | os.PathLike):
        if batches is not None:
            raise ValueError("A captured file has its own tokens. Leave batches out, or give a loaded model.")
        visited = visit_file(model, tally)
    else:
        raise TypeError(f"model must be a torch.nn.Module or the path of captured tensors, not {type(model).__name__}.")

    idle = [name for name in visited.shapes if not any(totals[name].tokens for totals in tally.totals)]
    if resolved and len(idle) == len(visited.shapes):
        raise ValueError("Every layer's dy is zero, so none can be ranked. Give a step whose loss has a gradient.")
    for notice in visited.notices:
        warnings.warn(notice, stacklevel=3)
    if idle:
        names = ", ".join(by_kind(idle))
        warnings.warn(f"These layers got no token with a gradient, so they score 0 untested: {names}.", stacklevel=3)
    return [
        _ranking(recipe, totals, visited, tally.measures_gradients(recipe))
        for recipe, totals in zip(resolved, tally.totals, strict=True)
    ]


def rank_layers(
    model: nn.Module | str | Path,
    recipe: str | Recipe,
    batches: Iterable[Batch] | Batch | None = None,
    *,
    draws: int = 4,
    seed: int = 0,
) -> Ranking:
    """Score every linear layer by what quantizing it would cost, from one forward and backward pass.

    With Δy the change that the recipe makes in a layer's output, and dy the loss's gradient there, the score is the
    mean over tokens of (dy · Δy)² / 2. The idea of scoring layers by their output's gradient is that of NVIDIA
    ModelOpt's AutoQuantize.

    Args:
        model: A causal language model on any device, which is left as it was. Or the path of a file that `capture`
            wrote.
        recipe: A deployment scheme like `nvfp4`, a training recipe, or anything else that `convert` takes for one.
        batches: For a model: tensors of token ids, `[sequences, tokens]`, or dicts of its keyword arguments. A dict's
            `labels` are shifted as transformers shifts them. Without any, labels are drawn from the model's own
            predictions. Memory does not grow with the number of batches.
        draws: For a training recipe, how often each gradient is computed to tell its bias from its noise. Each draw
            takes a few forward passes' time, and 0 leaves the gradients out.
        seed: Of the drawn labels, and of the recipe's random numbers.

    Returns:
        A `Ranking`. Its `table` has a row for each layer, worst first, and `keep(budget)` lists those to keep.

    Examples:
        >>> import torch, transformers
        >>> import fewbits as fb
        >>> config = transformers.LlamaConfig(
        ...     vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
        ... )
        >>> model = transformers.LlamaForCausalLM(config)
        >>> ranking = fb.rank_layers(model, "nvfp4", [torch.randint(64, (4, 32))])
        >>> len(ranking.table), ranking.keep(0)
        (14, ['lm_head'])
        >>> model = fb.convert(model, "nvfp4", skip=ranking.keep(0.15))
    """
    return rank_for_each(model, [recipe], batches, draws=draws, seed=seed)[0]
