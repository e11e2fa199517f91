"""Is stochastic rounding fair? It must go up as often as it should, and draw for each value anew."""

import math
from typing import NamedTuple

import torch

from .rules import Case, Piece, pieces, spacing_at

FALSE_ALARMS = 5e-7  # at most, for each of the two tests of a sound kernel whose draws are independent
FEWEST_RANDOM_BITS = 8  # so few leave a bias of up to 2^-8 of a step, which is allowed
PLACES = 8  # parts of the gap between two elements, each tested apart: biases of opposite signs must not cancel
MOST_COMPARED = 2**21  # values, among which draws must not repeat
NEARLY_THE_MOST = 0.8


class Bias(NamedTuple):
    """Sizes are in steps between neighbouring elements."""

    values: str  # the group that is furthest from unbiased
    size: float
    limit: float
    overall_limit: float  # of the bias of all values together
    tells_nearest: bool  # whether rounding to nearest would have failed

    @property
    def is_found(self) -> bool:
        return abs(self.size) > self.limit


def _groups() -> dict[str, torch.Tensor]:
    """Which cells of `_tally` each test takes."""
    negative, normal, place = torch.meshgrid(torch.arange(2), torch.arange(2), torch.arange(PLACES), indexing="ij")
    groups = {
        "all values": place >= 0,
        "positive values": negative == 0,
        "negative values": negative == 1,
        "values under the smallest normal element": normal == 0,
        "values nearer their lower neighbour": place < PLACES // 2,
        "values nearer their upper neighbour": place >= PLACES // 2,
    }
    for part in range(PLACES):
        name = f"values from {part}/{PLACES} to {part + 1}/{PLACES} of the way to their upper neighbour"
        groups[name] = place == part
    return {name: cells.flatten() for name, cells in groups.items()}


def _allowed_bias(case: Case) -> float:
    return 2.0**-FEWEST_RANDOM_BITS + case.narrow_slack / case.scheme.element.epsilon


def _draws(piece: Piece, case: Case) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each magnitude's chance of going up, its error in steps, and whether it took a draw."""
    spacing = spacing_at(piece.exact, case.scheme.element)
    chance = (piece.exact / spacing).frac()
    return chance, (piece.found - piece.exact) / spacing, piece.judged & (chance > 0)


def _tally(case: Case) -> torch.Tensor:
    """For each sign, range and place in the gap: the count, the error, its variance, and nearest rounding's error."""
    element = case.scheme.element
    sums = torch.zeros(4, 4 * PLACES, dtype=torch.float64)
    for piece in pieces(case):
        chance, error, is_drawn = _draws(piece, case)
        is_normal = piece.exact >= element.smallest_normal
        cell = (2 * piece.negative + is_normal) * PLACES + (chance * PLACES).long()
        terms = torch.stack([torch.ones_like(chance), error, chance * (1 - chance), chance.round() - chance])
        sums.index_add_(1, cell[is_drawn], terms[:, is_drawn])
    return sums


def measure_bias(case: Case) -> Bias:
    """The mean error of magnitudes in each group, against Bernstein's bound, which holds for any number of values."""
    groups = _groups()
    count, error, variance, error_of_nearest = _tally(case) @ torch.stack(list(groups.values()), 1).double()
    rarity = math.log(2 * len(groups) / FALSE_ALARMS)
    chance = rarity / 3 + (rarity**2 / 9 + 2 * rarity * variance).sqrt()
    limits = chance + count * _allowed_bias(case)

    worst = int((error.abs() / limits).argmax())
    count = count.clamp(min=1)
    return Bias(
        values=list(groups)[worst],
        size=float(error[worst] / count[worst]),
        limit=float(limits[worst] / count[worst]),
        overall_limit=float(limits[0] / count[0]),
        tells_nearest=bool((error_of_nearest.abs() > limits).any()),
    )


def _lagged_sums(x: torch.Tensor) -> torch.Tensor:
    """For each distance from 1 up, the sum of the products of all values that lie so far apart."""
    size = 2 ** (2 * len(x)).bit_length()
    return torch.fft.irfft(torch.fft.rfft(x, size).abs().square(), size)[1 : len(x)]


def find_repeats(case: Case) -> int | None:
    """The distance, along x as it lies in memory, at which values err together beyond chance. None if there is none.

    Values that share a draw do so, in their magnitudes or with their signs. A value is in two of the products for one
    distance, so Bernstein's bound holds for twice the variance and twice the range.
    """
    parts = []
    for piece in pieces(case):
        chance, error, is_drawn = _draws(piece, case)
        signed = torch.where(piece.negative, -error, error)
        parts.append(torch.stack([error, signed, chance * (1 - chance), torch.ones_like(error)]).where(is_drawn, 0))
        if sum(part[0].numel() for part in parts) >= MOST_COMPARED:
            break
    errors, signed_errors, variances, drawn = torch.cat(parts, 1).flatten(1)[:, :MOST_COMPARED].float()
    if len(errors) < 2:
        return None
    rarity = math.log(2 * len(errors) / FALSE_ALARMS)
    variance = _lagged_sums(variances).clamp(min=0)
    limits = (
        2 * rarity / 3 + (4 * rarity**2 / 9 + 4 * rarity * variance).sqrt() + drawn.sum() * _allowed_bias(case) ** 2
    )
    scores = torch.maximum(_lagged_sums(errors), _lagged_sums(signed_errors)) / limits
    if scores.max() <= 1:
        return None
    return int((scores >= NEARLY_THE_MOST * scores.max()).nonzero()[0]) + 1  # the period, and no multiple of it
