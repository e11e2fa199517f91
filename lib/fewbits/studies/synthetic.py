"""Seeded random tensors."""

from collections.abc import Callable

import torch

from ..ops.cast import derive_seed

OUTLIER_SPACING = 100
OUTLIER_GAIN = 20


def generator(*keys: object) -> torch.Generator:
    """A source of random numbers that depends only on the keys."""
    return torch.Generator().manual_seed(derive_seed(*keys))


def _gaussian(shape: tuple[int, int], source: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, generator=source)


def _uniform(shape: tuple[int, int], source: torch.Generator) -> torch.Tensor:
    return torch.rand(shape, generator=source)


def _heavy_tailed(shape: tuple[int, int], source: torch.Generator) -> torch.Tensor:
    """Student's t with 4 degrees of freedom."""
    squares = torch.stack([_gaussian(shape, source).square() for _ in range(4)])
    return _gaussian(shape, source) / squares.mean(0).sqrt()


def _outlier_channels(shape: tuple[int, int], source: torch.Generator) -> torch.Tensor:
    """Gaussian, with one column in 100 made 20 times larger."""
    x = _gaussian(shape, source)
    x[:, torch.randperm(shape[1], generator=source)[::OUTLIER_SPACING]] *= OUTLIER_GAIN
    return x


DISTRIBUTIONS: dict[str, Callable[[tuple[int, int], torch.Generator], torch.Tensor]] = {
    "Gaussian": _gaussian,
    "uniform": _uniform,
    "heavy-tailed": _heavy_tailed,
    "outlier channels": _outlier_channels,
}


def draw(distribution: str, shape: tuple[int, int], *keys: object) -> torch.Tensor:
    """A float32 matrix that depends only on the arguments."""
    return DISTRIBUTIONS[distribution](shape, generator(distribution, shape, *keys))


def draw_weight(distribution: str, size: int, *keys: object) -> torch.Tensor:
    """A square matrix rounded to BF16, as weights are stored."""
    return draw(distribution, (size, size), *keys).bfloat16().float()
