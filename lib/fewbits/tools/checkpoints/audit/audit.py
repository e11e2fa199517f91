"""Looking for faults in a quantized checkpoint, and saying what was not looked at."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ....files.stored import StoredTensor
from ....files.weights import absent_shards
from ..entries import ScaledWeight, Unreadable
from ..reading import Checkpoint
from .activations import activation_flags, has_cache_scales, input_scales
from .config import compare_with_configs, declarations_of, lost_cache_flags
from .flags import Flag
from .groups import expert_flags, fused_flags
from .reference import allowing_for_smoothing, is_near_ours, missing_flags, original_of, reference_flags, unmatched
from .values import scan, value_flags

# The flag for a weight that cannot be read, by the words of its problem.
_PROBLEMS = {
    "unknown layout:": "unknown layout",
    "wrong scale shape:": "wrong scale shape",
    " is missing, ": "missing tensor",
}
_MEASURES = ["bits_per_value", "error", "our_error"]


def _audit_tensor(entry: StoredTensor, original: StoredTensor | None) -> tuple[dict[str, float], list[Flag]]:
    """Its errors against the original, and its flags."""
    if isinstance(entry, Unreadable):
        kind = next((kind for words, kind in _PROBLEMS.items() if words in entry.problem), "unreadable")
        return {}, [Flag(entry.name, kind, entry.problem)]
    flags = []
    if original is not None and (original.shape != entry.shape or isinstance(original, Unreadable)):
        flags.append(Flag(entry.name, "reference differs", f"its tensor is {original.layout} {list(original.shape)}"))
        original = None
    try:
        found = scan(entry, original)
    except ValueError as error:
        return {}, [Flag(entry.name, "unreadable", str(error))]
    size = found.squares.get("size") or 1
    errors = {name: math.sqrt(value / size) for name, value in found.squares.items() if name != "size"}
    flags += value_flags(entry, found)
    if is_near_ours(errors):  # then the original's values crowd the top of each block too, as binary ones do
        flags = [each for each in flags if each.flag != "saturated blocks"]
    if errors:
        flags += reference_flags(entry, errors, found.is_smoothed)
    return errors, flags


def _row(entry: StoredTensor, errors: dict[str, float]) -> dict[str, Any]:
    values = math.prod(entry.shape)
    is_sized = values and not isinstance(entry, Unreadable)
    return {
        "tensor": entry.name,
        "format": entry.layout,
        "shape": "×".join(map(str, entry.shape)),
        "values": values,
        "bits_per_value": 8 * entry.stored_bytes / values if is_sized else None,
        "error": errors.get("error"),
        "our_error": errors.get("our_error"),
    }


def audit(checkpoint: Checkpoint, reference: Checkpoint | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Check every tensor, the layers that servers join, and the config. See `not_checked` for what that leaves open.

    Args:
        checkpoint: From `read_checkpoint`, best with `strict=False`.
        reference: The original model, with the same names for its tensors.

    Returns:
        A table of the tensors, with their relative `error` against the reference and that of our own quantizer;
        and a table of flags, each with its `tensor` and `evidence`. A flag may also name a config, or a missing tensor.
    """
    rows = []
    flags = []
    for entry in checkpoint.entries.values():
        errors, own = _audit_tensor(entry, original_of(entry, reference) if reference else None)
        rows.append(_row(entry, errors))
        flags += own
    flags = list(allowing_for_smoothing(flags, checkpoint))
    comparison = compare_with_configs(checkpoint)
    flags += comparison.flags
    flags += fused_flags(checkpoint)
    flags += activation_flags(checkpoint, comparison.has_input_scale)
    if not _absent_shards(checkpoint):
        flags += expert_flags(checkpoint)
        flags += lost_cache_flags(checkpoint)
        flags += missing_flags(checkpoint, reference) if reference else []
    tensors = pd.DataFrame(rows, columns=["tensor", "format", "shape", "values", *_MEASURES])
    # Two configs may say the same of one layer, and a missing tensor may show in two ways.
    flag_table = pd.DataFrame(flags, columns=list(Flag._fields)).drop_duplicates(["tensor", "flag"], ignore_index=True)
    return tensors.astype(dict.fromkeys(_MEASURES, float)), flag_table


def _absent_shards(checkpoint: Checkpoint) -> list[str]:
    """An index has the last word on a folder's shards, so only a file that was given alone can lack any."""
    return absent_shards(checkpoint.files) if len(checkpoint.files) == 1 else []


def _of_the_files(checkpoint: Checkpoint) -> Iterator[str]:
    if absent := _absent_shards(checkpoint):
        yield f"This is one shard: {absent[0]} was not read. Give the whole folder."
    elif checkpoint.configs:
        others = sorted(set(checkpoint.files[0].parent.glob("*.safetensors")) - set(checkpoint.files))
        if others:
            yield f"{others[0].name} lies in the same folder, and was not read."


def _of_the_weights(checkpoint: Checkpoint) -> Iterator[str]:
    entries = checkpoint.entries.values()
    weights = [entry for entry in entries if isinstance(entry, ScaledWeight)]
    is_gguf = any(entry.layout.startswith("GGUF") for entry in entries)
    if not weights:
        yield "No FP4 or FP8 weight was read, so no weight's scale was checked."
        return
    if is_gguf:
        return
    declarations = declarations_of(checkpoint)[0]
    if any(each.has_unseen_targets for each in declarations.values()):
        yield "Its config picks layers in a way that a file does not show, so some were not compared with it."
    if any(each.quantizes_cache for each in declarations.values()) and not has_cache_scales(checkpoint):
        yield "Its config quantizes the KV cache, and no scale for that was read. A server would take 1."
    if not declarations:
        reason = "Its config names no method that is known here" if checkpoint.configs else "It has no config"
        yield f"{reason}, so the layers were not compared with an ignore list."
    if any(weight.is_swizzled and not weight.layout.startswith("torchao") for weight in weights):
        yield "Its scales are swizzled and its header does not say so: make sure that your loader expects that."
    if any(weight.layout.startswith("ModelOpt NVFP4") for weight in weights) and not input_scales(checkpoint):
        yield "No layer has an input scale, so only a server that leaves inputs unquantized can run it."


def not_checked(checkpoint: Checkpoint, reference: Checkpoint | None = None) -> list[str]:
    """What an audit of these files leaves open, though it may raise no flag. Each item is a sentence."""
    gaps = [*_of_the_files(checkpoint), *_of_the_weights(checkpoint)]
    if reference is None:
        return [*gaps, "With no reference, a weight that is wrong but of a usual size cannot be seen."]
    ours, theirs = unmatched(checkpoint, reference)
    if ours:
        gaps.append(f"Quantized tensors with no namesake in the reference: {len(ours):,}, first {ours[0]}.")
    if theirs:
        gaps.append(f"Tensors of the reference with no namesake here: {len(theirs):,}, first {theirs[0]}.")
    return gaps


def worst_first(tensors: pd.DataFrame) -> pd.DataFrame:
    """Of the audit's tensors, those that were compared and are quantized or changed. An error of NaN is the worst."""
    compared = tensors[tensors.our_error.notna() | tensors.error.gt(0)][["tensor", "format", "error", "our_error"]]
    compared = compared.assign(ratio=compared.error / compared.our_error)
    return compared.sort_values("error", ascending=False, na_position="first", kind="stable", ignore_index=True)
