"""Scoring a layer by how much its error under a recipe moves the loss, in running totals of a fixed size."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

from ...files.hub import Layer
from ...ops.cast import derive_seed
from ...ops.matmul import matmul
from ...specs.recipes import Recipe
from .gradients import GRADIENTS, gradient_errors, is_training_recipe

STRETCHES = 8  # each batch's tokens are cut into this many, whose scatter gives an interval
GRADIENT_COLUMNS = [f"{gemm}_{part}" for gemm in GRADIENTS for part in ("bias", "noise")]


@dataclass
class Totals:
    """One layer under one recipe, summed over the tokens so far."""

    tokens: int = 0
    scores: np.ndarray = field(default_factory=lambda: np.zeros(STRETCHES))
    squared_errors: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def gradient_error(self, column: str) -> float:
        """The root mean square over batches, by their tokens. A bias keeps the sign of its estimated square."""
        if not self.tokens:
            return math.nan
        mean = self.squared_errors[column] / self.tokens
        return math.copysign(math.sqrt(abs(mean)), mean)


def token_scores(change: torch.Tensor, dy: torch.Tensor) -> np.ndarray:
    """(dy · Δy)² / 2 for each token: the Fisher estimate of the KL that a `change` Δy in a layer's output adds."""
    return torch.linalg.vecdot(change, dy).cpu().double().numpy() ** 2 / 2


class Tally:
    """A visitor that scores each layer under several recipes. `totals[i]` holds the layers under `recipes[i]`."""

    def __init__(self, recipes: list[Recipe], draws: int, seed: int) -> None:
        self.recipes = recipes
        self.draws = draws
        self.seed = seed
        self.totals: list[dict[str, Totals]] = [defaultdict(Totals) for _ in recipes]

    def measures_gradients(self, recipe: Recipe) -> bool:
        return self.draws > 0 and is_training_recipe(recipe)

    @torch.no_grad()
    def __call__(self, name: str, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor) -> None:
        counted = dy.ne(0).any(1)  # padding has no gradient, and must not set a tensor's scale
        if not counted.any():
            return
        if not counted.all():
            x = x[counted]
            dy = dy[counted]
        exact = x @ w.T
        for recipe, layers in zip(self.recipes, self.totals, strict=True):
            totals = layers[name]
            seed = derive_seed(self.seed, name, totals.tokens)
            scores = token_scores(matmul(x, w, recipe, seed, step=0) - exact, dy)
            if not np.isfinite(scores).all():
                cause = f"it overflows under {recipe.name}"
                if not (exact.isfinite().all() and dy.isfinite().all()):
                    cause = "the model's own values or gradients are not finite there. Run it in BF16 or FP32"
                raise ValueError(f"{name} has no score, because {cause}.")
            totals.tokens += len(x)
            totals.scores += [stretch.sum() for stretch in np.array_split(scores, STRETCHES)]
            if self.measures_gradients(recipe):
                self._add_gradient_errors(Layer(name, w, x, dy), recipe, totals)

    def _add_gradient_errors(self, layer: Layer, recipe: Recipe, totals: Totals) -> None:
        for row in gradient_errors(layer, recipe, self.draws, self.seed):
            for part in ("bias", "noise"):
                signed_square = row[part] * abs(row[part])
                totals.squared_errors[f"{row['gemm']}_{part}"] += signed_square * len(layer.inputs)
