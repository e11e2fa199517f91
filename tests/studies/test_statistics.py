import math

import pandas as pd
import pytest
import torch
from scipy import stats

from fewbits.reporting import plots, words
from fewbits.studies.errors import error_of_the_mean, relative_error
from fewbits.studies.statistics import Estimate, change_of, crossing, difference_of, estimate, ratio_of, summarize
from fewbits.studies.sweeps import sweep
from fewbits.studies.synthetic import draw


def test_intervals_equal_scipys():
    values = torch.randn(7).tolist()
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    one = estimate(values)
    grouped = summarize(pd.DataFrame({"group": "a", "value": values}), ["group"], "value").iloc[0]
    assert (one.low, one.high) == pytest.approx(expected)
    assert (grouped.low, grouped.high) == pytest.approx(expected)


def test_any_confidence_gives_scipys_interval():
    values = torch.randn(3, 7).double()
    expected = stats.ttest_rel(values[0], values[1]).confidence_interval(0.975)
    one = estimate((values[0] - values[1]).tolist(), confidence=0.975)
    assert (one.low, one.high) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"like 0\.95"):
        estimate([1, 2], confidence=95)


def test_comparisons_are_paired():
    runs = sweep(lambda gain, repeat: {"error": gain * 10**repeat}, gain=[1, 2], repeat=range(3))
    assert change_of(runs, "error", gain=(2, 1)) == Estimate(1, 1, 1)
    assert vars(ratio_of(runs, "error", gain=(1, 2))) == pytest.approx(vars(Estimate(0.5, 0.5, 0.5)))
    assert difference_of(runs, "error", gain=(2, 1)).mean == 37
    with pytest.raises(ValueError, match="cannot be paired"):
        change_of(runs[1:], "error", gain=(2, 1))


@pytest.mark.parametrize(
    ("threshold", "said"),
    [(5, "from K = 10"), (10, "from K = 20, if not 10"), (20, "perhaps from K = 20"), (30, "at no K up to 20")],
)
def test_a_crossing_is_as_sure_as_its_intervals(threshold, said):
    runs = sweep(lambda k, noise: {"error": k + noise}, k=[1, 10, 20], noise=[-0.1, 0, 0.1])
    assert words.onset(crossing(runs, "k", "error", threshold), "K") == said


@pytest.mark.parametrize(
    ("values", "verdict"),
    [([5, 6, 7], "up"), ([-5, -6, -7], "down"), ([-1, 2, 9], "not resolved"), ([3], "not resolved")],
)
def test_a_verdict_needs_the_whole_interval(values, verdict):
    assert estimate(values).verdict("up", "down") == verdict


def test_a_geometric_line_keeps_its_band_above_zero_despite_a_delay():
    times = [1, 1, 1, 16]
    frame = pd.DataFrame([(size, size * time, "work") for size in (1, 2) for time in times], columns=list("xyz"))
    (axes,) = plots.lines(frame, "x", "y", "z", geometric=True, title="", labels=("", "")).axes
    assert axes.lines[0].get_ydata().tolist() == pytest.approx([2, 4])
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() > 0


def test_a_missing_value_is_not_skipped():
    values = [1, 2, math.nan]
    assert math.isnan(estimate(values).mean)
    assert summarize(pd.DataFrame({"group": "a", "value": values}), ["group"], "value")["mean"].isna().all()


def test_estimates_in_words():
    assert f"{estimate([0.03, 0.03]):%}" == "3.00% [3.00%, 3.00%]"
    assert f"{estimate([-1e-9]):+.1%}" == "+0.0% [no interval]"


@pytest.mark.parametrize("bias", [0, 0.05])
def test_planted_bias_and_noise_are_recovered(bias):
    reference = torch.ones(500, 500)
    result = error_of_the_mean((reference + bias + 0.2 * torch.randn(500, 500) for _ in range(24)), reference)
    assert result.draws.tolist() == [1, 2, 4, 8, 16, 24]
    assert result.error.tolist() == pytest.approx([(bias**2 + 0.04 / n) ** 0.5 for n in result.draws], rel=0.01)
    assert result.noise.iloc[-1] == pytest.approx(0.2, rel=0.01)
    assert result.bias.iloc[-1] == pytest.approx(bias, abs=0.005)


def test_relative_error_keeps_its_digits_on_large_tensors():
    x, y = torch.rand(2, 3000, 3000)
    assert relative_error(x, y) == pytest.approx(((x - y).double().norm() / y.double().norm()).item(), rel=1e-6)


def test_heavy_tails_are_students_t():
    assert stats.kstest(draw("heavy-tailed", (200, 200), 0).flatten(), stats.t(4).cdf).pvalue > 0.01
