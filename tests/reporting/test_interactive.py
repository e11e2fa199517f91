"""What JupyterLab shows: rich displays, the explorers, refusals and waits."""

import re
import sys
from dataclasses import replace

import ipywidgets
import numba
import pytest
import torch
from IPython import InteractiveShell
from traitlets.config import Config

import fewbits as fb
from fewbits.reporting import explorers, live
from fewbits.studies.synthetic import draw
from support import e4m3

PARAMETERS = "size = 512\nrepeats = 8\nseed = 0"
VALIDATION = """from fewbits.reporting import parameters as p
settings = p.check(globals(), size=p.whole(1, 999), repeats=p.REPEATS, seed=p.SEED)"""


@pytest.mark.parametrize("shape", [(), (5,), (0, 16), (2, 3, 40)])
def test_a_quantized_of_any_shape_shows_its_scheme_and_shapes(shape):
    page = fb.quantize(torch.full(shape, 3.0), "nvfp4")._repr_html_()
    assert "e2m1 in 1×16 blocks, e4m3 scales (nearest) under an fp32 scale per tensor" in page
    assert str(list(shape)) in page


def test_presets_show_their_facts_and_names_stay_text():
    assert re.search(r">largest<.*?>448<", fb.FORMATS["e4m3"]._repr_html_())
    assert re.search(r"dgrad_w<.*?1×128.*?stochastic.*?requantized.*?16 wide", fb.RECIPES["tetrajet-v2"]._repr_html_())
    assert "recorded on H100" in fb.ACCUMULATORS["hopper-wgmma-fp32"]._repr_html_()
    for table in (fb.FORMATS, fb.SCHEMES, fb.RECIPES, fb.ACCUMULATORS):
        for preset in table.values():
            assert "&lt;script&gt;" in replace(preset, name="<script>")._repr_html_()


@pytest.mark.parametrize("accumulator", ["hopper-wgmma-fp32", "hopper-wgmma-fp16", "ada-mma-fp32"])
def test_traced_steps_end_at_gemms_result_and_account_for_it(accumulator):
    a, b = e4m3(torch.randn(2, 200))
    steps = list(explorers.trace_steps(a, b, accumulator))
    assert steps[-1].result == fb.gemm(a[None], b[None], accumulator).item()
    assert sum(sum(step.terms[1:]) for step in steps) == (a.double() @ b.double()).item()
    assert all(step.result == pytest.approx(sum(step.kept), rel=2**-11) for step in steps)


@pytest.mark.parametrize(("number", "dtype"), [(1, torch.half), (2, torch.half), (3, torch.float8_e5m2fnuz)])
def test_amds_steps_are_traced_and_shown(number, dtype):
    (a, b), name = (torch.randn(2, 203) ** 5).to(dtype), f"cdna{number}-mfma-fp32"
    steps = list(explorers.trace_steps(a, b, name))
    assert steps[-1].result == fb.gemm(a[None], b[None], name).item()
    assert all(abs(step.result - sum(step.kept)) <= 2**-22 * sum(map(abs, step.terms)) for step in steps)
    assert any(step.kept != step.terms for step in steps) or number < 3
    assert f"On {'e4m3fnuz' if number == 3 else 'fp16'} operands" in explorers.accumulation_view(
        name, "Gaussian", 8, 2, 0
    )


def test_lost_bits_are_marked():
    assert re.sub("<span.*?>1</span>", "X", explorers._bits(0b101101 / 4, 1.0, 4, -2)) == " 1011|0X"


def opened(explore, monkeypatch):
    """An explorer's controls, and its page."""
    boxes, original = [], ipywidgets.VBox
    monkeypatch.setattr(ipywidgets, "VBox", lambda children: boxes.append(original(children)) or boxes[0])
    explore()
    return boxes[0].children


@pytest.mark.parametrize("explore", [explorers.explore_block, explorers.explore_accumulation])
def test_every_control_changes_the_view(explore, monkeypatch):
    controls, page = opened(explore, monkeypatch)
    for control in controls.children:
        options = control.options if hasattr(control, "options") else range(control.min, control.max + 1)
        views = {page.value}
        for option in list(options)[1:6]:
            control.value = option
            views.add(page.value)
        assert len(views) == min(len(options), 6), control.description
        control.value = options[0]


def test_the_step_slider_ends_at_the_last_step_and_an_overflow_is_said_in_words(monkeypatch):
    controls, page = opened(explorers.explore_accumulation, monkeypatch)
    accumulator, _, scale, step, _ = controls.children
    for name, steps in (("ada-mma-fp32", 32), ("hopper-wgmma-fp16", 16)):
        accumulator.value = name
        assert step.max == steps
    step.value, scale.value = 16, 64
    assert step.value == step.max < 16
    assert f"overflows in step {step.max}," in page.value
    assert not re.search(r"\b(nan|inf)\b", page.value)


def test_clipped_operands_are_counted():
    assert "clips" not in explorers.accumulation_view("hopper-wgmma-fp32", "Gaussian", 8, 1, 0)
    beyond = sum(int((64 * draw("outlier channels", (1, 512), 0, side).abs() > 448).sum()) for side in "ab")
    view = explorers.accumulation_view("hopper-wgmma-fp32", "outlier channels", 64, 1, 0)
    assert f"±448 clips {beyond} of the 1,024 operand values" in view


@pytest.fixture
def shell():
    """IPython, after a notebook's parameters cell."""
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_cell(PARAMETERS, store_history=True)
    yield shell
    InteractiveShell.clear_instance()


def refusal(shell, *cells):
    *_, last = [shell.run_cell(cell, store_history=True) for cell in (*cells, VALIDATION)]
    return last.error_in_exec


@pytest.mark.parametrize(
    "slip",
    [
        PARAMETERS.replace("repeats = 8", "repeat = 4"),
        PARAMETERS.replace("repeats = 8", "REPEATS = 4"),
        PARAMETERS.replace("repeats = 8", "n_reps = 2 * 2"),
        "repeat = 4",
    ],
)
def test_a_misspelt_parameter_is_refused_in_one_sentence_until_it_is_mended(shell, capsys, slip):
    assert "is not a parameter: write 'repeats'" in str(refusal(shell, slip))
    assert len(capsys.readouterr().out.strip().splitlines()) == 1
    assert refusal(shell)
    assert refusal(shell, PARAMETERS.replace("8", "4")) is None
    assert shell.user_ns["settings"]["repeats"] == 4


@pytest.mark.parametrize("line", ["block_size = 32", "Repeats = 4", "width: int = 2 * size", "ARMS, n = [1], 2"])
def test_a_line_added_to_the_parameters_is_refused_until_it_goes(shell, line):
    assert "Unknown parameter" in str(refusal(shell, f"{PARAMETERS}\n{line}"))
    assert refusal(shell)
    assert refusal(shell, PARAMETERS) is None


def test_a_users_own_names_are_not_taken_for_slips(shell):
    parameters = "import math\nhalf = 4\n" + PARAMETERS.replace("8", "2 * half")
    assert refusal(shell, parameters, "colour = 'red'", "SIZES = [1]", "sizes = [size]", "seed = 1") is None


ANSWER = "from fewbits.reporting import report\nreport.answer(f'Measured at {measured}.')"
MEASURE = "measured = 1 / (size - 7)"


def run(shell, *cells):
    """Every cell, whatever became of those before it. Returns the last one's error, as text."""
    *_, last = [shell.run_cell(cell, store_history=True) for cell in cells]
    return str(last.error_before_exec or last.error_in_exec or "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("size = 1000", "size must be"),
        ("N = 256", "Unknown parameter 'N'"),
        ("N = 256; N", "no longer sets size"),
        ("size = large", "parameters cell failed (NameError)"),
        ("size = 25 6", "parameters cell failed (SyntaxError)"),
        ("size = 13", "Not 13."),
        ("size = 7", "a cell failed (ZeroDivisionError), so measured may be left"),
    ],
)
def test_nothing_is_reported_from_an_earlier_runs_values(shell, capsys, line, message):
    cells = [VALIDATION + "\nif size == 13: raise p.ParameterError('Not 13.')", MEASURE, ANSWER]
    assert run(shell, *cells) == ""
    assert "Measured at" in capsys.readouterr().out
    for first in ([PARAMETERS.replace("size = 512", line)], []):
        assert run(shell, *first, *cells)
        said = capsys.readouterr().out
        assert said.count(message) == 1
        assert "Measured at" not in said
    run(shell, "report.figure('any', None)")
    assert capsys.readouterr().out.startswith("Held back")
    assert shell.user_ns["measured"] == 1 / 505
    assert run(shell, "other = 1 + 1") == ""
    capsys.readouterr()
    assert run(shell, PARAMETERS.replace("512", "9"), *cells) == ""
    assert "Measured at 0.5." in capsys.readouterr().out


def test_ordinary_work_in_a_notebook_holds_nothing_back(shell):
    assert run(shell, VALIDATION, MEASURE, "size = 9\nrepeats = 4", VALIDATION, MEASURE, ANSWER) == ""
    assert run(shell, "scratch = typo", "1 +", "", ANSWER) == ""
    assert run(shell, VALIDATION, "measured = typo", MEASURE, ANSWER) == ""
    assert run(shell, "size = 0", VALIDATION, "size = 8", "size", VALIDATION, MEASURE, ANSWER) == ""


def test_compiling_is_announced_while_it_lasts(shell, monkeypatch):
    said = []
    monkeypatch.setattr(live, "status_line", lambda: said.append)
    assert refusal(shell) is None
    helper = numba.njit(lambda x: x + 1)
    kernel = numba.njit(lambda x: 2 * helper(x))
    assert [kernel(1), kernel(2)] == [4, 6]
    assert said == [live.COMPILING, ""]


def test_ipywidgets_may_be_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    explorers.explore_block()
    assert "needs JupyterLab" in capsys.readouterr().out
