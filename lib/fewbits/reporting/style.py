"""How figures look: one colour for each variant, type that a phone can show, and the labels of axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ..base.names import look_up
from .words import SUPERSCRIPTS

Colour = tuple[float, float, float]

_BLUE, _ORANGE, _GREEN, _, _PURPLE, _BROWN, _, _GREY, _, _SKY = sns.color_palette("colorblind")
PALETTE = {
    "blue": _BLUE,
    "orange": _ORANGE,
    "green": _GREEN,
    "red": (0.65, 0.08, 0.12),
    "purple": _PURPLE,
    "brown": _BROWN,
    "sky": _SKY,
    "grey": _GREY,
}
BLACK = (0.15, 0.15, 0.15)
# The usual colour of a variant, so that it is the same on every page.
_VARIANTS = {
    "blue": ("1D", "nearest", "requantized, nearest", "FP32, promoted", "e4m3", "on the host"),
    "orange": ("E8M0 floor", "toward-zero", "e5m2"),
    "green": ("NVFP4", "E4M3", "from the original", "true FP32", "e2m1", "on the device, looked up there"),
    "red": ("2D", "FP16", "fp16", "on the device, copied every step"),
    "purple": ("E8M0 ceil", "FP16, promoted", "e3m2"),
    "brown": ("e2m3",),
    "sky": ("stochastic", "requantized, stochastic", "bf16"),
    "grey": ("FP32", "tf32", "e8m0"),
}
COLOURS = {variant: PALETTE[colour] for colour, variants in _VARIANTS.items() for variant in variants}
YARDSTICKS = ("quantization", "stochastic dY, for scale")  # drawn black and dashed

FONT_SIZE = 10  # points: about 10 pixels when a figure of NARROW inches fills a phone's width
NARROW = 5.0  # inches
WIDTH = 9.0  # inches, for a grid of panels
STYLE: dict[Any, Any] = {
    **sns.axes_style("whitegrid"),
    "font.family": "DejaVu Sans",
    "font.size": FONT_SIZE,
    "axes.titlesize": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.92",
    "text.parse_math": False,  # layer names are users' text
}
_MARKERS = "osD^vP<>"


def _most_distinct(taken: Sequence[Colour]) -> Colour:
    """The palette's first free colour, or when it has none, the colour that is farthest from those taken."""
    if free := [colour for colour in PALETTE.values() if colour not in taken]:
        return free[0]
    candidates = [colour for light in (0.3, 0.5, 0.75) for colour in sns.husl_palette(24 + len(taken), l=light)]
    return max(candidates, key=lambda colour: min(math.dist(colour, other) for other in taken))


def _own_colours(variants: Sequence[Any], asked: Mapping[Any, str]) -> dict[Any, Colour]:
    """No two alike. A colour goes to the first variant that asks for it, or else to the first that usually has it."""
    named = PALETTE | {"yardstick": BLACK}
    wishes = [(each, look_up("colour", asked[each], named)) for each in variants if each in asked]
    wishes += [(each, COLOURS[each]) for each in variants if each in COLOURS and each not in asked]
    colours: dict[Any, Colour] = {}
    for variant, colour in wishes:
        if colour not in colours.values():
            colours[variant] = colour
    for variant in variants:
        if variant not in colours:
            colours[variant] = _most_distinct(list(colours.values()))
    return colours


def styles(variants: Sequence[Any], colours: Mapping[Any, str]) -> dict[Any, dict[str, Any]]:
    """Matplotlib's arguments for each variant. `colours` holds names from PALETTE, or `yardstick`."""
    asked = dict.fromkeys(YARDSTICKS, "yardstick") | dict(colours)
    own = _own_colours(variants, asked)
    result: dict[Any, dict[str, Any]] = {}
    for index, variant in enumerate(variants):
        result[variant] = {"color": own[variant], "label": str(variant), "marker": _MARKERS[index % len(_MARKERS)]}
        if asked.get(variant) == "yardstick":
            result[variant] |= {"linestyle": "--", "marker": ""}
    return result


def _tick_label(value: float, kind: str) -> str:
    if "%" in kind:
        return np.format_float_positional(100 * value, 6, fractional=False, trim="-").replace("-", "−") + "%"
    least_plain = 0.1 if "log2" in kind else 1e-4
    if "log" in kind and value > 0 and not least_plain < value < 1e5:
        base = 2 if "log2" in kind else 10
        power = int(np.floor(np.log2(value) / np.log2(base) + 1e-9))
        return f"{value / base**power:.3g}×".removeprefix("1×") + str(base) + str(power).translate(SUPERSCRIPTS)
    return f"{value:,.6g}".replace("-", "−")


def set_scale(axes: Axes, name: str, kind: str, crowded: bool) -> None:
    """`kind` holds any of `log`, `log2` or `symlog` (a log scale that shows zero), and `%`."""
    axis = getattr(axes, f"{name}axis")
    if "symlog" in kind:
        getattr(axes, f"set_{name}scale")("symlog", linthresh=1e-6, linscale=0.7)
    elif "log" in kind:
        base = 2 if "log2" in kind else 10
        getattr(axes, f"set_{name}scale")("log", base=base)
        axis.set_major_locator(LogLocator(base, numticks=5 if name == "x" else 9))
        axis.set_minor_formatter(NullFormatter())
    elif name == "x":
        axis.set_major_locator(MaxNLocator(3 if crowded else 4, steps=[1, 2, 5, 10]))
    if kind:
        axis.set_major_formatter(FuncFormatter(lambda value, _: _tick_label(value, kind)))


def refine_ticks(axes: Axes, scales: tuple[str, str]) -> None:
    """More ticks on a log axis that spans too few decades to label."""
    for axis, kind in zip((axes.xaxis, axes.yaxis), scales, strict=True):
        low, high = axis.get_view_interval()
        if "log" in kind.split() and high < 100 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 30 * low else (1, 3)))
