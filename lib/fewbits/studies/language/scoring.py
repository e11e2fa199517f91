"""Scoring a converted language model against its unquantized self, as resumable jobs of one batch each."""

import hashlib
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...files.hub import block_linears
from ...models.convert import ConversionWarning, convert
from ...models.experts import separate_experts
from ...models.layer_classes import weight_of
from ...models.survey import survey
from ...specs.attention_recipes import AttentionRecipe
from ...specs.recipes import Recipe
from ..jobs import Pool, job_key
from .language_model import CHARACTERS_A_TOKEN, Source, load, longest_context, resident_network, sample_sequences
from .studied_model import StudiedModel

BATCH_TOKENS = 1024

Batch = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Arm:
    """A recipe, the layers that it skips, the sequences `[count, context]` that it is scored on, and any attention."""

    recipe: Recipe | None
    skip: tuple[str, ...]
    sequences: torch.Tensor
    attention: AttentionRecipe | None = None


def _batches_of(sequences: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Whole sequences, `BATCH_TOKENS` tokens at a time."""
    return sequences.split(max(1, BATCH_TOKENS // sequences.shape[1]))


@lru_cache(maxsize=1)
def _reference(source: Source, batch: Batch) -> torch.Tensor:
    """The unquantized model's logits."""
    network = resident_network(source)
    with separate_experts(network):  # so that experts add up in the order that converted ones do
        return network(torch.tensor(batch), use_cache=False).logits


def _count_and_mend(
    shares: dict[str, float], name: str, spoiled: torch.Tensor, module: Any, inputs: tuple, output: torch.Tensor
) -> torch.Tensor:
    """A hook that counts a layer's overflows and puts FP32 results in their place, so that later layers count too.

    It notes the share of outputs that overflowed in `shares`, and marks their sequences in `spoiled`.
    """
    if output.sum().isfinite():
        return output
    overflowed = ~output.isfinite()
    shares[name] = overflowed.sum().item() / overflowed.numel()
    by_sequence = output.dim() == 3 and len(output) == len(spoiled)  # an expert sees tokens, not sequences
    spoiled |= overflowed.flatten(1).any(1) if by_sequence else overflowed.any()
    unquantized = type(module).forward(module, inputs[0])
    return torch.where(overflowed, unquantized, output)


def _compare(logits: torch.Tensor, reference: torch.Tensor, ids: torch.Tensor, dtype: torch.dtype) -> dict[str, float]:
    """One sequence's scores, as means over its tokens."""
    ours = logits.log_softmax(-1, dtype)
    theirs = reference.log_softmax(-1, dtype)
    return {
        "kl": (theirs - ours).mul_(theirs.exp()).sum(-1).double().mean().item(),
        "top1": (logits.argmax(-1) == reference.argmax(-1)).double().mean().item(),
        "loss": -ours[:-1].gather(1, ids[1:, None]).double().mean().item(),
        "unquantized_loss": -theirs[:-1].gather(1, ids[1:, None]).double().mean().item(),
    }


@torch.no_grad()
def _score_job(
    _: bytes,
    source: Source,
    batch: Batch,
    recipe: Recipe | None,
    skip: tuple[str, ...],
    attention: AttentionRecipe | None,
) -> bytes:
    """Run one batch through the converted model. The result is JSON: each sequence's scores, and the overflows."""
    reference = _reference(source, batch)
    ids = torch.tensor(batch)
    network = resident_network(source)
    if recipe or attention:
        with warnings.catch_warnings(action="ignore", category=ConversionWarning):  # the report has a notice instead
            convert(network, recipe, skip, attention=attention)
    overflow: dict[str, float] = {}
    spoiled = torch.zeros(len(ids), dtype=torch.bool)
    with separate_experts(network), ExitStack() as hooks:
        for name, module in block_linears(network).items():
            hooks.enter_context(module.register_forward_hook(partial(_count_and_mend, overflow, name, spoiled)))
        logits = network(ids, use_cache=False).logits
    # One error alone can cost less than float32 resolves.
    dtype = torch.float64 if attention or (recipe and recipe.dose) else torch.float32
    rows = [_compare(*each, dtype) for each in zip(logits, reference, ids, strict=True)]
    for row, overflowed in zip(rows, spoiled.tolist(), strict=True):
        row["overflowed"] = overflowed
        if overflowed:
            row.update(kl=math.nan, top1=math.nan, loss=math.nan)
    return json.dumps({"sequences": rows, "overflow": overflow}).encode()


def _run_jobs(arms: Mapping[str, Arm], source: Source, pool: Pool) -> dict[str, list[dict[str, Any]]]:
    """For each arm, the result of `_score_job` on each of its batches."""
    keys: dict[str, list[str]] = {name: [] for name in arms}
    by_batch: dict[Batch, dict[str, tuple[Any, ...]]] = {}
    for name, arm in arms.items():
        for part in _batches_of(arm.sequences):
            batch = tuple(map(tuple, part.tolist()))
            arguments = (source, batch, arm.recipe, arm.skip, arm.attention)
            key = job_key("inference", *arguments)
            keys[name].append(key)
            by_batch.setdefault(batch, {})[key] = arguments
    # Batch by batch, so that a worker holds one batch's reference and computes it once.
    stored = pool.run(_score_job, b"", {key: job for jobs in by_batch.values() for key, job in jobs.items()})
    return {name: [json.loads(stored[key]) for key in own] for name, own in keys.items()}


def _layer_depths(network: Any) -> pd.DataFrame:
    """A row for each block linear, experts included, with its K."""
    with separate_experts(network):
        linears = block_linears(network)
    if not linears:
        raise ValueError("The model has no nn.Linear or Conv1D besides its head, so nothing would be quantized.")
    return pd.DataFrame({"layer": name, "k": weight_of(module).shape[1]} for name, module in linears.items())


def unreached_share(network: Any) -> float:
    """Of the matrices besides embeddings, routers and the head, the share of weights that `convert` cannot reach."""
    with separate_experts(network):
        matrices = [each for each in survey(network) if not each.role]
    return sum(each.size for each in matrices if each.obstacle) / sum(each.size for each in matrices)


class Scorer:
    """Draws sequences of `context` tokens from texts, and scores recipes on them in the jobs of `pool`.

    What a reader must be told, and the texts' hashes, gather in `studied`.
    """

    def __init__(self, studied: StudiedModel, context: int, pool: Pool) -> None:
        self.studied = studied
        self.context = context
        self.pool = pool
        self.source = studied.source()
        network, self.tokenize = load(self.source)  # not kept: the workers hold their own
        self._length = longest_context(network, context)
        self.layers = _layer_depths(network)
        unreached = unreached_share(network)
        if unreached:
            studied.notices.append(
                f"{unreached:.1%} of the weights in the blocks are in neither plain linear layers nor fused experts, "
                "and are never quantized here."
            )

    def sequences(self, name: str, text: str, tokens: int, seed: int) -> torch.Tensor:
        """`[count, context]` tokens from the text that the parameter `name` gave."""
        found = sample_sequences(self.tokenize, text, tokens, self._length, seed)
        self._note(name, text, found, tokens)
        return found

    def two_sets(self, name: str, text: str, tokens: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Two such sets that share no stretch of the text: one to score on, and one to choose layers on."""
        start = self.tokenize(text[: CHARACTERS_A_TOKEN * 4 * self.context])
        length = min(self._length, tokens // 2, len(start) // 4)  # two sequences for each
        found = sample_sequences(self.tokenize, text, 2 * tokens, max(length, 1), seed)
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
        if recipe is None or self.layers.layer.isin(skip).all():
            return Arm(None, (), sequences, attention)
        nameless = replace(recipe, name="")  # so that equal recipes share their jobs
        return Arm(nameless, tuple(skip), sequences, attention)

    def score(self, arms: Mapping[str, Arm]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A row for each arm and sequence, and one for each arm and layer with the share of outputs that overflowed.

        A sequence in which anything overflowed is marked `overflowed`, and has no KL, top-1 agreement or loss.
        """
        scores = []
        overflow = []
        for name, results in _run_jobs(arms, self.source, self.pool).items():
            rows = [row for result in results for row in result["sequences"]]
            scores += [{"arm": name, "sequence": index, **row} for index, row in enumerate(rows)]
            for layer in self.layers.layer:
                weighted = sum(result["overflow"].get(layer, 0) * len(result["sequences"]) for result in results)
                overflow.append({"arm": name, "layer": layer, "share": weighted / len(rows)})
        table = pd.DataFrame(scores)
        return table.assign(perplexity=np.exp(table.loss)), pd.DataFrame(overflow)
