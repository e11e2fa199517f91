"""Two ipywidgets explorers for JupyterLab. Each is a function from settings to HTML, which needs no widget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from IPython.display import display

from ..backends.reference import amd_steps
from ..backends.reference.steps import Blas, Factors, Promotion, Step, Truncating, TwoPasses, paired, walk
from ..ops.cast import cast
from ..ops.products.operands import DTYPE_FORMATS
from ..ops.products.plans import plan
from ..ops.quantize import quantize
from ..specs.accumulators import ACCUMULATORS, get_accumulator
from ..specs.formats import FORMATS
from ..specs.kernels import Kernel
from ..specs.modes import ROUNDINGS
from ..specs.schemes import SCHEMES
from ..studies.errors import relative_error
from ..studies.synthetic import DISTRIBUTIONS, draw
from .live import TRANSIENT

BLOCKS = {"1×16": (1, 16), "1×32": (1, 32), "4×4": (4, 4), "16×1": (16, 1), "16×16": (16, 16)}
SHAPE = (16, 32)  # of the block explorer's matrix
DEPTH = 512  # of the accumulation explorer's dot product
LOST = "color: #d1242f; font-weight: bold"
SHOWN_STEPS = 32  # as many rows as the terms of the widest step take
# With its controls, an explorer fits the 930 by 520 pixels that JupyterLab leaves on a screen of 1366 by 768.
_TEXT = '<p style="line-height: 1.3; margin: .3em 0">{}</p>'
_TABLE = (
    '<div style="overflow-x: auto"><table style="font: 10px/1.2 monospace; border-collapse: collapse">{}</table></div>'
)
_GRID = (
    '<div style="overflow-x: auto"><table style="width: 100%; max-width: 110em; border-collapse: collapse; '
    'table-layout: fixed; font: 10px/2 monospace; white-space: nowrap">{}</table></div>'
)


def _table(rows: Sequence[Sequence[str]]) -> str:
    cell = '<td style="padding: 0 .6em; text-align: right; white-space: pre">{}</td>'
    return _TABLE.format("".join(f"<tr>{''.join(map(cell.format, row))}</tr>" for row in rows))


def _in_four_letters(element: float) -> str:
    size = abs(element)
    if 0 < size < 0.1:
        return "≈0"
    if size >= 1000:
        return f"{element / 1000:.0f}k"
    text = f"{element:.0f}" if size >= 10 else f"{element + 0:.2g}"
    return text.replace("0.", ".") if len(text) > 4 else text


def block_view(scheme: str, block: str, rounding: str, values: str, seed: int) -> str:
    """A small matrix's elements, with its blocks outlined and each value shaded by its error."""
    x = draw(values, SHAPE, seed)
    rows, columns = BLOCKS[block]
    q = quantize(x, scheme, (rows, columns), rounding=rounding, seed=seed, backend="torch")
    result = q.dequantize()
    scales = q.tiling.spread(q.scales) * q.tensor_scale
    shades = ((result - x).abs() / x.square().mean().sqrt() * 2).clamp(max=0.8)

    def cell(row: int, column: int) -> str:
        edges = [side for side, on in (("top", row % rows == 0), ("left", column % columns == 0)) if on]
        style = "".join(f"border-{side}: 1px solid #777; " for side in edges)
        style += f"text-align: center; padding: 0 1px; background: rgba(209, 36, 47, {shades[row, column]:.2f})"
        element = q.elements[row, column].item()
        tip = f"{x[row, column]:.4g} becomes {result[row, column]:.4g}, as {element:g} × {scales[row, column]:.4g}"
        return f'<td style="{style}" title="{tip}">{_in_four_letters(element)}</td>'

    grid = "".join(f"<tr>{''.join(cell(row, column) for column in range(SHAPE[1]))}</tr>" for row in range(SHAPE[0]))
    text = (
        f"{escape(scheme)} in {block} blocks: error {relative_error(result, x):.2%}, with {q.bits_per_value:.2f} "
        f"bits a value; {(result == 0).sum()} of {x.numel()} values become zero. These are the elements, redder where "
        f"the error is larger. Point at one for all its digits, and its scale."
    )
    return _TEXT.format(text) + _GRID.format(grid)


@dataclass(frozen=True)
class TracedStep:
    """What one step was given, what it kept of that, and its result."""

    terms: list[float]  # the running sum, then the exact products
    units: list[float]  # each term is cut to a multiple of its own; 0 where nothing is aligned
    kept: list[float]
    result: float

    @property
    def unit(self) -> float:
        return max(self.units)


class _Cut(NamedTuple):
    units: torch.Tensor
    kept: torch.Tensor


def _truncated(terms: torch.Tensor, units: torch.Tensor) -> _Cut:
    return _Cut(units.expand_as(terms), (terms / units).trunc() * units)


def _whole(terms: torch.Tensor) -> _Cut:
    return _Cut(torch.zeros_like(terms), terms)


def _products(a: Factors, b: Factors) -> torch.Tensor:
    return torch.mul(*paired(a.values, b.values))


def _cuts(step: Step, a: Factors, b: Factors, running: torch.Tensor) -> tuple[_Cut, _Cut]:
    """How this kind of step cuts the running sum, and how it cuts the products."""
    if isinstance(step, Truncating):
        products, unit = step.align(a, b, running)
        return _Cut(unit, (running / unit).trunc() * unit), _truncated(products, unit)
    if isinstance(step, amd_steps.Flooring):
        products, units = step.align(a, b)
        kept, shared = step.cut_running(running, units.amax((-1, -2)))
        return _Cut(shared, kept), _truncated(products, units)
    if isinstance(step, amd_steps.Pairwise):
        a, b = step.operands(a, b)
    return _whole(running), _whole(_products(a, b))


def _listed(first: torch.Tensor, others: torch.Tensor) -> list[float]:
    return [first.item(), *others.flatten().tolist()]


def trace_steps(a: torch.Tensor, b: torch.Tensor, accumulator: str) -> Iterator[TracedStep]:
    """The steps of the dot product of two vectors, whose dtype names their format."""
    work = plan(Kernel(get_accumulator(accumulator)), a[None], b[None], None, (None, None))
    step = work.step
    if isinstance(step, TwoPasses | Promotion | Blas):
        raise ValueError(f"{accumulator} is not a single chain of steps. Try hopper-wgmma-fp32.")
    traced = []

    def record(left: Factors, right: Factors, running: torch.Tensor) -> torch.Tensor:
        terms = _listed(running, _products(left, right))
        of_sum, of_products = _cuts(step, left, right, running)
        units = _listed(of_sum.units, of_products.units)[: len(terms)]  # without the padding of a short step
        kept = _listed(of_sum.kept, of_products.kept)[: len(terms)]
        result = step.take(left, right, running)
        traced.append(TracedStep(terms, units, kept, result.item()))
        return result.double()

    walk(record, step.width, work.a, work.b, torch.zeros(1, 1, 1, dtype=torch.float64))
    return iter(traced)


def _bits(value: float, unit: float, top: int, bottom: int) -> str:
    """The bits of |value| from 2^top down to 2^bottom, with a bar above the first that is cut."""
    digits = f"{int(abs(value) / 2.0**bottom):b}".rjust(top - bottom + 1)
    if not unit:
        return digits
    cut = max(0, top - round(math.log2(unit)) + 1)
    return f"{digits[:cut]}|" + digits[cut:].replace("1", f'<span style="{LOST}">1</span>')


def _terms_table(step: TracedStep) -> str:
    if not any(step.terms):
        return "<p>There is nothing to add.</p>"
    top = math.frexp(max(map(abs, step.terms)))[1] - 1
    lowest = min(-(term.as_integer_ratio()[1].bit_length() - 1) for term in step.terms)
    bottom = min(lowest, round(math.log2(step.unit))) if step.unit else lowest
    names = ["running sum", *(f"product {index}" for index in range(1, len(step.terms)))]
    rows = [
        [name, f"{term:.8g}", _bits(term, unit, top, bottom), f"{term - kept:.3g}"]
        for name, term, unit, kept in zip(names, step.terms, step.units, step.kept, strict=True)
    ]
    return _table([["term", "value", "bits kept | bits lost", "lost"], *rows])


def _narrowest(accumulator: str) -> torch.dtype:
    """E4M3 as the hardware has it, or else FP16."""
    takes = get_accumulator(accumulator).datapath_for
    fp8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    return next((dtype for dtype in fp8 if takes(DTYPE_FORMATS[dtype], DTYPE_FORMATS[dtype])), torch.float16)


def _operands(accumulator: str, values: str, scale: float, seed: int) -> tuple[torch.Tensor, int]:
    """Two vectors in the accumulator's narrowest format, and how many values lay beyond its range."""
    dtype = _narrowest(accumulator)
    drawn = scale * torch.cat([draw(values, (1, DEPTH), seed, side) for side in "ab"])
    clipped = int((drawn.abs() > DTYPE_FORMATS[dtype].largest).sum())
    return cast(drawn, DTYPE_FORMATS[dtype]).to(dtype), clipped


def _steps(accumulator: str, values: str, scale: float, seed: int) -> list[TracedStep]:
    """Up to the first that overflows."""
    (a, b), _ = _operands(accumulator, values, scale, seed)
    return list(takewhile(lambda step: math.isfinite(step.terms[0]), trace_steps(a, b, accumulator)))


def _steps_table(steps: Sequence[TracedStep], chosen: int) -> str:
    rows = [["step", "unit", "cut off", "rounded off", "running sum"]]
    first = (chosen - 1) // SHOWN_STEPS * SHOWN_STEPS
    for number, step in enumerate(steps[first : first + SHOWN_STEPS], first + 1):
        name = f"▶ {number}" if number == chosen else str(number)
        unit = f"2^{math.log2(step.unit):.0f}" if step.unit else "none"
        cut = sum(step.terms) - sum(step.kept)
        rounded = sum(step.kept) - step.result
        ends = [f"{rounded:.3g}", f"{step.result:.8g}"] if math.isfinite(step.result) else ["", "overflow"]
        rows.append([name, unit, f"{cut:.3g}", *ends])
    return _table(rows)


def accumulation_view(accumulator: str, values: str, scale: float, step: int, seed: int) -> str:
    """What each step of a dot product of 512 loses, and the bits of one step's terms."""
    (a, b), clipped = _operands(accumulator, values, scale, seed)
    element = DTYPE_FORMATS[a.dtype]
    steps = _steps(accumulator, values, scale, seed)
    step = min(step, len(steps))
    outcome = f"gives {steps[-1].result:.8g}"
    if not math.isfinite(steps[-1].result):
        outcome = f"overflows in step {len(steps)}, where the sum reaches {sum(steps[-1].kept):.8g}, and never recovers"
    exact = (a.double() @ b.double()).item()
    text = f"On {element.name} operands, {escape(accumulator)} {outcome}; their exact sum is {exact:.8g}."
    if clipped:
        text += f" <b>At this scale, ±{element.largest:g} clips {clipped} of the {2 * DEPTH:,} operand values.</b>"
    text += f" The second table has the terms of step {step} of {len(steps)}."
    tables = _steps_table(steps, step) + _terms_table(steps[step - 1])
    return f'{_TEXT.format(text)}<div style="display: flex; gap: 2em">{tables}</div>'


def _explore(view: Callable[..., str], last_step: Callable[..., int] | None = None, **choices: Any) -> Any:
    """Show `view` under a control for each argument: a menu for a list, a slider for a range.

    `last_step` gives the end of the slider `step`, from the other settings.
    """
    fallback = "This explorer needs JupyterLab, with ipywidgets."
    try:
        import ipywidgets as widgets
    except ImportError:
        return display({"text/plain": fallback}, raw=True, metadata=TRANSIENT)
    controls = {
        name: widgets.IntSlider(min=options[0], max=options[-1], description=name)
        if isinstance(options, range)
        else widgets.Dropdown(options=options, description=name)
        for name, options in choices.items()
    }
    page = widgets.HTML(layout={"width": "98%"})

    def refresh(_: object = None) -> None:
        if last_step:
            controls["step"].max = last_step(**{name: each.value for name, each in controls.items() if name != "step"})
        page.value = view(**{name: control.value for name, control in controls.items()})

    for control in controls.values():
        control.style.description_width = "7em"
        control.observe(refresh, "value")
    refresh()
    box = widgets.VBox([widgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"}), page])
    return display(box._repr_mimebundle_() | {"text/plain": fallback}, raw=True, metadata=TRANSIENT)


def explore_block() -> None:
    """Try schemes, block shapes and roundings on one small matrix."""
    schemes = [name for name in SCHEMES if name not in ("fp8-row", "fp8-tensor")]  # fp8-block, in other blocks
    _explore(
        block_view,
        scheme=schemes,
        block=list(BLOCKS),
        rounding=list(ROUNDINGS),
        values=list(DISTRIBUTIONS),
        seed=range(10),
    )


def explore_accumulation() -> None:
    """Follow one dot product through a tensor core: in FP8, or in FP16 on the AMD GPUs that lack it."""
    paths = {name: preset.datapath_for(FORMATS["e4m3"], FORMATS["e4m3"]) for name, preset in ACCUMULATORS.items()}
    chains = sorted((name for name, path in paths.items() if path and not path.two_passes), reverse=True)
    chains += [name for name, preset in ACCUMULATORS.items() if any(path.kind for path in preset.datapaths)]
    _explore(
        accumulation_view,
        lambda **settings: len(_steps(**settings)),
        accumulator=chains,
        values=list(DISTRIBUTIONS),
        scale=[1, 8, 64],
        step=range(1, 33),
        seed=range(10),
    )
