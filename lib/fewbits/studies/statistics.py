"""Means with 95% intervals, and the words that they justify."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

By = str | Sequence[str]


def critical_t(count: Any, confidence: float = 0.95) -> Any:
    """How many standard errors a two-sided interval over `count` values reaches."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, like 0.95, not {confidence!r}.")
    return stats.t.ppf((1 + confidence) / 2, count - 1)


def _half_width(deviation: Any, count: Any, confidence: float) -> Any:
    return critical_t(count, confidence) * deviation / count**0.5


def format_number(value: float, spec: str) -> str:
    """`format`, with one more kind: `%` alone is a percentage to three significant digits."""
    if spec == "%":
        digits = 2 - math.floor(math.log10(abs(100 * value))) if value and math.isfinite(value) else 0
        spec = f".{max(digits, 0)}%"
    return format(value, re.sub(r"^[+ -]?", r"\g<0>z", spec))  # z: no minus sign on a zero


@dataclass(frozen=True)
class Estimate:
    """A mean and its interval. `f"{estimate:.3f}"` prints all three."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, row: Any) -> "Estimate":
        """From a row that holds `mean`, `low` and `high`."""
        return cls(float(row["mean"]), float(row["low"]), float(row["high"]))

    def __format__(self, spec: str) -> str:
        mean, low, high = (format_number(value, spec or ".3g") for value in (self.mean, self.low, self.high))
        return f"{mean} [no interval]" if math.isnan(self.low) else f"{mean} [{low}, {high}]"

    def verdict(self, above: str, below: str, unresolved: str = "not resolved", threshold: float = 0) -> str:
        """`above` or `below` if the whole interval lies on that side of the threshold."""
        return above if self.low > threshold else below if self.high < threshold else unresolved


def estimate(values: pd.Series | Sequence[float], confidence: float = 0.95) -> Estimate:
    """Student's t interval, from independent repeats. To compare two variants, pass their paired differences."""
    series = pd.Series(values, dtype=float)
    mean = series.mean(skipna=False)
    half = _half_width(series.std(skipna=False), len(series), confidence)
    return Estimate(float(mean), float(mean - half), float(mean + half))


def _over_rows(values: pd.Series, method: Callable[[pd.Series], Estimate] = estimate) -> Estimate:
    """A lone row, such as a user's one layer, is no sample of others: it describes itself exactly."""
    return Estimate(*3 * [float(values.iloc[0])]) if len(values) == 1 else method(values)


def geometric_estimate(values: pd.Series | Sequence[float]) -> Estimate:
    """For ratios and times: a ratio and its inverse then agree, and the interval stays above zero."""
    logs = estimate(np.log(pd.Series(values, dtype=float)))
    return Estimate(math.exp(logs.mean), math.exp(logs.low), math.exp(logs.high))


def summarize(frame: pd.DataFrame, by: Sequence[str], value: str, confidence: float = 0.95) -> pd.DataFrame:
    """One row for each group, in order of appearance: `mean`, `low`, `high` and `count`."""
    groups = frame.groupby(list(by), sort=False, dropna=False)[value]
    count = groups.size()
    mean = groups.mean().where(groups.count() == count)  # a NaN must show, not be skipped
    half = _half_width(groups.std(), count, confidence)
    return pd.DataFrame({"mean": mean, "low": mean - half, "high": mean + half, "count": count}).reset_index()


def select(frame: pd.DataFrame, **wanted: object) -> pd.DataFrame:
    """The rows with these values, numbered from 0. A list takes any of its values.

    Two selections subtract by position. `difference_of` also checks that their rows are pairs.
    """
    rows = frame
    for column, value in wanted.items():
        rows = rows[rows[column].isin(value) if isinstance(value, list) else rows[column] == value]
    if rows.empty:
        raise ValueError(f"No row has {wanted}.")
    return rows.reset_index(drop=True)


def mean_of(frame: pd.DataFrame, value: str, /, **wanted: object) -> Estimate:
    """The estimate of a column, over the rows that `select` picks."""
    return _over_rows(select(frame, **wanted)[value])


def _in_order(first: pd.DataFrame, second: pd.DataFrame, sides: Sequence[str]) -> pd.DataFrame:
    """`second` as it is, unless a column shows that its rows do not line up with `first`'s."""
    for column in first.columns.difference(sides):
        is_label = first[column].dtype.kind not in "fb" and first[column].map(repr).nunique() > 1
        if is_label and not first[column].equals(second[column]):
            raise ValueError(
                f"The two sides differ in {column!r}, row for row. Name the columns that pair them, as in by='seed'."
            )
    return second


def _by_labels(first: pd.DataFrame, second: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """`second`, with its rows in the order of their partners in `first`."""
    if first.duplicated(by).any() or second.duplicated(by).any():
        raise ValueError(f"Several rows of one side share their {by}. Name more columns in `by`.")
    partners = first[by].merge(second, on=by)
    if len(partners) != len(first):
        raise ValueError(f"The two sides differ in {by}, so their rows are no pairs. Select what both have.")
    return partners


def _paired(frame: pd.DataFrame, value: str, by: By, wanted: dict[str, object]) -> tuple[pd.Series, pd.Series]:
    sides = [column for column, each in wanted.items() if isinstance(each, tuple)]
    if not sides:
        raise ValueError("Name the two sides in a tuple, as in blocks=('2D', '1D').")
    first, second = (
        select(frame, **{column: each[side] if isinstance(each, tuple) else each for column, each in wanted.items()})
        for side in (0, 1)
    )
    if len(first) != len(second):
        raise ValueError(f"{wanted} picks {len(first)} rows and {len(second)}, which cannot be paired.")
    if by:
        second = _by_labels(first, second, [by] if isinstance(by, str) else list(by))
    else:
        second = _in_order(first, second, [value, *sides])
    return first[value], second[value]


def difference_of(frame: pd.DataFrame, value: str, /, by: By = (), **wanted: object) -> Estimate:
    """First minus second. A tuple names the two: `blocks=("2D", "1D")`. Rows pair in order, or `by` those columns."""
    first, second = _paired(frame, value, by, wanted)
    return _over_rows(first - second)


def change_of(frame: pd.DataFrame, value: str, /, by: By = (), **wanted: object) -> Estimate:
    """First over second, minus 1, paired as in `difference_of`."""
    first, second = _paired(frame, value, by, wanted)
    return _over_rows((first / second).mask(first == second, 1) - 1)  # from 0 to 0 is no change


def ratio_of(frame: pd.DataFrame, value: str, /, by: By = (), **wanted: object) -> Estimate:
    """The geometric mean of first over second, paired as in `difference_of`."""
    first, second = _paired(frame, value, by, wanted)
    return _over_rows((first / second).mask(first == second, 1), geometric_estimate)


def _same_repeats(part: pd.Series, whole: pd.Series) -> pd.Series:
    """`whole` with its repeats in the order of `part`'s. Values without labels pair by position."""
    if len(part) != len(whole):
        raise ValueError(f"A share needs the same repeats on both sides, not {len(part)} and {len(whole)}.")
    is_labelled = all(isinstance(each, pd.Series) and each.index.name is not None for each in (part, whole))
    if not is_labelled or part.index.equals(whole.index):
        return whole
    if not (part.index.is_unique and set(part.index) == set(whole.index)):
        raise ValueError(f"The two sides of a share differ in {part.index.name!r}. Select the repeats that both have.")
    return whole.loc[part.index]


def share(part: pd.Series, whole: pd.Series) -> Estimate:
    """The ratio of two means over the same repeats, with Fieller's interval: none, if `whole` may be zero."""
    pairs = np.array([part, _same_repeats(part, whole)], dtype=float)
    count = pairs.shape[1]
    top, bottom = pairs.mean(1).tolist()
    (top_spread, shared), (_, bottom_spread) = (np.cov(pairs) * critical_t(count) ** 2 / count).tolist()
    # The interval's ends solve square · x² − 2 · middle · x + top² − top_spread = 0.
    square = bottom**2 - bottom_spread
    middle = top * bottom - shared
    if not square > 0:
        return Estimate(top / bottom if bottom else math.nan, math.nan, math.nan)
    reach = math.sqrt(max(0, middle**2 - square * (top**2 - top_spread)))
    return Estimate(top / bottom, (middle - reach) / square, (middle + reach) / square)


def crossing(frame: pd.DataFrame, x: str, value: str, threshold: float = 0) -> dict[str, float]:
    """The least `x` at which the mean of `value` is `perhaps` above a threshold, and `surely`; NaN for none."""
    curve = summarize(frame, [x], value)
    if (curve["count"] == 1).all():  # as in `_over_rows`
        curve = curve.assign(low=curve["mean"], high=curve["mean"])
    perhaps = curve[x][~(curve.high <= threshold)]
    surely = curve[x][curve.low > threshold]
    return {"perhaps": float(perhaps.min()), "surely": float(surely.min()), "last_tried": float(curve[x].max())}
