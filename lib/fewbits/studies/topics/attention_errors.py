"""The error of attention recipes on synthetic, traced or captured tensors: quantization's, and the accumulator's."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...files.captured_attention import Attention
from ...models.attention_layers import AttentionCall, attention_layers, observing_calls
from ...ops.attention.attention import attention
from ...ops.attention.masks import visible
from ...specs.attention_recipes import AttentionRecipe, get_attention_recipe
from ...tools.capture.attention import attention_of
from ..jobs import Pool, job_key
from ..models.language_model import Source, resident_network
from ..models.studied_model import evenly_spaced
from ..synthetic import generator

REAL_QUERIES = 128  # a whole tile, as smoothing Q needs
DRIFT_BONUS = 2.0
ERRORS = ["quantization", "accumulator", "total"]

Row = dict[str, Any]
Recipes = Mapping[str, str | AttentionRecipe]


def _weights(scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """The softmax of one head's scores under its mask. A query that sees no key has weights of zero."""
    if mask is None:
        return scores.softmax(-1)
    seen = visible(mask)
    if mask.is_floating_point():
        scores = scores + mask
    return scores.masked_fill_(~seen, -math.inf).softmax(-1).masked_fill_(~seen, 0)


def _true_heads(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, list[Row]]:
    """Attention in float64, and for each head its effective keys and the mean of its V, in deviations."""
    group = len(q) // len(k)
    results = []
    traits = []
    for head, queries in enumerate(q):
        keys = k[head // group]
        values = v[head // group]
        head_mask = None if mask is None else mask[head % len(mask)]
        p = _weights(queries.double() @ keys.double().T * scale, head_mask)
        results.append(p @ values.double())

        concentration = p.square().sum(-1)
        effective_keys = (1 / concentration[concentration > 0]).mean()
        mean = values.mean(0)
        v_mean = (mean.square().mean() / (values - mean).square().mean()).sqrt()
        traits.append({"effective_keys": effective_keys.item(), "v_mean": v_mean.item()})
    return torch.stack(results), traits


def _errors(case: Attention, mask: torch.Tensor | None, recipes: Sequence[AttentionRecipe]) -> Iterator[Row]:
    """For each recipe and head of one sequence: the norms of the true result and of the `ERRORS`, and its traits.

    `mask` is `[heads or 1, queries, keys]`, and stands for all of the case's own.
    """
    q, k, v = (x[0] for x in (case.q, case.k, case.v))
    scale = q.shape[-1] ** -0.5 if case.scale is None else case.scale
    truth, traits = _true_heads(q, k, v, mask, scale)
    exactly_summed: dict[AttentionRecipe, torch.Tensor] = {}  # many recipes differ only in their sums
    for number, recipe in enumerate(recipes):
        baseline = replace(recipe.with_exact_sums(), name="")
        if baseline not in exactly_summed:
            exactly_summed[baseline] = attention(q, k, v, baseline, mask, scale=scale)
        exact = exactly_summed[baseline]
        out = attention(q, k, v, recipe, mask, scale=scale)
        parts = torch.stack([truth, exact - truth, (out - exact).double(), out - truth])
        for head, norms in enumerate(parts.norm(dim=(2, 3)).T.tolist()):
            sizes = dict(zip(["size", *ERRORS], norms, strict=True))
            yield {"recipe": number, "keys": k.shape[1], "sample": case.name, "head": head, **traits[head], **sizes}


def _by_length(
    case: Attention, lengths: Sequence[int], recipes: Sequence[AttentionRecipe], swept: int
) -> Iterator[Row]:
    """The first sequence's last queries; and for the first `swept` recipes, those that end each shorter length."""
    queries = case.q.shape[2]
    keys = case.k.shape[2]
    is_causal = case.is_causal
    if is_causal is None:
        is_causal = case.mask is None and queries == keys
    if is_causal and queries > keys:
        raise ValueError(f"{case.name} is causal, but has more queries than keys. Save its keys whole.")
    # Only then is the start of the sequence what a shorter text would have given.
    shorter = [length for length in lengths if length < keys] if is_causal and queries == keys else []
    for length in [*shorter, keys]:
        end = queries - (keys - length)
        last_queries = slice(max(0, end - REAL_QUERIES), end)
        mask = case.attn_mask(last_queries, slice(length))
        part = replace(case, q=case.q[:1, :, last_queries], k=case.k[:1, :, :length], v=case.v[:1, :, :length])
        yield from _errors(part, None if mask is None else mask[0], recipes if length == keys else recipes[:swept])


@dataclass(frozen=True)
class Synthetic:
    """Independent Gaussian heads. Scores have the deviation `spread`; V has deviation 1, and the mean `v_mean`.

    With `strong_first`, the first key holds about half the weight. With `drift`, V's mean is negated in the earlier
    half of the keys, and the later half's scores are raised by 2.
    """

    keys: int
    heads: int
    queries: int
    channels: int
    seed: int
    spread: float = 1.0
    v_mean: float = 1.0
    strong_first: bool = False
    drift: bool = False

    def rows(self, recipes: Sequence[AttentionRecipe]) -> Iterator[Row]:
        source = generator("attention", self.keys, self.seed)
        shapes = [(1, self.heads, tokens, self.channels) for tokens in (self.queries, self.keys, self.keys)]
        q, k, v = (torch.randn(shape, generator=source) for shape in shapes)
        q *= self.spread
        v += self.v_mean
        if self.strong_first or self.drift:  # the first channel of K becomes a bonus on its score
            q[..., 0] = self.channels**0.5
            k[..., 0] = 0
        if self.strong_first:
            k[:, :, 0] = 0
            k[:, :, 0, 0] = math.log(self.keys) + self.spread**2 / 2
        if self.drift:
            half = self.keys // 2
            k[:, :, half:, 0] = DRIFT_BONUS
            v[:, :, :half] -= 2 * self.v_mean
        for row in _errors(Attention("", q, k, v, None, False), None, recipes):
            yield row | {"sample": f"head {row['head']}"}


@dataclass(frozen=True)
class Traced:
    """What `layers` evenly spaced layers of a model see on one text, at its end and at each of the shorter `lengths`.

    Only the first `swept` recipes are measured at those. `window` is the model's sliding window, if the text is
    longer. The layers themselves apply it; here it keeps the job apart from any that was stored without windows.
    """

    source: Source
    ids: tuple[int, ...]
    layers: int
    lengths: tuple[int, ...]
    swept: int
    window: int | None = None

    def rows(self, recipes: Sequence[AttentionRecipe]) -> list[Row]:
        network = resident_network(self.source)
        rows: list[Row] = []
        chosen = evenly_spaced(list(attention_layers(network)), self.layers)
        if not chosen:
            raise ValueError("No layer of this model uses transformers' attention interface. Choose another model.")

        def measure(name: str, call: AttentionCall) -> None:
            if name in chosen:
                rows.extend(_by_length(attention_of(name, call), self.lengths, recipes, self.swept))

        with observing_calls(network, measure), torch.no_grad():
            network.base_model(torch.tensor([self.ids]), use_cache=False)
        return rows


def window_within(folder: Path | None, length: int) -> int | None:
    """The sliding window of the model in `folder`, if it has one that is shorter than `length`."""
    if folder is None:
        return None
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    window = getattr(config, "sliding_window", None)
    return window if isinstance(window, int) and 0 < window < length else None


def _job(_: bytes, tensors: Synthetic | Traced, recipes: list[AttentionRecipe]) -> bytes:
    return json.dumps(list(tensors.rows(recipes))).encode()


def _named(rows: list[Row], recipes: Recipes) -> pd.DataFrame:
    return pd.DataFrame(row | {"recipe": list(recipes)[row["recipe"]]} for row in rows)


def measure_all(cases: Sequence[tuple[str, Synthetic | Traced, Recipes]], pool: Pool) -> pd.DataFrame:
    """A row for each (case, tensors, recipes), recipe, length and head. Each case is a stored job."""
    jobs = [(tensors, list(map(get_attention_recipe, recipes.values()))) for _, tensors, recipes in cases]
    keys = [job_key("attention", *job) for job in jobs]
    stored = pool.run(_job, b"", dict(zip(keys, jobs, strict=True)))
    frames = [
        _named(json.loads(stored[key]), recipes).assign(case=case)
        for key, (case, _, recipes) in zip(keys, cases, strict=True)
    ]
    return pd.concat(frames, ignore_index=True)


def measure_captured(layers: Iterator[Attention], lengths: Sequence[int], recipes: Recipes, swept: int) -> pd.DataFrame:
    """The same rows for a user's own layers, in this process: a worker may not have the file."""
    parsed = list(map(get_attention_recipe, recipes.values()))
    return _named([row for layer in layers for row in _by_length(layer, lengths, parsed, swept)], recipes)


def relative(rows: pd.DataFrame, *apart: str) -> pd.DataFrame:
    """The `ERRORS` over the size of the true result, with a sample's heads together unless "head" is kept `apart`."""
    by = ["case", "recipe", "keys", "sample", *apart]
    squares = rows.assign(**{column: rows[column].fillna(math.inf) ** 2 for column in ["size", *ERRORS]})
    groups = squares.groupby(by, sort=False)
    errors = np.sqrt(groups[ERRORS].sum().div(groups["size"].sum(), axis=0))
    return errors.join(groups[["effective_keys", "v_mean"]].median()).reset_index()
