"""Ranking a notebook's model."""

from collections.abc import Sequence

import torch

from ...studies.models.scoring import Scorer
from .ranking import Ranking, rank_for_each


def rank_model(scorer: Scorer, recipes: Sequence[str], sequences: torch.Tensor) -> dict[str, Ranking]:
    """Each recipe's ranking of the scorer's model, by its forward pass."""
    batches = [{"input_ids": ids, "use_cache": False} for ids in sequences.split(8)]
    rankings = rank_for_each(scorer.source.load()[0], recipes, batches, draws=0, seed=scorer.studied.seed)
    return dict(zip(recipes, rankings, strict=True))
