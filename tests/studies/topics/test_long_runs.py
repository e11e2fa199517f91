"""Long runs: what is read off them, how their jobs are kept, and how findings are judged."""

import math
from dataclasses import replace

import distributed
import pandas as pd
import pytest

import fewbits as fb
from fewbits.files.corpus import STANDARD_LIBRARY, Corpus
from fewbits.studies.jobs import Pool, Store
from fewbits.studies.models.transformer import Shape, Trainee, split_corpus, train_to_each_length
from fewbits.studies.timing import threads
from fewbits.studies.topics import long_runs
from fewbits.studies.topics.literature import judge_claims, tally
from fewbits.studies.topics.long_effects import COST, GAIN, LEAD, SAVING, Outcome
from fewbits.studies.topics.long_runs import MATCHED, ORIGINAL, SQUARE, STOCHASTIC, Setting, train_settings
from pinned import linear_layer, training_step, values
from support import InProcess, assert_same_bits

CORPUS = Corpus("pangram", b"pack my box with five dozen liquor jugs. " * 900)
RUN = replace(long_runs.long_run(Shape(32, 1, 16, 4), 0.005, 3, [8, 12]), held_out_batches=2)
SETTINGS = {"small": Setting(RUN, {MATCHED: range(2), STOCHASTIC: range(1)})}
ALONE = replace(RUN, earlier=None, recipe=long_runs.weights_only(STOCHASTIC))


def test_reading_off_a_shorter_length_changes_nothing_after_it():
    both = train_to_each_length(ALONE, CORPUS.content)
    for index, length in enumerate(RUN.lengths):
        one = train_to_each_length(replace(ALONE, lengths=(length,)), CORPUS.content)
        assert [both[measure][index] for measure in both] == [one[measure][0] for measure in both]


def test_a_length_ends_with_its_own_decay():
    training, held_out = split_corpus(CORPUS.content)
    trainee = Trainee.starting(ALONE, None)
    losses = [trainee.learn(training, step, share * RUN.rate) for step, share in enumerate([1] * 7 + [0.5])]
    found = train_to_each_length(ALONE, CORPUS.content)
    assert found["held_out"][0] == trainee.score(held_out)
    assert found["averaged"][0] == pytest.approx(sum(losses[3:6]) / 3, rel=1e-12)


@pytest.mark.parametrize(("arm", "is_matched"), [(MATCHED, True), (SQUARE, True), (ORIGINAL, False)])
def test_only_the_weights_are_quantized(arm, is_matched):
    recipe = long_runs.weights_only(arm)
    layer = linear_layer()
    forward_weight = fb.fake_quantize(layer.weight, recipe.fprop_w.scheme)
    _, dx, dw = training_step(fb.convert(layer, recipe))
    assert_same_bits(dw, training_step(linear_layer())[2])
    assert dx.allclose(values(40, 24, seed=5) @ forward_weight, atol=1e-4) == is_matched


def test_dask_gives_the_same_table_and_stored_jobs_need_no_warm_start(tmp_path):
    with threads(1):  # as a worker has
        expected = train_settings(SETTINGS, CORPUS, InProcess())
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster, threads(1):
        first = Pool(Store(tmp_path), cluster.scheduler_address)
        pd.testing.assert_frame_equal(train_settings(SETTINGS, CORPUS, first), expected, check_exact=True)
    assert first.origin() == ""
    for warm_start in sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_size)[-2:]:
        warm_start.unlink()
    again = Pool(Store(tmp_path), workers=1)
    pd.testing.assert_frame_equal(train_settings(SETTINGS, CORPUS, again), expected, check_exact=True)
    assert len(list(tmp_path.iterdir())) == 3
    assert again.origin().startswith("All 3 jobs were stored")


def test_kept_jobs_of_another_pythons_library_are_refused_before_any_training(tmp_path):
    (tmp_path / "corpus.txt").write_bytes(b"\xef\xbb\xbf0123 the library of Python 2.7\r\n")
    with pytest.raises(ValueError, match=r"trained on the library of Python 2\.7, and this Python's library differs"):
        train_settings(SETTINGS, replace(CORPUS, name=STANDARD_LIBRARY), Pool(Store(tmp_path)))
    assert not list(tmp_path.glob("*.job"))


def test_effects_are_differences_on_common_seeds():
    extra = {("unquantized", 1): -0.1, ("same-axis", 1): 0, ("2d", 1): 0.03, ("1d", 1): 0.01, ("1d", 4): 0.16}
    extra["requant", 4] = 0.08
    rows = [
        (arm, dose, seed, steps, *2 * [5 + seed - 0.2 * math.log(steps) + more])
        for (arm, dose), more in extra.items()
        for seed in range(2 if dose > 1 else 3)
        for steps in (10, 100)
    ]
    outcome = Outcome(pd.DataFrame(rows, columns=["arm", "dose", "seed", "steps", "averaged", "held_out"]))
    assert [outcome.effect(each).mean() for each in (GAIN, COST, LEAD)] == pytest.approx([0.03, 0.01, 0.02])
    assert outcome.extrapolated(COST, 4).tolist() == pytest.approx([0.01, 0.01])
    assert (outcome.has(SAVING), outcome.has(SAVING, 4)) == (False, True)
    assert outcome.share_of_fp4(outcome.effect(GAIN)).mean == pytest.approx(0.03 / 0.13)
    assert outcome.extra_training(outcome.effect(GAIN)).mean == pytest.approx(math.exp(0.03 / 0.2) - 1)


def test_a_finding_is_judged_once_by_its_size_as_well_as_its_sign():
    def claim(better, worse):
        return dict(source="s", url="u", setting="", finding="", checked=True, better=better, worse=worse)  # noqa: C408

    base = pd.Series([1.0, 5, 9])
    long = {"unquantized": base, "a": base + 0.1, "tiny": base + 0.1 - 4e-6, "b": base + 0.11}
    short = {"a": base + 1, "b": base, "c": base}
    claims = [claim("a", "tiny"), claim("a", "b"), claim("a", "c"), claim("a", "d")]
    table = judge_claims(claims, {"long": long, "short": short})
    assert table.ours.tolist() == ["no material effect here", "agrees", "disagrees", "not run"]
    assert table.experiment[:3].tolist() == ["long", "long", "short"]
    assert "these runs agree with 1, disagree with 1 and find no material effect for 1." in tally(table)
    assert tally(table[3:]) == "No published finding speaks of these variants."
