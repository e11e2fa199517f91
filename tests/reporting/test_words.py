"""The wording of numbers."""

import math

import pytest
from hypothesis import given, strategies as st

from fewbits.reporting import words
from fewbits.studies.statistics import Estimate

NAN = Estimate(math.nan, math.nan, math.nan)


def about(mean, half):
    return Estimate(mean, mean - half, mean + half)


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (words.percent(about(0.0746, 0.00001)), "7.5%"),
        (words.percent(about(0.0746, 0.02)), "7%"),
        (words.percent(0.9999), "nearly 100%"),
        (words.percent(1), "100%"),
        (words.number(about(-0.00213, 0.0014)), "−0.002"),
        (words.number(0.0999), "0.10"),
        (words.number(12345), "12,000"),
        (words.times(about(0.00501, 0.0001)), "1/200 of"),
        (words.times(about(3.24, 0.1)), "3.2 times"),
        (words.times(about(1.1, 0.25)), "between 0.85 and 1.4 times"),
        (words.bound(Estimate(-0.0002, -0.00181, 0.0013)), "0.0019"),
        (words.change(about(-0.24, 0.01), "it"), "lowers it by 24%"),
        (words.change(about(0.01, 0.02), "it"), "changes it by at most 3.0%"),
        (words.change(about(0, 0), "it"), "leaves it unchanged"),
        (words.change(NAN, "it"), "changes it by an unknown amount"),
        (words.change(Estimate(0.1, math.nan, math.nan), "it"), "changes it by an unknown amount"),
        (words.from_to(about(0.24, 0.01), "it", 0.0946, 0.1171), "raises it from 9.5% to 11.7%"),
        (words.from_to(about(0.001, 0.0001), "it", 0.1200, 0.1202), "raises it from 12.00% to 12.02%"),
        (words.from_to(about(-0.3, 0.1), "it", about(0.136, 0.02), about(0.098, 0.01)), "lowers it from 14% to 10%"),
        (words.from_to(about(0.24, 0.3), "it", 0.0946, 0.1171), "changes it by at most 54%"),
        (words.amount(about(-0.0001, 0.0002)), "at most 0.010%"),
        (words.with_interval(about(0.09463, 0.00021), "%"), "9.46% ± 0.03%"),
        (words.with_interval(about(0.00174, 0.00124)), "0.0017 ± 0.0013"),
        (words.with_interval(about(-0.01131, 0.01057)), "−0.0113 ± 0.0106"),
        (words.with_interval(about(0.0011, 0.0022)), "0.001 ± 0.003"),
        (words.size(1_937_811_456), "1.9 GB"),
        (words.size(999_999), "1.0 MB"),
        (words.size(12), "12 bytes"),
        (words.percent(1.04), "104%"),
        (words.percent(-1.04), "−104%"),
        (words.percent(1.001), "just past 100%"),
        (words.percent(0.99999, 4), "nearly 100%"),
        (words.percent(4e-10), "under 0.0001%"),
        (words.percent(1e-6), "0.00010%"),
        (words.percent(0), "0%"),
        (words.number(4e-10), "4.0×10⁻¹⁰"),
        (words.number(-9.99e22), "−1.0×10²³"),
        (words.nats(NAN), "an unknown amount"),
        (words.size(math.nan), "an unknown amount"),
        (words.times(about(1.04, 0.01)), "1.04 times"),
        (words.times(0.996), "0.996 times"),
        (words.times(about(1, 0.002)), "between 0.99 and 1.1 times"),
        (words.times(about(0.005, 0.015)), "at most 0.020 times"),
        (words.times(about(-0.3, 0.8)), "at most 0.50 times"),
        (words.times(Estimate(3, 0.1, 130)), "an unknown multiple of"),
        (words.change(about(0, 4e-10), "it"), "changes it by at most 0.0001%"),
        (words.change(about(0.2, 5), "it"), "changes it by an amount too noisy to tell"),
        (words.change(about(0, 130), "it", words.number, against=0.04), "changes it by an amount too noisy to tell"),
        (words.change(about(0, 0.01), "it", words.number, against=0.04), "changes it by at most 0.010"),
        (words.amount(Estimate(-0.0145, -0.032, 0.003)), "at most 0.30%"),
        (words.amount(about(-0.02, 0.01)), "too little to measure"),
        (words.amount(Estimate(1, 0, math.inf)), "an unknown amount"),
        (words.from_to(about(-0.98, 0.01), "it", about(0.136, 0.02), 0.0026), "lowers it from 14% to 0.26%"),
        (words.from_to(about(1, 0.1), "it", 0.5, 0.998), "raises it from 50% to nearly 100%"),
        (words.with_interval(about(0.99999, 0), "%"), "nearly 100%"),
        (words.with_interval(about(4e-10, 1e-10), "%"), "0% ± 0.0001%"),
        (words.onset(dict.fromkeys(("perhaps", "surely", "last_tried"), 2.0**20), "K"), "from K = 1,048,576"),
        (words.from_to(about(-0.5, 0.1), "it", 2e-8, 0), "leaves it under 0.0001%"),
        (words.listed("abc"), "a, b and c"),
    ],
)
def test_numbers_in_words(said, expected):
    assert said == expected


def read(text):
    return float(text.replace(",", "").replace("−", "-").removesuffix("%"))


@given(st.floats(1e-12, 50) | st.floats(0.9, 1.1))
def test_a_percentage_is_close_and_on_the_right_side_of_a_whole(share):
    said = words.percent(share)
    ranges = {"under 0.0001%": (0, 1e-6), "nearly 100%": (0.99, 1), "just past 100%": (1, 1.01)}
    if said in ranges:
        assert ranges[said][0] < share < ranges[said][1]
    else:
        assert read(said) == pytest.approx(100 * share, rel=0.05)
        assert read(said) != 100 or share == pytest.approx(1, abs=1e-11)


@given(st.floats(-3, 3), st.floats(1e-12, 3))
def test_a_bound_holds_the_whole_interval(mean, half):
    assert read(words.bound(about(mean, half), words.percent)) >= 100 * (abs(mean) + half) * (1 - 1e-11)
