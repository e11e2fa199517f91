"""How often the check of quantizers errs: sound ones and planted faults, written apart from `quantize`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd
import torch

from fewbits.ops.cast import cast
from fewbits.ops.quantize import quantize
from fewbits.specs.formats import FP32, Format
from fewbits.specs.schemes import SCHEMES, Scheme
from fewbits.studies.synthetic import draw, generator
from fewbits.tools.checking.quantizers.diagnosing import diagnose_quantized

GRID_SCHEMES = ("nvfp4", "mxfp4", "mxfp8", "fp8-block")
INPUTS = {"Gaussian BF16": ("Gaussian", torch.bfloat16), "heavy-tailed FP32": ("heavy-tailed", torch.float32)}

Scaling = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # of x, its scale and the global one
Rounder = Callable[[torch.Tensor, Format, torch.Tensor], torch.Tensor]  # of scaled values, a format and draws


def _neighbours(scaled: torch.Tensor, element: Format) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The element toward zero, the one away from zero, and how far each value is from the first to the second."""
    inner = cast(scaled, element, "toward-zero")
    exponent = (torch.frexp(inner.abs().clamp(min=element.smallest_normal)).exponent - 1).float()
    gap = 2**exponent * element.epsilon
    return inner, inner + gap * scaled.sign(), (scaled - inner).abs() / gap


def _away_if(goes_away: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Rounder:
    def rounder(scaled: torch.Tensor, element: Format, draws: torch.Tensor) -> torch.Tensor:
        inner, outer, share = _neighbours(scaled, element)
        return torch.where(goes_away(share, draws), outer, inner)

    return rounder


def _nearest(scaled: torch.Tensor, element: Format, draws: torch.Tensor) -> torch.Tensor:
    return cast(scaled, element)


def _divided(x: torch.Tensor, scale: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x / (scale / gain)


def _by_rough_reciprocals(x: torch.Tensor, scale: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    """As with a GPU's approximate reciprocal: one unit too large, but exact for a power of two."""

    def reciprocal(value: torch.Tensor) -> torch.Tensor:
        return torch.where(torch.frexp(value).mantissa == 0.5, 1 / value, (1 / value).nextafter(2 / value))

    return x * reciprocal(scale * reciprocal(gain))


@dataclass(frozen=True)
class Imitation:
    """A kernel in FP32, by the choices that its author makes."""

    sound: bool = False
    cause: str | None = None  # what the check should name, where it knows the fault
    rounding: str = "nearest"  # what the kernel claims
    scaling: Scaling = _divided
    rounder: Rounder = _nearest
    other_rule: bool = False
    unrounded: bool = False
    swaps_nibbles: bool = False
    skips_last: bool = False  # in finding a block's amax


QUANTIZERS = {
    "divides": Imitation(sound=True),
    "multiplies by a reciprocal": Imitation(sound=True, scaling=lambda x, scale, gain: x * (gain / scale)),
    "applies the two scales in turn": Imitation(sound=True, scaling=lambda x, scale, gain: x * gain * (1 / scale)),
    "uses approximate reciprocals": Imitation(sound=True, scaling=_by_rough_reciprocals),
    "rounds stochastically": Imitation(
        sound=True, rounding="stochastic", rounder=_away_if(lambda share, draws: draws < share)
    ),
    "follows another scale rule": Imitation(cause="another scale rule", other_rule=True),
    "divides by the unrounded scale": Imitation(cause="unrounded scale", unrounded=True),
    "swaps nibbles": Imitation(cause="swapped nibbles", swaps_nibbles=True),
    "truncates": Imitation(cause="truncation", rounder=_away_if(lambda share, _: share > 1)),
    "rounds ties away from zero": Imitation(cause="ties away", rounder=_away_if(lambda share, _: share >= 0.5)),
    "divides in BF16": Imitation(
        cause="16-bit arithmetic", scaling=lambda x, scale, gain: (x.bfloat16() / (scale / gain).bfloat16()).float()
    ),
    "leaves a value out of amax": Imitation(skips_last=True),
    "is not stochastic, though it should be": Imitation(cause="nearest rounding", rounding="stochastic"),
    "draws only 3 random bits": Imitation(
        rounding="stochastic", rounder=_away_if(lambda share, draws: (draws * 8).floor() / 8 + share >= 1)
    ),
}


def _block_scales(ideal: torch.Tensor, amax: torch.Tensor, scheme: Scheme, other_rule: bool) -> torch.Tensor:
    raised = 2 ** ideal.double().log2().ceil().float()
    if scheme.scale == FP32:
        return raised if other_rule else ideal
    if scheme.scale.powers_only:
        exponent = torch.frexp(amax).exponent - 1 - scheme.element.max_exponent
        return raised if other_rule else 2 ** exponent.float()
    return cast(ideal * (17 / 16) if other_rule else ideal, scheme.scale)


def run(kernel: Imitation, x: torch.Tensor, scheme: Scheme, seed: int = 0) -> tuple[torch.Tensor, ...]:
    """The elements, scales and tensor scale of a matrix whose rows are whole blocks, none of them zero."""
    largest = scheme.element.largest
    blocks = x.float().unflatten(-1, (-1, scheme.block[1] or x.shape[-1]))
    amax = (blocks[..., :-1] if kernel.skips_last else blocks).abs().amax(-1, keepdim=True)
    gain = scheme.scale.largest * largest / blocks.abs().max() if scheme.is_two_level else torch.ones(())
    ideal = gain * (amax / largest)
    scales = _block_scales(ideal, amax, scheme, kernel.other_rule)

    scaled = kernel.scaling(blocks, ideal if kernel.unrounded else scales, gain).clamp(-largest, largest)
    draws = torch.rand(scaled.shape, generator=generator("draws", seed))
    elements = kernel.rounder(scaled, scheme.element, draws).flatten(-2)
    if kernel.swaps_nibbles:
        elements = elements.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return elements, scales.squeeze(-1), 1 / gain


def _cell(scheme: Scheme, x: torch.Tensor, seed: int) -> Iterator[dict[str, Any]]:
    ours = quantize(x, scheme).elements
    divided = run(QUANTIZERS["divides"], x, scheme)
    for name, kernel in QUANTIZERS.items():
        if kernel.swaps_nibbles and scheme.element.bits != 4:
            continue
        elements, scales, tensor_scale = run(kernel, x, scheme, seed)
        is_dormant = torch.equal(elements, divided[0]) and torch.equal(scales, divided[1])
        if is_dormant and not kernel.sound and kernel.rounding == "nearest":
            continue  # the fault changed nothing in this output
        found = diagnose_quantized(x, elements, scales, scheme, tensor_scale=tensor_scale, rounding=kernel.rounding)
        yield {
            "quantizer": name,
            "sound": kernel.sound,
            "differing": (elements != ours).double().mean().item(),
            "status": found.status,
            "named": kernel.cause in found.causes,
        }


def measure(seeds: Sequence[int], shape: tuple[int, int] = (128, 256)) -> pd.DataFrame:
    """A row for each scheme, kind of input, seed and quantizer, but for faults that left their output unchanged.

    `differing` is the share of elements that are not those of `quantize`. `named` is whether the verdict gave the
    planted cause. The rows of `shape` must be a multiple of 128 long.
    """
    rows = []
    for scheme, inputs, seed in product(GRID_SCHEMES, INPUTS, seeds):
        distribution, dtype = INPUTS[inputs]
        x = draw(distribution, shape, "quantizer", seed).to(dtype)
        labels = {"scheme": scheme, "inputs": inputs, "seed": seed}
        rows += [labels | row for row in _cell(SCHEMES[scheme], x, seed)]
    return pd.DataFrame(rows)


def summarize(grid: pd.DataFrame) -> pd.DataFrame:
    """A row for each quantizer: how many of its cases failed the check, and in how many the cause was named."""
    grid = grid.assign(failed=grid.status != "consistent")
    counts = grid.groupby(["quantizer", "sound"]).agg(
        cases=("failed", "size"), failed=("failed", "sum"), named=("named", "sum"), most_differing=("differing", "max")
    )
    order = [name for name in QUANTIZERS if name in set(grid.quantizer)]
    return counts.reset_index("sound").loc[order].reset_index()
