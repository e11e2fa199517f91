"""What `compare` returns: runs paired by seed, their differences and their curves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..base.names import unknown
from .statistics import Estimate, estimate, summarize

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LABELS = ["arm", "seed", "step"]
MOST_POINTS = 50  # on a curve


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Runs of several arms on shared seeds. Intervals are Student's t over seeds.

    A difference is NaN if one of its runs failed or diverged, since the runs that survive are no fair sample.

    Attributes:
        table: A row for each `arm`, `seed` and `step`, with its `value`, or with a column for each named measure.
            Where a method takes a `measure`, the default is the first.
        errors: The traceback of each (arm, seed) that raised.
    """

    table: pd.DataFrame
    errors: Mapping[tuple[str, int], str] = field(default_factory=dict)

    @property
    def arms(self) -> list[str]:
        """Their names, in order."""
        return list(dict.fromkeys([*self.table.arm.unique(), *(arm for arm, _ in self.errors)]))

    @property
    def measures(self) -> list[str]:
        """The table's columns of values."""
        return [column for column in self.table if column not in LABELS]

    @cached_property
    def failures(self) -> pd.DataFrame:
        """The runs whose `status` is `failed` or `diverged`, each with a `detail`: the traceback, or the step."""
        rows = [(arm, seed, "failed", error) for (arm, seed), error in self.errors.items()]
        spoilt = self.table[~np.isfinite(self.table[self.measures[0]])].drop_duplicates(["arm", "seed"])
        rows += [(run.arm, run.seed, "diverged", f"No finite loss at step {run.step}.") for run in spoilt.itertuples()]
        return pd.DataFrame(rows, columns=["arm", "seed", "status", "detail"])

    def describe_failures(self) -> str:
        """A line for each arm with runs that failed or diverged, and the first one's detail."""
        return "\n".join(
            f"{arm} {status} with {'seeds' if len(runs) > 1 else 'seed'} {', '.join(map(str, runs.seed))}. "
            f"{runs.detail.iloc[0]}"
            for (arm, status), runs in self.failures.groupby(["arm", "status"], sort=False)
        )

    def _curves(self, arm: str, measure: str | None) -> pd.DataFrame:
        """A row for each step and a column for each seed. A run that went wrong has NaN in all of its column."""
        if arm not in self.arms:
            raise ValueError(unknown("arm", arm, map(str, self.arms)))
        if measure is not None and measure not in self.measures:
            raise ValueError(unknown("measure", measure, self.measures))
        curves = self.table[self.table.arm == arm].pivot(
            index="step", columns="seed", values=measure or self.measures[0]
        )
        curves[self._spoilt_seeds(arm)] = math.nan
        return curves

    def _spoilt_seeds(self, *arms: str) -> list[int]:
        return self.failures.seed[self.failures.arm.isin(arms)].unique().tolist()

    def _gaps(self, first: str, second: str, measure: str | None) -> pd.DataFrame:
        ours, theirs = self._curves(first, measure).align(self._curves(second, measure), join="inner", axis=1)
        if ours.columns.empty:
            raise ValueError(f"{first} and {second} share no seed, so they cannot be paired.")
        return ours - theirs

    def paired(self, first: str, second: str, step: int | None = None, measure: str | None = None) -> pd.Series:
        """`first` minus `second` for each seed that both have, at `step` or else the last one."""
        gaps = self._gaps(first, second, measure)
        step = gaps.index.max() if step is None else step
        values = gaps.reindex([step]).iloc[0]
        lacking = values.drop(self._spoilt_seeds(first, second), errors="ignore").isna()
        if lacking.any():
            raise ValueError(
                f"With seed {lacking.idxmax()}, {first} and {second} do not both have a value at step {step}. "
                "Give a `step` that every run has."
            )
        return values

    def difference(
        self, first: str, second: str, step: int | None = None, measure: str | None = None, confidence: float = 0.95
    ) -> Estimate:
        """The `.mean` of `paired`, with its interval from `.low` to `.high`."""
        return estimate(self.paired(first, second, step, measure), confidence)

    def differences(self, against: str, measure: str | None = None) -> pd.DataFrame:
        """Every other arm minus `against`: a row for each `arm` and `step`, with `mean`, `low`, `high` and `seeds`."""
        others = [arm for arm in self.arms if arm != against]
        gaps = {arm: self._gaps(arm, against, measure) for arm in others}
        return _with_intervals(gaps)

    def plot(self, against: str | None = None, measure: str | None = None) -> "Figure":
        """Each arm's mean curve, and below, its paired difference from `against` (the first arm) with a 95% band.

        On a curve of more than 50 steps, a point is the mean of consecutive ones.
        """
        import seaborn as sns
        from matplotlib import pyplot

        against = self.arms[0] if against is None else against
        others = [arm for arm in self.arms if arm != against]
        losses = _with_intervals({arm: _thinned(self._curves(arm, measure)) for arm in self.arms})
        gaps = _with_intervals({arm: _thinned(self._gaps(arm, against, measure)) for arm in others or [against]})
        palette = sns.color_palette("tab10" if len(self.arms) <= 10 else "husl", len(self.arms))
        colours = dict(zip(self.arms, palette, strict=True))
        with sns.axes_style("whitegrid"), pyplot.rc_context({"text.parse_math": False}):
            figure, (above, below) = pyplot.subplots(2, figsize=(5, 5.5), sharex=True, layout="constrained")
            pyplot.close(figure)  # or a notebook would show it twice
            _draw(above, losses, colours, banded=False)
            _draw(below, gaps, colours, banded=True)
            below.axhline(0, color=colours[against], linewidth=1)
            name = measure or self.measures[0]
            above.set_ylabel("loss" if name == "value" else name.replace("_", " "))
            below.set(xlabel="step", ylabel=f"minus {against}")
            below.set_title(f"Paired over {gaps.seeds.min()} seeds, with 95% intervals", loc="left", size="medium")
            labels = [f"{arm} (went wrong: see failures)" if self._spoilt_seeds(arm) else str(arm) for arm in self.arms]
            above.legend([pyplot.Line2D([], [], color=colour) for colour in palette], labels)
        return figure

    def __repr__(self) -> str:
        last = self.table.step.max()
        losses = _with_intervals({arm: self._curves(arm, None).reindex([last]) for arm in self.arms})
        gaps = _with_intervals({arm: self._gaps(arm, self.arms[0], None).reindex([last]) for arm in self.arms})
        shown = losses[["arm", "seeds", "mean"]].copy()
        shown[f"minus {self.arms[0]} [95%]"] = ["", *(f"{Estimate.of(row):.3g}" for _, row in gaps[1:].iterrows())]
        return f"At step {last}:\n{shown.to_string(index=False)}\n{self.describe_failures()}".strip()


def _with_intervals(curves: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """From each arm's steps by seeds, a row for each arm and step."""
    rows = pd.concat(each.melt(ignore_index=False).assign(arm=arm) for arm, each in curves.items())
    return summarize(rows.rename_axis("step").reset_index(), ["arm", "step"], "value").rename(
        columns={"count": "seeds"}
    )


def _thinned(curves: pd.DataFrame) -> pd.DataFrame:
    """Means of consecutive steps, each placed at the last of them."""
    windows = np.arange(len(curves)) * MOST_POINTS // max(len(curves), MOST_POINTS)
    ends = curves.index.to_series().groupby(windows).transform("max")
    return curves.groupby(ends).mean()


def _draw(axes: "Axes", rows: pd.DataFrame, colours: Mapping[str, tuple[float, ...]], banded: bool) -> None:
    is_one_step = rows.step.nunique() == 1
    for place, (arm, own) in enumerate(rows.groupby("arm", sort=False)):
        colour = colours[str(arm)]
        steps = own.step + place / 10 if is_one_step else own.step  # side by side
        axes.plot(steps, own["mean"], color=colour, marker="o" if len(own) < 12 else "", markersize=4)
        if banded and is_one_step:
            axes.vlines(steps, own.low, own.high, color=colour)
            axes.set_xticks([])
        elif banded:
            axes.fill_between(steps, own.low, own.high, color=colour, alpha=0.2, linewidth=0)
