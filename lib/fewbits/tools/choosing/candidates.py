"""Trying lists of kept layers under each format, and telling which choice is best."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from ...specs.attention_recipes import get_attention_recipe
from ...specs.recipes import deployment_of
from ...studies.contrasts import contrasts
from ...studies.models import language_model
from ...studies.models.inference import batches_of
from ...studies.models.scoring import Scorer
from ...studies.models.studied_model import StudiedModel
from .ranking import Ranking, rank_for_each

BY_SCORE = "by score"
LAST_BLOCKS = "the last blocks"
UNQUANTIZED = "16 bits"
MOST_TOKENS = 2**20  # that the notebook takes
MOST_GRADIENT_TOKENS = 4096  # whose x and dy it holds at once

Rankings = Mapping[str, Ranking]


def _ranked(studied: StudiedModel, recipes: Sequence[str], source: Any, batches: Any) -> dict[str, Ranking]:
    """Warnings become the report's notices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rankings = rank_for_each(source, recipes, batches, draws=0, seed=studied.seed)
    studied.notices += [str(each.message) for each in caught if each.category is UserWarning]
    return dict(zip(recipes, rankings, strict=True))


def rank_model(scorer: Scorer, recipes: Sequence[str], sequences: torch.Tensor) -> dict[str, Ranking]:
    """Each recipe's ranking of the scorer's model, by its forward pass."""
    network, _ = language_model.load(scorer.source)
    batches = [{"input_ids": ids, "use_cache": False} for ids in batches_of(sequences)]
    return _ranked(scorer.studied, recipes, network, batches)


def rank_tensors(studied: StudiedModel, recipes: Sequence[str]) -> dict[str, Ranking]:
    """Each recipe's ranking of the layers in a captured file, by its forward pass."""
    assert studied.captured
    return _ranked(studied, recipes, studied.captured.file, None)


def ragged_layers(ranking: Ranking) -> int:
    """How many layers of a deployment scheme have a K that its blocks do not divide. We pad those; servers may not."""
    deployment = deployment_of(ranking.recipe)
    length = deployment.weights.block[1] if deployment else None
    return int((ranking.table.depth % length != 0).sum()) if length else 0


def candidates(rankings: Rankings, budgets: Sequence[float], with_usual_rule: Sequence[str]) -> pd.DataFrame:
    """A row for each format and list: one for each budget, and for some the usual rule's. `arm` names the row."""
    rows = []
    for name, ranking in rankings.items():
        lists = [(BY_SCORE, budget, ranking.keep(budget)) for budget in sorted(set(budgets))]
        if name in with_usual_rule:
            lists.append((LAST_BLOCKS, math.nan, ranking.last_blocks()))
        for rule, budget, kept in lists:
            row = {"arm": f"{name}, {rule}, {budget}", "format": name, "rule": rule, "budget": budget}
            rows.append(row | {"share": ranking.kept_share(kept), "bits": ranking.bits(kept), "kept": kept})
    return pd.DataFrame(rows)


def with_caches(ranking: Ranking, name: str, budget: float, caches: Sequence[str]) -> pd.DataFrame:
    """Candidates with a quantized KV `cache`: each alone, and with the format `name` and its list."""
    rows = []
    for cache in caches:
        rows.append({"arm": f"{cache}, alone", "cache": cache, "format": UNQUANTIZED, "kept": []})
        rows.append({"arm": f"{cache}, with {name}", "cache": cache, "format": name, "kept": ranking.keep(budget)})
    return pd.DataFrame(rows, columns=["arm", "cache", "format", "kept"])


def measure(
    tables: Sequence[pd.DataFrame], rankings: Rankings, scorer: Scorer, sequences: torch.Tensor
) -> list[pd.DataFrame]:
    """For each table of candidates, the converted model's scores, in a row for each candidate and sequence."""
    arms = {}
    for table in tables:
        for row in table.to_dict("records"):
            recipe = None if row["format"] == UNQUANTIZED else rankings[row["format"]].recipe
            attention = get_attention_recipe(row["cache"]) if "cache" in row else None
            arms[row["arm"]] = scorer.arm(recipe, sequences, row["kept"], attention)
    scores, _ = scorer.score(arms)
    return [table.drop(columns="kept").merge(scores) for table in tables]


def predict(tried: pd.DataFrame, rankings: Rankings) -> pd.DataFrame:
    """What `measure` would give for one table, from the layers' scores. A `sequence` is a stretch of the tokens.

    A file's gradients have an unknown scale, so `kl` is relative to the first format with nothing kept.
    """
    unit = next(iter(rankings.values())).table.score.sum() or 1
    rows = [
        {"arm": arm, "sequence": stretch, "kl": score / unit}
        for arm, name, kept in zip(tried.arm, tried.format, tried.kept, strict=True)
        for stretch, score in rankings[name].predicted(kept).items()
    ]
    return tried.drop(columns="kept").merge(pd.DataFrame(rows))


def element_bits(ranking: Ranking) -> float:
    """The bits of a quantized weight, without its scales."""
    scheme = ranking.recipe.fprop_w.scheme
    return scheme.element.bits if scheme else ranking.bits([])


def narrowest(rankings: Rankings, names: Sequence[str]) -> list[str]:
    """Those whose weights' elements have the fewest bits. A wider format would win by its size alone."""
    fewest = min(element_bits(rankings[name]) for name in names)
    return [name for name in names if element_bits(rankings[name]) == fewest]


@dataclass(frozen=True)
class Choice:
    """The format with the lowest mean KL, and the nearest `rival` if its lead over that one is not clear.

    `more_tokens` is how many times as many would probably show the lead, if it is real: infinite for a tie.
    """

    best: str
    rival: str | None = None
    more_tokens: float = 1


def choose(scores: pd.DataFrame) -> Choice:
    """Compare the formats of these rows, which hold one list for each, sequence by sequence."""
    by_format = scores.assign(arm=scores.format)
    means = by_format.groupby("arm", sort=False).kl.mean(skipna=False).dropna()
    if means.empty:
        raise ValueError("Every format overflows, so none can be chosen. See 05_inference for a safe scale target.")
    best = str(means.idxmin())
    leads = contrasts(by_format, [(str(other), best) for other in means.index], "kl", by="sequence")
    unclear = leads[leads.verdict != "higher"]
    if unclear.empty:
        return Choice(best)
    needed = (unclear.detectable / unclear["mean"]).pow(2).fillna(math.inf)
    return Choice(best, unclear.arm[needed.idxmax()], float(needed.max()))


def file_names(recipes: Sequence[str]) -> dict[str, str]:
    """For each recipe, the name of its list's file, without the suffix. No two are the same."""
    names: dict[str, str] = {}
    for recipe in recipes:
        name = "keep_" + re.sub(r"[^\w-]+", "_", recipe)[:100]
        names[recipe] = f"{name}_{len(names)}" if name in names.values() else name
    return names
