"""Opening a checkpoint of any supported kind."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from ...base.checks import check_size
from ...files.gguf_file import read_gguf
from ...files.hub import locate
from ...files.kinds import GGUF, kind_of_file
from ...files.safetensors_file import read_headers
from ...files.stored import StoredTensor
from ...files.weights import natural_order, shard_map, weight_files
from ...ops.products.operands import values_of
from ...ops.quantize import Quantized
from .assembly import gguf_entries, safetensors_entries
from .entries import Unreadable
from .settings import Configs, read_configs, settings_of
from .swizzling import unswizzled_by_values


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, Quantized | torch.Tensor]):
    """Tensors by name, each read from disk when it is asked for.

    Attributes:
        entries: Each tensor's `layout`, `shape` and `stored_bytes`, which take no reading.
        files: The files that hold the tensors.
        configs: The content of each config that was found with them, by its name.
    """

    entries: dict[str, StoredTensor]
    files: list[Path]
    configs: Configs = field(default_factory=dict)

    def __getitem__(self, name: str) -> Quantized | torch.Tensor:
        return self.entries[name].whole()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def rows(self, name: str, indices: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """Look up rows of a tensor, decoding nothing else.

        Args:
            name: The tensor.
            indices: Numbers of rows, in any shape. Rows are numbered through all axes but the last.

        Returns:
            Float32 `[*indices.shape, K]`.
        """
        entry = self.entries[name]
        numbers = np.asarray(indices)
        if numbers.size and not (numbers.dtype.kind in "iu" and 0 <= numbers.min() <= numbers.max() < entry.row_count):
            raise IndexError(f"Rows of {name} are whole numbers from 0 to {entry.row_count - 1}.")
        check_size("The result", (numbers.size, *entry.shape[-1:]))
        values = values_of(entry.take(numbers.astype(np.int64).ravel()))
        return values.reshape(*numbers.shape, values.shape[-1])


def _read_safetensors(location: Path, files: list[Path], swizzled: bool | None) -> Checkpoint:
    tensors, metadata = read_headers(files)
    for key in (*tensors, *metadata):
        if key.endswith(("comfy_quant", "_quantization_metadata")):
            raise ValueError(
                f"{key} marks {location.name} as a ComfyUI file, whose swizzled scales and nibble order are not read. "
                "Use the ModelOpt export that it came from."
            )
    for name, shard in shard_map(location).items():
        if name not in tensors:
            raise ValueError(f"{name} is missing from {shard}, where the index puts it. Fetch the shard again.")
    configs = read_configs(location / files[0].name if location.is_dir() else location, metadata)
    entries = safetensors_entries(tensors, settings_of(configs), metadata, swizzled)
    if swizzled is None:
        entries |= unswizzled_by_values(entries)
    return Checkpoint(entries, files, configs)


def read_checkpoint(path: str | Path, *, strict: bool = True, swizzled: bool | None = None) -> Checkpoint:
    """Open a quantized checkpoint in any layout that docs/files.md lists. Its tensors are read on demand.

    Args:
        path: A safetensors file, a folder of shards, a Hugging Face `name` or `name@revision`, or a GGUF file.
        strict: Whether a weight that cannot be read is an error at once. If not, it is one when it is asked for.
        swizzled: Whether NVFP4 and MX scales are in a GPU's tiled order, where the header does not say. If it is
            None, a sample of the values decides, with a warning unless they are plain.

    Returns:
        A mapping from names to tensors. A quantized weight is a `Quantized`, under `<layer>.weight`.
        `rows(name, indices)` decodes only some rows, and `entries` describes each tensor without reading it.

    Examples:
        >>> import tempfile
        >>> import torch
        >>> import fewbits as fb
        >>> from safetensors.torch import save_file
        >>> folder = tempfile.TemporaryDirectory()
        >>> elements = torch.tensor([[448.0, -64.0]]).to(torch.float8_e4m3fn)
        >>> save_file({"up.weight": elements, "up.weight_scale": torch.tensor(0.5)}, f"{folder.name}/model.safetensors")
        >>> fb.read_checkpoint(folder.name)["up.weight"].dequantize().tolist()
        [[224.0, -32.0]]
        >>> folder.cleanup()
    """
    if swizzled not in (None, True, False):
        raise ValueError(f"swizzled must be True, False or None, not {swizzled!r}.")
    try:
        location = locate(str(path))
        files = weight_files(location)
    except OSError as error:
        raise type(error)(f"Cannot open {str(path)!r}. {error}") from None
    if kind_of_file(files[0]) == GGUF:
        checkpoint = Checkpoint(gguf_entries(read_gguf(files[0])), files)
    else:
        checkpoint = _read_safetensors(location, files, swizzled)
    entries = checkpoint.entries
    for entry in entries.values():
        if strict and isinstance(entry, Unreadable):
            raise ValueError(f"{entry.name}: {entry.problem}")
    return replace(checkpoint, entries={name: entries[name] for name in sorted(entries, key=natural_order)})
