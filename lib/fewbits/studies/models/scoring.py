"""A language model set up for a notebook to score recipes on: its layers, its texts, and where its jobs run."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from ...specs.attention_recipes import AttentionRecipe
from ...specs.recipes import Recipe
from ..jobs import Pool
from . import language_model
from .inference import Arm, score_all
from .studied_model import StudiedModel

CHARACTERS_A_TOKEN = 16  # more than any tokenizer needs, on average


class Scorer:
    """Draws sequences of `context` tokens from texts, and scores recipes on them in the jobs of `sweep`.

    What a reader must be told, and the texts' hashes, gather in `studied`.
    """

    def __init__(self, studied: StudiedModel, context: int, pool: Pool) -> None:
        self.studied = studied
        self.context = context
        self.pool = pool
        self.source = language_model.source_of(studied)
        network, self.tokenize = language_model.load(self.source)  # not kept: the workers hold their own
        self.longest_context = getattr(network.config, "max_position_embeddings", context)
        self.layers = language_model.describe_layers(network)
        self.head = language_model.head_patterns(network)
        unreached = language_model.unreached_share(network)
        if unreached:
            studied.notices.append(
                f"{unreached:.1%} of the weights in the blocks are in neither plain linear layers nor fused experts, "
                "and are never quantized here."
            )

    def sequences(self, name: str, text: str, tokens: int, seed: int) -> torch.Tensor:
        """`[count, context]` tokens from the text that the parameter `name` gave."""
        length = min(self.context, self.longest_context)
        found = language_model.sample_sequences(self.tokenize, text, tokens, length, seed)
        self._note(name, text, found, tokens)
        return found

    def two_sets(self, name: str, text: str, tokens: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Two such sets that share no stretch of the text: one to score on, and one to choose layers on."""
        start = self.tokenize(text[: CHARACTERS_A_TOKEN * 4 * self.context])
        length = min(self.context, self.longest_context, tokens // 2, len(start) // 4)  # two sequences for each
        found = language_model.sample_sequences(self.tokenize, text, 2 * tokens, max(length, 1), seed)
        count = len(found) // 2
        self._note(name, text, found[:count], tokens)
        return found[:count], found[count : 2 * count]

    def _note(self, name: str, text: str, found: torch.Tensor, tokens: int) -> None:
        self.studied.hashes[name] = hashlib.sha256(text.encode()).hexdigest()
        if found.numel() < tokens or found.shape[1] < self.context:
            self.studied.notices.append(
                f"From {name} come {len(found)} sequences of {found.shape[1]} tokens, less than was asked."
            )

    def arm(
        self,
        recipe: Recipe | None,
        sequences: torch.Tensor,
        skip: Sequence[str] = (),
        attention: AttentionRecipe | None = None,
    ) -> Arm:
        """What to score: the model under `recipe` and `attention`, but for its head and the layers in `skip`."""
        return Arm(recipe, (*self.head, *skip), sequences, attention)

    def score(self, arms: Mapping[str, Arm]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """As `score_all`, with a perplexity for each sequence."""
        scores, overflow = score_all(arms, self.source, list(self.layers.layer), self.pool)
        return scores.assign(perplexity=np.exp(scores.loss)), overflow
