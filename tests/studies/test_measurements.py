"""The stored long runs: their figures, who may use them, and measuring them again."""

import ast
from dataclasses import replace

import nbformat
import pandas as pd
import pytest

import fewbits as fb
from fewbits.files.corpus import STANDARD_LIBRARY, Corpus, read_corpus
from fewbits.reporting import report
from fewbits.runner import cli
from fewbits.studies import measurements
from fewbits.studies.language.training import Training
from fewbits.studies.measurements import SETTINGS, comparison_of, read_measurements, stored_runs
from fewbits.studies.statistics import select
from support import ROOT

LONG = Training(Corpus(STANDARD_LIBRARY, b""), [400], 100, 0.001, batch=4)
W = "unquantized *_w.scheme=nvfp4"


@pytest.mark.parametrize(
    ("first", "second", "seeds", "mean", "low"),
    [
        ("2D", "1D, no mismatch", 30, 0.007519397978429443, 0.0070426305171616),
        ("1D", "1D, no mismatch", 30, 0.0009815579580538063, 0.0005810432882266507),
        ("1D", "1D, requantized", 4, 0.0012806386598432917, 2.0741840227415324e-05),
        ("1D ×4", "1D, requantized ×4", 8, 0.010595405949185621, 0.008200201451554093),
    ],
)
def test_the_files_give_the_figures_that_68f8801_published(first, second, seeds, mean, low):
    runs = comparison_of(select(read_measurements("weights"), width=64))
    found = runs.difference(first, second, measure="averaged")
    assert (len(runs.paired(first, second)), found.mean, found.low) == pytest.approx((seeds, mean, low), abs=1e-12)


def test_stored_rows_go_by_their_recipe_and_settings_and_never_by_name():
    assert stored_runs("weights", LONG, {"mine": W, "2D": f"{W} *_w.block=8x8"}).arm.unique().tolist() == ["mine"]
    for changes in ({"batch": 8}, {"rate": 0.002}, {"depth": 3}, {"corpus": Corpus("mine.txt", b"")}):
        assert stored_runs("weights", replace(LONG, **changes), {"1D": W}).empty
    with pytest.raises(ValueError, match="several settings"):
        comparison_of(read_measurements("weights"))


def run_cells(name, monkeypatch, edit=lambda source: source, **parameters):
    """The notebook's variables and answer, with stored rows standing in for its own training."""

    def compare(train, arms, seeds, **_):
        rows = stored_runs("weights", LONG, arms).query("step <= 1000 and seed < 3")
        return fb.Comparison(rows[["arm", "seed", "step", "held_out", "averaged"]])

    answers = []
    monkeypatch.setattr(fb, "compare", compare)
    monkeypatch.setattr(report, "answer", lambda text, **parts: answers.append(parts | {"text": text}))
    monkeypatch.setattr(report, "figure", lambda *_: None)
    variables = {}
    for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4).cells:
        if cell.cell_type == "code":
            exec(compile(ast.parse(edit(cell.source)), name, "exec"), variables)
            variables |= parameters if "parameters" in cell.metadata.get("tags", []) else {}
    return variables, answers[0]


@pytest.mark.parametrize(("name", "opening"), [("11_mismatch", "1D. "), ("14_backward_weight", "Probably. ")])
def test_only_a_default_run_answers_from_the_stored_runs_and_it_says_so(name, opening, monkeypatch):
    _, answer = run_cells(name, monkeypatch)
    assert answer["text"].startswith(opening)
    assert answer["trust"].startswith("Measured earlier, and stored")
    for other in ({"seeds": 4}, {"batch": 8}):
        variables, answer = run_cells(name, monkeypatch, **other)
        assert variables["runs"] is variables["own"]
        assert "stored" not in " ".join(answer.values())


def test_an_arm_is_one_more_line(monkeypatch):
    line = '"1D": W,\n    "mine": f"{W} dgrad_w.source=requantized",'
    variables, _ = run_cells("11_mismatch", monkeypatch, lambda source: source.replace('"1D": W,', line))
    assert "mine" in set(variables["figure"].rows.arm)


def test_rows_are_measured_again_from_their_own_settings(tmp_path, monkeypatch, capsys):
    small = {
        "width": 32,
        "depth": 1,
        "context": 8,
        "held_out_batches": 1,
        "ending_steps": 1,
        "warm_steps": 2,
        "step": 3,
    }
    rows = select(read_measurements("batches"), arm=["2D", "1D ×4"], batch=4, seed=[0, 1]).assign(**small)
    out = tmp_path / "fresh.csv"
    assert cli.main(["measure", "wieghts", str(out)]) == 2
    assert "Did you mean 'weights'" in capsys.readouterr().err
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(measurements, "read_measurements", lambda name: rows)
    assert [cli.main(["measure", "batches", str(out)]) for _ in range(2)] == [0, 2]  # it overwrites nothing
    fresh = pd.read_csv(out)
    pd.testing.assert_frame_equal(fresh[["arm", "seed", *SETTINGS]], rows[["arm", "seed", *SETTINGS]])
    train = Training(read_corpus("default"), [3], **{name: rows[name].tolist()[0] for name in SETTINGS})
    expected = train(fb.dosed(W, f"{W} dgrad_w.block=16x1", 4), 1)[3]
    assert fresh.iloc[-1][list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)
    assert set(fresh.commit).isdisjoint(rows.commit)
