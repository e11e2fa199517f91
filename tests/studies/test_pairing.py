"""Paired statistics pair rows in order or by the labels named, and refuse rows that are no pairs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from fewbits.studies.statistics import Estimate, change_of, difference_of, ratio_of, share

ROWS = pd.DataFrame(
    {"arm": arm, "layer": layer, "seed": seed, "loss": factor * (10 * len(layer) + seed)}
    for arm, factor in (("a", 2), ("b", 1))
    for layer in ("up", "down")
    for seed in range(3)
)


@given(st.permutations(range(len(ROWS))))
def test_the_order_of_the_rows_changes_nothing(order):
    assert change_of(ROWS.iloc[order], "loss", by=["layer", "seed"], arm=("a", "b")) == Estimate(1, 1, 1)


def test_rows_that_do_not_line_up_are_refused_without_by():
    swapped = ROWS.iloc[[1, 0, *range(2, len(ROWS))]]
    with pytest.raises(ValueError, match="by='seed'"):
        change_of(swapped, "loss", arm=("a", "b"))


@pytest.mark.parametrize("statistic", [difference_of, change_of, ratio_of])
def test_as_many_rows_with_other_labels_are_refused(statistic):
    other_seed = ROWS.assign(seed=ROWS.seed.mask((ROWS.arm == "b") & (ROWS.seed == 2), 7))
    with pytest.raises(ValueError, match="differ in 'seed'"):
        statistic(other_seed, "loss", arm=("a", "b"))
    with pytest.raises(ValueError, match="no pairs"):
        statistic(other_seed, "loss", by=["layer", "seed"], arm=("a", "b"))
    with pytest.raises(ValueError, match="Name more columns"):
        statistic(ROWS, "loss", by="seed", arm=("a", "b"))


def test_rows_without_labels_pair_in_their_order():
    rows = pd.DataFrame({"arm": list("abab"), "loss": [3.0, 1.0, 7.0, 5.0], "time": [0.1, 0.2, 0.3, 0.4]})
    assert difference_of(rows, "loss", arm=("a", "b")) == Estimate(2, 2, 2)


def test_a_share_pairs_its_repeats_by_label():
    whole = pd.Series([10.0, 11.0, 12.0], pd.Index([0, 1, 2], name="seed"))
    found = share(whole / 2, whole[::-1])
    assert (found.low, found.high) == pytest.approx((0.5, 0.5))
    with pytest.raises(ValueError, match="differ in 'seed'"):
        share(whole, whole.rename({2: 3}))
    with pytest.raises(ValueError, match="not 2 and 3"):
        share(whole[:2], whole)


def test_a_shares_interval_covers_the_truth_95_times_in_100():
    draws = np.random.default_rng(0).normal([[3], [10]], 1, (1000, 2, 6))
    shares = [share(pd.Series(part), pd.Series(whole)) for part, whole in draws]
    assert np.mean([each.low < 0.3 < each.high for each in shares]) == pytest.approx(0.95, abs=0.02)
