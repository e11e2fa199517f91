"""Training a wide transformer in FP8, and with each of Hopper's accumulators' errors alone."""

from collections.abc import Iterable

import pandas as pd

from ...files.corpus import Corpus
from ...specs.recipes import Recipe, dosed, get_recipe
from ..headroom import halving_within, worst_case_target
from ..jobs import Pool
from ..models.training import for_seed, train_all
from ..models.transformer import Run

# What a report calls each arm, and how it sums.
SUMS = {
    "fp8-fp16": ("FP16", "*.accumulator=hopper-wgmma-fp16"),
    "fp8-one-level": ("FP32, one-level", "*.accumulator=hopper-wgmma-fp32"),
    "fp8-two-level": ("FP32, promoted", "*.accumulator=hopper-wgmma-fp32 *.promote_every=128"),
}


def longest_sum(run: Run) -> int:
    """Over an MLP's hidden layer, or in the weight gradient over a step's tokens."""
    return max(4 * run.shape.width, run.shape.batch * run.shape.context)


def train_sums(run: Run, arms: Iterable[str], seeds: range, corpus: Corpus, pool: Pool) -> pd.DataFrame:
    """`train_all`'s results for `unquantized`, `fp8` with true FP32 sums, and those `arms` that are in `SUMS`."""
    target = halving_within(worst_case_target(longest_sum(run)))
    fp8 = get_recipe(f"unquantized *.scheme=fp8-row *.target={target}")
    recipes: dict[str, Recipe | None] = {"unquantized": None, "fp8": fp8}
    recipes |= {arm: dosed(fp8.changed(SUMS[arm][1]), fp8, alone=True) for arm in arms if arm in SUMS}
    runs = {("wide", arm, seed): for_seed(run, seed, recipe) for arm, recipe in recipes.items() for seed in seeds}
    return train_all(runs, corpus, pool)[0]
