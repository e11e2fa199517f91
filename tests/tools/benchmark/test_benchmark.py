"""The arithmetic of the benchmark's tables."""

import sys

import pandas as pd
import pytest

from fewbits.tools.benchmark import peers, timings


def test_slow_work_keeps_its_fewest_rounds(monkeypatch):
    monkeypatch.setattr(timings, "PATIENCE", 0)
    assert [len(timings.take_turns({"nothing": list}, rounds)) for rounds in (2, 9)] == [2, 3]


def test_cold_starts_are_set_against_warm_ones():
    kernels = ["cached"] * 3 + ["compiled"] * 2
    starts = pd.DataFrame({"kernels": kernels, "first gemm": [1, 2, 9, 10, 20], "first BF16 gemm": [2, 3, 10, 14, 24]})
    assert [row["mean"] for row in timings.cold_over_warm(starts)] == pytest.approx([10, 4])
    assert not list(timings.cold_over_warm(starts[:3]))


def test_an_aim_is_met_or_missed_only_by_a_whole_interval():
    rows = pd.DataFrame({"low": [1, 1, 3], "high": [2, 3, 4], "aim": 2})
    assert timings.against_aims(rows).tolist() == ["met", "undecided", "missed"]


def test_a_peer_that_is_not_installed_is_said_to_be_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmaemu", None)
    assert peers.attempt("mmaemu", "gemm") == "missing: not installed"
