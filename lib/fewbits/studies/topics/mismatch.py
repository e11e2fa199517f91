"""Splitting 1D against 2D weights into a forward gain and the cost of the backward mismatch."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace

import numpy as np
import pandas as pd

from ...files.corpus import Corpus
from ...specs.recipes import Recipe, dosed
from ..doses import LAW_POWER, cost_at_one, fitted_doses
from ..jobs import Pool
from ..models.training import arm_recipe, for_seed, train_all
from ..models.transformer import Run
from ..statistics import Estimate, estimate
from .long_effects import GAIN as GAIN

MATCHED = "same-axis"
SQUARE = "2d"
LONGER = ", on more text"
WEIGHTS = {"1d": "from the original", "requant": "requantized, nearest", "requant-sr": "requantized, stochastic"}
# MXFP4's mismatches are smaller than NVFP4's by about these factors, so its doses are larger by them.
DOSE_FACTORS = {"mxfp4-1d": 2, "mxfp4-requant": 6, "mxfp4-requant-sr": 6}

Arms = Mapping[tuple[str, float], Recipe | None]  # by name and dose


def dosed_arms(family: str, doses: Iterable[float], weights: Iterable[str] = WEIGHTS, changes: str = "") -> Arms:
    """1D without a mismatch, 2D, and each kind of backward weight at each dose. Dose 1 is the recipe itself."""

    def recipe(variant: str) -> Recipe:
        return arm_recipe(f"{family}-{variant} {changes}")

    arms = {(MATCHED, 1.0): recipe(MATCHED), (SQUARE, 1.0): recipe(SQUARE)}
    for weight in weights:
        for dose in doses:
            raised = 1.0 if dose == 1 else float(dose * DOSE_FACTORS.get(f"{family}-{weight}", 1))
            arms[weight, raised] = recipe(weight) if dose == 1 else dosed(recipe(weight), recipe(MATCHED), raised)
    return arms


@dataclass(frozen=True)
class Split:
    """Held-out losses: a row for each seed, and a column for each (arm, dose). Each series below is by seed."""

    losses: pd.DataFrame

    @property
    def weights(self) -> list[str]:
        return [weight for weight in WEIGHTS if weight in self.losses]

    def excess(self, arm: str) -> pd.DataFrame:
        """An arm's losses at each of its doses, over that of 1D without a mismatch."""
        return self.losses[arm].sub(self.losses[MATCHED, 1], axis=0)

    @property
    def gain(self) -> pd.Series:
        """What 1D gains over 2D in the forward pass alone."""
        suffix = LONGER if SQUARE + LONGER in self.losses else ""
        return self.losses[SQUARE + suffix, 1] - self.losses[MATCHED + suffix, 1]

    def cost(self, weight: str) -> pd.Series:
        """What the mismatch costs at dose 1, extrapolated."""
        return cost_at_one(self.excess(weight))

    def lead(self, weight: str) -> pd.Series:
        """By how much 1D beats 2D."""
        return self.gain - self.cost(weight)

    def at_dose_one(self, family: str) -> dict[str, pd.Series]:
        """Each arm's loss under its name in `training.ARMS`; those with a mismatch are extrapolated."""
        matched = self.losses[MATCHED, 1]
        losses = {MATCHED: matched, SQUARE: matched + self.gain}
        losses |= {weight: matched + self.cost(weight) for weight in self.weights}
        named = {f"{family}-{arm}": loss for arm, loss in losses.items()}
        return named | {"unquantized": self.losses["unquantized", 1]} if "unquantized" in self.losses else named

    def parts(self) -> list[dict[str, object]]:
        """Rows with the estimates of the gain, and of each weight's cost."""
        parts = {GAIN: self.gain} | {WEIGHTS[weight]: self.cost(weight) for weight in self.weights}
        return [{"part": name, **vars(estimate(values)), "seeds": len(values)} for name, values in parts.items()]

    def curves(self, widest: float) -> pd.DataFrame:
        """Up to the dose `widest`: each weight's excess loss by the law, the measured `point`s, and the gain."""
        rows = []
        for weight in self.weights:
            name = WEIGHTS[weight]
            cost = self.cost(weight)
            rows += [(name, dose, True, False, cost * dose**LAW_POWER) for dose in np.linspace(0, widest, 33)]
            seen = self.excess(weight).loc[:, :widest].items()
            rows += [(name, dose, False, True, excess) for dose, excess in seen]
        rows += [(GAIN, dose, False, False, self.gain) for dose in (0, widest)]
        columns = ["line", "dose", "extrapolated", "point", "mean", "low", "high"]
        return pd.DataFrame([(*row, *astuple(estimate(values))) for *row, values in rows], columns=columns)

    def checks(self) -> pd.DataFrame:
        """For each dose left out of the fit: measured minus predicted, in intervals that hold together.

        A check `is_sharp` if its interval is narrow enough that a cost of zero would have failed it.
        """
        cases = [
            (weight, dose)
            for weight in self.weights
            for dose in self.losses[weight]
            if dose not in fitted_doses(list(self.losses[weight]))
        ]
        rows = []
        for weight, dose in cases:
            measured = self.excess(weight)[dose]
            predicted = self.cost(weight) * dose**LAW_POWER
            miss: Estimate = estimate(measured - predicted, 1 - 0.05 / len(cases))
            rows.append((WEIGHTS[weight], dose, predicted.mean(), measured.mean(), miss.mean, miss.low, miss.high))
        table = pd.DataFrame(rows, columns=["weight", "dose", "predicted", "measured", "mean", "low", "high"])
        agrees = (table.low <= 0) & (table.high >= 0)
        return table.assign(agrees=agrees, is_sharp=(table.high - table.low) / 2 < table.predicted)


def train_splits(
    settings: Mapping[str, tuple[Run, Arms, range]], corpus: Corpus, pool: Pool, gain_batches: int = 0
) -> tuple[dict[str, Split], pd.DataFrame]:
    """Train each setting's arms on its seeds. Returns a `Split` for each, and a row for each run.

    Most of the noise is the luck of rounding the held-out text's activations. A cost outgrows it by its dose. The
    gain has no dose, so its two arms can be scored again, on `gain_batches` of that text.
    """
    runs = {
        (setting, arm, seed): for_seed(run, seed, recipe)
        for setting, (run, arms, seeds) in settings.items()
        for seed in seeds
        for arm, recipe in arms.items()
    }
    runs |= {
        (setting, (arm + LONGER, dose), seed): replace(run, held_out_batches=gain_batches)
        for (setting, (arm, dose), seed), run in runs.items()
        if arm in (MATCHED, SQUARE) and gain_batches > run.held_out_batches
    }
    results = train_all(runs, corpus, pool)[0]
    rows = [(setting, *arm, seed, loss) for (setting, arm, seed), loss in zip(runs, results.loss, strict=True)]
    table = pd.DataFrame(rows, columns=["setting", "arm", "dose", "seed", "loss"])
    splits = {
        str(setting): Split(own.pivot(index="seed", columns=["arm", "dose"], values="loss").sort_index(axis=1))
        for setting, own in table.groupby("setting", sort=False)
    }
    return splits, table
