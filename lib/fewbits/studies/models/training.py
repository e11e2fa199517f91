"""The arms of the training experiment, and running them as a pool."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import safetensors.torch

from ...files.corpus import STANDARD_LIBRARY, Corpus
from ...files.text import read_text_file
from ...ops.linear import checked_recipe
from ...specs.recipes import RECIPES, WEIGHT_ARMS, Recipe
from ..headroom import safe_fp16_target as safe_fp16_target  # released here
from ..jobs import Pool, job_key
from .language_model import Source
from .transformer import Run, Shape, Tensors, train, train_to_each_length

DIVERGED_LOSS = 2 * math.log(256)  # twice that of guessing: a run can blow up and stay finite

CORPUS_FILE = "corpus.txt"  # in a folder of kept jobs: the corpus's SHA-256, then where it came from

ARMS = {"unquantized": "unquantized"} | WEIGHT_ARMS
ARMS |= {name: name for name in RECIPES if not name.startswith("nvidia")}  # NVIDIA's are among the nvfp4 arms

_VARIANT_LABELS = {
    "2d": "2D",
    "1d": "1D",
    "requant": "1D requantized",
    "requant-sr": "1D stochastic",
    "same-axis": "1D same-axis",
}
_LABELS = {
    f"{family}-{variant}": f"{family.upper()} {label}"
    for family in ("nvfp4", "mxfp4")
    for variant, label in _VARIANT_LABELS.items()
}
_LABELS |= {
    "mosaic": "Mosaic",
    "quartet-2": "Quartet II",
    "tetrajet": "TetraJet",
    "tetrajet *.source=original": "TetraJet without requantizing",
    "tetrajet-v2": "TetraJet-v2",
    "tetrajet-v2 *.source=original": "TetraJet-v2 without requantizing",
    "tetrajet-v2 *_w.outer_block=none *_w.block=16x16": "TetraJet-v2 with 2D weights",
}


def arm_label(arm: str) -> str:
    """What a report calls an arm."""
    return _LABELS.get(arm, arm)


def arm_recipe(arm: str) -> Recipe:
    """An arm's or a recipe's name, optionally followed by changes."""
    return checked_recipe(arm)


def arm_format(arm: str) -> str:
    """What a report calls the format of an arm's forward weight."""
    weight = arm_recipe(arm).fprop_w
    kind = weight.scheme or weight.format
    return kind.name.upper() if kind else "FP32"


def _check_kept_corpus(corpus: Corpus, pool: Pool) -> None:
    """Refuse a folder of kept jobs that were trained on another Python's library: none of them would be used."""
    if corpus.name != STANDARD_LIBRARY:
        return
    file = pool.store.folder / CORPUS_FILE
    if not file.is_file():
        return
    digest, _, origin = read_text_file(file).strip().partition(" ")
    if digest != corpus.sha256:
        raise ValueError(
            f"The jobs in {pool.store.folder.name} were trained on {origin}, and this Python's library differs, so "
            "every one would be trained again. Run under that Python, or measure afresh with another `cache`."
        )


def rate_for(shape: Shape, rate: float) -> float:
    """The learning rate that suits a shape, from the one that suits width 64."""
    return rate * 64 / shape.width


def branched(shape: Shape, rate: float, warm_steps: int, steps: int, device: str = "cpu") -> Run:
    """FP32 steps at a steady rate, which all arms share, and then `steps` in which the rate falls to 0."""
    run = Run(shape, 0, steps, rate_for(shape, rate), device=device)
    return replace(run, earlier=replace(run, steps=warm_steps, warmup=warm_steps // 10, decay=False))


def fine_tuning(model: Source, context: int, rate: float, steps: int, held_out_batches: int, device: str) -> Run:
    """Steps of 4 sequences, from a pretrained model's weights."""
    run = Run(Shape(context=context, batch=4), 0, steps, rate, warmup=steps // 10, device=device)
    return replace(run, held_out_batches=held_out_batches, pretrained=model)


def for_seed(run: Run, seed: int, recipe: Recipe | None) -> Run:
    return replace(run, seed=seed, recipe=recipe, earlier=run.earlier and replace(run.earlier, seed=seed))


def _train_job(corpus: bytes, run: Run, start: bytes | None) -> bytes:
    method = train_to_each_length if run.lengths else train
    return safetensors.torch.save(method(run, corpus, safetensors.torch.load(start) if start else None))


def results_of(runs: Collection[Run], corpus: Corpus, pool: Pool) -> list[Tensors]:
    """Each run's result. A warm start is trained only for runs that are not stored."""
    _check_kept_corpus(corpus, pool)
    digest = corpus.sha256
    keys = [job_key(run, digest) for run in runs]
    waiting = [run for key, run in zip(keys, runs, strict=True) if not pool.has(key)]
    earlier = {job_key(run.earlier, digest): (run.earlier, None) for run in waiting if run.earlier}
    starts = pool.run(_train_job, corpus.content, earlier)
    jobs = {key: (run, starts.get(job_key(run.earlier, digest))) for key, run in zip(keys, runs, strict=True)}
    stored = pool.run(_train_job, corpus.content, jobs)
    return [safetensors.torch.load(stored[key]) for key in keys]


def starting_weights(run: Run, corpus: Corpus, pool: Pool) -> Tensors:
    """The weights of the blocks' linear layers, where a branched run starts."""
    if run.earlier is None:
        raise ValueError("This run starts from scratch. Give one that `branched` made.")
    (state,) = results_of([run.earlier], corpus, pool)
    values = {name: x for name, x in sorted(state.items()) if name.endswith("/value")}
    return {name: x for name, x in values.items() if name.startswith("blocks.") and x.dim() == 2}


def train_all(
    runs: Mapping[tuple[str, Any, int], Run], corpus: Corpus, pool: Pool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Run each (design, arm, seed), after the runs that they start from. Returns their results and their curves."""
    results = []
    curves = []
    for (label, run), result in zip(runs.items(), results_of(runs.values(), corpus, pool), strict=True):
        loss = float(result["held_out"])
        diverged_at = int(result["diverged_at"])
        if loss > DIVERGED_LOSS:
            loss = math.nan
            diverged_at = run.steps
        results.append((*label, loss, diverged_at if diverged_at >= 0 else None))
        curves += [(*label, *row) for row in result["curves"].tolist()]
    labels = ["design", "arm", "seed"]
    return (
        pd.DataFrame(results, columns=[*labels, "loss", "diverged_at"]),
        pd.DataFrame(curves, columns=[*labels, "step", "loss", "flipped"]),
    )
