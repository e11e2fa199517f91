"""What the benchmark times to say how many forward passes a ranking takes."""

from collections.abc import Callable
from typing import Any

import torch

from ...studies.synthetic import generator
from .ranking import rank_layers

CONTEXT = 128


def ranking_and_forward(
    network: Any, tokens: int = 1024, recipe: str = "nvfp4"
) -> tuple[Callable[[], object], Callable[[], object]]:
    """Two calls on one batch of random tokens: ranking every layer of a causal model, and a plain forward pass."""
    length = min(CONTEXT, tokens)
    ids = torch.randint(network.config.vocab_size, (tokens // length, length), generator=generator("ranking", 0))
    batch = {"input_ids": ids, "use_cache": False}

    def rank() -> object:
        return rank_layers(network, recipe, [batch])

    @torch.no_grad()
    def forward() -> object:
        return network(**batch).logits

    return rank, forward
