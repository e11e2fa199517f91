"""Does stochastic rounding go up as often as it should?"""

import math
from typing import NamedTuple

import torch

from .case import Case
from .elements import pieces, spacing_at

FALSE_ALARMS = 1e-6  # at most, for each call on a sound kernel whose draws are independent
FEWEST_RANDOM_BITS = 8  # so few leave a bias of up to 2^-8 of a step, which is allowed
PLACES = 8  # parts of the gap between two elements, each tested apart: biases of opposite signs must not cancel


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


def _tally(case: Case) -> torch.Tensor:
    """For each sign, range and place in the gap: the count, the error, its variance, and nearest rounding's error."""
    element = case.scheme.element
    sums = torch.zeros(4, 4 * PLACES, dtype=torch.float64)
    for piece in pieces(case):
        spacing = spacing_at(piece.exact, element)
        chance = (piece.exact / spacing).frac()  # of going up
        error = (piece.found - piece.exact) / spacing
        is_normal = piece.exact >= element.smallest_normal
        cell = (2 * piece.negative + is_normal) * PLACES + (chance * PLACES).long()
        terms = torch.stack([torch.ones_like(chance), error, chance * (1 - chance), chance.round() - chance])
        is_drawn = piece.judged & (chance > 0)
        sums.index_add_(1, cell[is_drawn], terms[:, is_drawn])
    return sums


def measure_bias(case: Case) -> Bias:
    """The mean error of magnitudes in each group, against Bernstein's bound, which holds for any number of values."""
    groups = _groups()
    count, error, variance, error_of_nearest = _tally(case) @ torch.stack(list(groups.values()), 1).double()
    rarity = math.log(2 * len(groups) / FALSE_ALARMS)
    chance = rarity / 3 + (rarity**2 / 9 + 2 * rarity * variance).sqrt()
    limits = chance + count * (2.0**-FEWEST_RANDOM_BITS + case.narrow_slack / case.scheme.element.epsilon)

    worst = int((error.abs() / limits).argmax())
    count = count.clamp(min=1)
    return Bias(
        values=list(groups)[worst],
        size=float(error[worst] / count[worst]),
        limit=float(limits[worst] / count[worst]),
        overall_limit=float(limits[0] / count[0]),
        tells_nearest=bool((error_of_nearest.abs() > limits).any()),
    )
