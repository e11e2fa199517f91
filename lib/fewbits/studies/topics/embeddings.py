"""Embedding tables in GGUF's types: making them, and timing a lookup and a copy."""

import ctypes
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pandas as pd
import torch

from ...ops.quantize import fake_quantize
from ...tools.checkpoints.gguf_file import FP4_TYPES, decode_rows, row_bytes
from ...tools.checkpoints.reading import Checkpoint, read_checkpoint
from ..models.studied_model import StudiedModel
from ..synthetic import draw
from ..timing import seconds_a_call

TYPES = "F32 F16 BF16 Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 Q3_K Q2_K IQ4_NL IQ4_XS MXFP4 NVFP4".split()  # noqa: SIM905
MAX_TABLE_BYTES = 6 * 10**9  # a copy doubles it
TURN = 0.01  # seconds over which a timing is a median
_TABLE_NAME = re.compile(r"(token_embd|embed_tokens\w*|word_embeddings|tok_embeddings|wte|shared)\.weight$")


def tables_of(checkpoint: Checkpoint) -> list[str]:
    """The tensors whose rows are looked up by token."""
    return [name for name, entry in checkpoint.entries.items() if _TABLE_NAME.search(name) and len(entry.shape) == 2]


def gguf_tables(checkpoint: Checkpoint) -> pd.DataFrame:
    """Each embedding table of a GGUF file, with its type, the length of its rows and its size."""
    if not all(entry.layout.startswith("GGUF") for entry in checkpoint.entries.values()):
        raise ValueError(f"{checkpoint.files[0].name} is not a GGUF file. Give one, or 'none'.")
    tables = [checkpoint.entries[name] for name in tables_of(checkpoint)]
    rows = [(each.name, each.layout.removeprefix("GGUF "), each.shape[1], each.stored_bytes) for each in tables]
    return pd.DataFrame(rows, columns=["table", "kind", "width", "bytes"])


def sample_table(subject: StudiedModel, rows: int) -> torch.Tensor:
    """Evenly spaced rows of the model's first embedding table."""
    if subject.location is None:
        return draw("heavy-tailed", (rows, 256), "embedding", subject.seed)
    checkpoint = read_checkpoint(subject.location)
    names = tables_of(checkpoint)
    if not names:
        raise ValueError(f"{subject.name} has no tensor named like a token embedding. Give a language model.")
    count = checkpoint.entries[names[0]].row_count
    return checkpoint.rows(names[0], torch.linspace(0, count - 1, min(rows, count)).long())


@cache
def _ggml() -> ctypes.CDLL | None:
    """llama.cpp's own library, from this environment or from beside its programs."""
    tool = shutil.which("llama-quantize")
    prefixes = [Path(sys.prefix)]
    if tool:
        prefixes.append(Path(tool).resolve().parents[1])
    for prefix in prefixes:
        for file in (*prefix.glob("lib/libggml-base.so"), *prefix.glob("lib/libggml-base.dylib")):
            library = ctypes.CDLL(str(file))
            pointer = ctypes.c_void_p
            count = ctypes.c_int64
            library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
            return library
    return None


def encode_rows(x: torch.Tensor, kind: str) -> np.ndarray | None:
    """Pack `[n, K]` by the type's own encoder. None if only llama.cpp has one, and it is not installed."""
    values = np.ascontiguousarray(x.float().numpy())
    number = gguf.GGMLQuantizationType[kind]
    packed = np.zeros((len(values), row_bytes(kind, values.shape[1])), np.uint8)
    try:
        return gguf.quantize(values, number).view(np.uint8)
    except NotImplementedError:
        library = _ggml()
        if library is None:
            return None
    library.ggml_quantize_chunk(int(number), values.ctypes.data, packed.ctypes.data, 0, *values.shape, None)
    return packed


def round_trip(x: torch.Tensor, kind: str) -> torch.Tensor | None:
    """`[n, K]` as the type holds it. None where `encode_rows` gives None."""
    if kind in FP4_TYPES:
        return fake_quantize(x, FP4_TYPES[kind][0])
    packed = encode_rows(x, kind)
    return None if packed is None else decode_rows(packed, kind)


def check_table_size(kind: str, rows: int, width: int) -> None:
    size = rows * row_bytes(kind, width)
    if size > MAX_TABLE_BYTES:
        raise ValueError(f"{rows:,} rows of {kind} are {size / 1e9:.1f} GB, over the limit of 6. Use fewer rows.")


def packed_table(kind: str, rows: int, width: int, seed: int) -> np.ndarray:
    """A table of arbitrary finite values, all of it in memory. Decoding takes as long whatever they are."""
    check_table_size(kind, rows, width)
    size = row_bytes(kind, width)
    # As the high byte of a scale, each of these is an ordinary number in every type.
    pattern = np.random.default_rng(seed).integers(0x30, 0x3C, (min(rows, 64), size), dtype=np.uint8)
    return np.resize(pattern, (rows, size))


def lookup_seconds(table: np.ndarray, kind: str, batch: int, source: np.random.Generator) -> float:
    """The time to fetch and decode `batch` random rows. A median of nine, since the first call is slow."""
    return seconds_a_call(lambda: decode_rows(table[source.integers(len(table), size=batch)], kind).float(), TURN, 9)


def copy_seconds(table: np.ndarray, target: np.ndarray) -> float:
    """The time to copy the whole table within host memory."""
    return seconds_a_call(lambda: np.copyto(target, table), TURN)


def timings(
    kind: str, rows: int, width: int, batches: Sequence[int], repeats: int, seed: int
) -> Iterator[dict[str, float]]:
    """For each repeat and batch: the milliseconds of a lookup, and of a copy of the table."""
    table = packed_table(kind, rows, width, seed)
    target = table.copy()
    source = np.random.default_rng(seed)
    for repeat in range(repeats):
        copy_ms = 1e3 * copy_seconds(table, target)
        for batch in batches:
            times = {"lookup_ms": 1e3 * lookup_seconds(table, kind, batch, source), "copy_ms": copy_ms}
            yield {"batch": batch, "repeat": repeat, "table_bytes": table.nbytes} | times
