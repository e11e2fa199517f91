"""Long training runs with only the weights in NVFP4, and the effects that their arms measure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from ...files.corpus import Corpus
from ...specs.recipes import WEIGHT_VARIANTS, Recipe, dosed, get_recipe
from ..jobs import Pool
from ..models.training import DIVERGED_LOSS, branched, for_seed, results_of
from ..models.transformer import Run, Shape

HELD_OUT_SEQUENCES = 256
LONGEST_ENDING = 100  # steps

Arm = tuple[str, float]  # a way to make the weights, and the dose of its mismatch
UNQUANTIZED: Arm = ("unquantized", 1)
MATCHED: Arm = ("same-axis", 1)
SQUARE: Arm = ("2d", 1)
ORIGINAL: Arm = ("1d", 1)
NEAREST: Arm = ("requant", 1)
STOCHASTIC: Arm = ("requant-sr", 1)


def at_dose(arm: Arm, dose: float) -> Arm:
    return arm[0], dose


def _variant(name: str) -> Recipe:
    return get_recipe(f"unquantized *_w.scheme=nvfp4 {WEIGHT_VARIANTS[name].format(side=16)}")


def weights_only(arm: Arm) -> Recipe | None:
    name, dose = arm
    if arm == UNQUANTIZED:
        return None
    return _variant(name) if dose == 1 else dosed(_variant(name), _variant("same-axis"), dose)


def long_run(shape: Shape, rate: float, warm_steps: int, lengths: Iterable[int], device: str = "cpu") -> Run:
    """FP32 steps that all arms share, then steps at the same steady rate, read off at each length."""
    lengths = tuple(lengths)
    return replace(
        branched(shape, rate, warm_steps, lengths[-1], device),
        decay=False,
        lengths=lengths,
        ending_steps=min(LONGEST_ENDING, max(1, lengths[0] // 4)),
        held_out_batches=max(1, HELD_OUT_SEQUENCES // shape.batch),
    )


def at_batch(run: Run, batch: int, rate: float, steps: int) -> Run:
    """From the same warm start, another batch and rate."""
    changed = long_run(replace(run.shape, batch=batch), rate, 0, [steps], run.device)
    return replace(changed, earlier=run.earlier)


@dataclass(frozen=True)
class Setting:
    """A run, and the seeds on which each arm takes it."""

    run: Run
    seeds: Mapping[Arm, range]

    def runs(self) -> dict[tuple[Arm, int], Run]:
        return {
            (arm, seed): for_seed(self.run, seed, weights_only(arm))
            for arm, seeds in self.seeds.items()
            for seed in seeds
        }


def train_settings(settings: Mapping[str, Setting], corpus: Corpus, pool: Pool) -> pd.DataFrame:
    """A row for each setting, arm, dose, seed and length, with its `averaged` and `held_out` loss; NaN if diverged."""
    runs = {(name, *case): run for name, setting in settings.items() for case, run in setting.runs().items()}
    rows = []
    for ((name, arm, seed), run), result in zip(runs.items(), results_of(runs.values(), corpus, pool), strict=True):
        losses = zip(run.lengths or (), result["averaged"].tolist(), result["held_out"].tolist(), strict=True)
        rows += [(name, *arm, seed, *each) for each in losses]
    table = pd.DataFrame(rows, columns=["setting", "arm", "dose", "seed", "steps", "averaged", "held_out"])
    measures = table[["averaged", "held_out"]]
    return table.assign(**measures.mask(measures > DIVERGED_LOSS))
