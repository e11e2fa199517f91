"""Embedding tables in GGUF's types."""

import numpy as np

from ...files.gguf_types import row_bytes


def packed_table(kind: str, rows: int, width: int, seed: int) -> np.ndarray:
    """A table of arbitrary finite values, all of it in memory. Decoding takes as long whatever they are."""
    size = row_bytes(kind, width)
    # As the high byte of a scale, each of these is an ordinary number in every type.
    pattern = np.random.default_rng(seed).integers(0x30, 0x3C, (min(rows, 64), size), dtype=np.uint8)
    return np.resize(pattern, (rows, size))
