"""The weights that notebooks measure, as the (source, sample, tensor) triples of `sweep_tensors`."""

from collections.abc import Iterator

import torch

from ..synthetic import draw_weight
from .studied_model import StudiedModel

SYNTHETIC_WEIGHTS = ("Gaussian", "heavy-tailed", "outlier channels")


def weights(studied: StudiedModel, layers: int, size: int, repeats: int) -> Iterator[tuple[str, str, torch.Tensor]]:
    """The model's weights, one at a time, then `repeats` of each synthetic kind."""
    for name, w in studied.weights(layers):
        yield studied.label, name, w
    for kind in SYNTHETIC_WEIGHTS:
        for repeat in range(repeats):
            yield kind, str(repeat), draw_weight(kind, size, studied.seed, repeat)
