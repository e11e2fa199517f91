"""How far a training recipe's two gradients lie from the true ones, in one layer."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...ops.linear import Stream, checked_recipe, forward_values, multiply
from ...specs.recipes import RECIPES, Recipe, get_recipe
from ...studies.errors import error_of_the_mean

GRADIENTS = ("dgrad", "wgrad")


def is_training_recipe(recipe: Recipe) -> bool:
    """Whether it changes anything in the backward pass."""
    plain = Recipe("plain")
    return any(recipe.settings(gemm) != plain.settings(gemm) for gemm in GRADIENTS)


TRAINING_RECIPES = [name for name, recipe in RECIPES.items() if is_training_recipe(recipe)]


def training_recipe(text: str) -> Recipe:
    """The recipe of that name, which must be one for training."""
    recipe = checked_recipe(text)
    if not is_training_recipe(recipe):
        raise ValueError(f"{text} leaves the gradients alone, so it is no training recipe. Give it in `formats`.")
    return recipe


def gradient_errors(
    layer: Any,
    recipe: str | Recipe,
    draws: int,
    seed: int = 0,
    tokens: int | None = None,
    gemms: Iterable[str] = GRADIENTS,
) -> Iterator[dict[str, Any]]:
    """Compute a layer's gradients many times under a recipe, and split their error into bias and noise.

    The truth is the straight-through gradient of the recipe's own forward pass: dY times the forward W for the input
    (dgrad), and dYᵀ times the forward X for the weight (wgrad).

    Args:
        layer: Has a `name`, and float32 `inputs`, `weight` and `output_gradient`.
        recipe: A training recipe, or its name.
        draws: How many times each gradient is computed, with fresh random numbers. At least 2.
        seed: Of those numbers.
        tokens: Use only this many rows, from the first.
        gemms: Which of the two gradients.

    Yields:
        A row for each `gemm`. `bias` is the error left in the mean of endless draws, and `noise` one draw's scatter
        around that mean, both as shares of the true gradient's norm. Where there is no bias, it scatters around zero.
    """
    recipe = get_recipe(recipe)
    if recipe.dose:
        raise ValueError(f"{recipe.name} is a dose, whose gradients have no bias of their own. Give the plain recipe.")
    x = layer.inputs[:tokens]
    w = layer.weight
    dy = layer.output_gradient[:tokens]
    streams = [Stream(seed, layer.name, step) for step in range(draws)]
    _, seen_x, seen_w = multiply("fprop", x, w, recipe, streams[0])
    operands = {"dgrad": (dy, w, seen_w, recipe.dgrad_w), "wgrad": (dy.T, x, seen_x, recipe.wgrad_x)}
    for gemm in gemms:
        gradient, original, seen, treatment = operands[gemm]
        forward: torch.Tensor = forward_values(seen, x.shape[1], recipe, streams[0])
        source = forward if treatment.source == "requantized" else original
        drawn = (multiply(gemm, gradient, source.T, recipe, stream)[0] for stream in streams)
        after_all_draws = error_of_the_mean(drawn, gradient @ forward).iloc[-1]
        yield {"gemm": gemm, "bias": after_all_draws["bias"], "noise": after_all_draws["noise"]}
