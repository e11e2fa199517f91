"""Putting a model's linear layers under a recipe, and taking them out again."""

import warnings
from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import nn

from ..ops.linear import checked_recipe
from ..ops.matmul import check_seed
from ..specs.attention_recipes import AttentionRecipe
from ..specs.recipes import Recipe
from .attention_layers import convert_attention, revert_attention
from .experts import separate_experts
from .layer_names import Patterns, by_kind
from .quantized_forward import convert_layer, revert_layer
from .survey import Matrix, matched, notable_size, survey

Model = TypeVar("Model", bound=nn.Module)
Recipes = str | Recipe | Mapping[str, str | Recipe | None]


class ConversionWarning(UserWarning):
    """`convert` leaves unquantized a layer that it was asked to quantize."""


def _assign(matrices: list[Matrix], recipe: Recipes, skipped: list[Matrix]) -> dict[Matrix, Recipe]:
    """The recipe that each matrix is asked to take. A head or a router takes only a pattern that names nothing else."""
    recipes = recipe if isinstance(recipe, Mapping) else {"*": recipe}
    asked: dict[Matrix, Recipe | None] = {}
    for pattern, given in recipes.items():
        chosen = matrices if pattern == "*" else matched(matrices, pattern, "recipe")
        if given is None:
            asked |= dict.fromkeys(chosen)
            continue
        is_on_purpose = pattern != "*" and all(each.role for each in chosen)
        takers = [each for each in chosen if is_on_purpose or not each.role]
        asked |= dict.fromkeys(takers, checked_recipe(given))
    asked |= dict.fromkeys(skipped)
    return {each: taken for each, taken in asked.items() if taken}


def _listed(matrices: Iterable[Matrix]) -> str:
    return ", ".join(by_kind(each.name or "the model itself" for each in matrices))


def _unreached(asked: Iterable[Matrix], large: int) -> list[str]:
    """Sentences on what was asked for and cannot be reached. A matrix outside any layer counts from `large` values."""
    by_obstacle: dict[str, list[Matrix]] = {}
    for each in asked:
        if each.obstacle and (each.layer is not None or each.role or each.size >= large):
            by_obstacle.setdefault(each.obstacle, []).append(each)
    return [f"Left unquantized ({obstacle}): {_listed(members)}." for obstacle, members in by_obstacle.items()]


def _why_no_layer(matrices: list[Matrix], asked: Mapping[Matrix, Recipe]) -> str:
    if asked:
        return " ".join([*_unreached(asked, large=0), "Call fb.matmul there."])
    layers = [each for each in matrices if each.layer is not None]
    if not layers:
        return "The model has no nn.Linear or Conv1D."
    if all(each.role for each in layers):
        example = {layers[0].name: "nvfp4"}
        return f"It has only heads and routers: {_listed(layers)}. To quantize one, name it in the recipe: {example}."
    return "Every one is skipped. Skip fewer, or call fb.revert(model)."


def _plan(model: nn.Module, recipe: Recipes, skip: Patterns, also_skip: Patterns) -> dict[Matrix, Recipe | None]:
    """Every matrix with the recipe that it is to take, or None. Warns or refuses, and changes nothing."""
    matrices = survey(model)
    skipped = matched(matrices, skip, "skip") + matched(matrices, also_skip, "also_skip")
    asked = _assign(matrices, recipe, skipped)
    if all(each.obstacle for each in asked):
        raise ValueError(f"The recipe reaches no layer. {_why_no_layer(matrices, asked)}")
    for sentence in _unreached(asked, notable_size(matrices)):
        warnings.warn(f"{sentence} Call fb.matmul there, or accept it with `skip`.", ConversionWarning, stacklevel=3)
    return {each: None if each.obstacle else asked.get(each) for each in matrices}


def convert(
    model: Model,
    recipe: Recipes | None = None,
    skip: Patterns | None = None,
    seed: int = 0,
    *,
    also_skip: Patterns = (),
    attention: str | AttentionRecipe | None = None,
) -> Model:
    """Put every `nn.Linear`, `Conv1D` and fused expert of a model under a recipe, in place.

    Output heads and routers are left alone, unless a pattern of the recipes names nothing else. Parameters and
    `state_dict` keys stay as they are. A second `recipe` replaces the first and restarts the random draws, and a second
    `attention` replaces the first; neither undoes the other. A `ConversionWarning` names each layer that cannot be
    reached, and a recipe that reaches none is an error.

    Args:
        model: Any `nn.Module`.
        recipe: A `Recipe`, or whatever `get_recipe` takes: a training recipe like `"nvidia-nvfp4"`, or a deployment
            scheme like `"nvfp4"`. Or a mapping from patterns to recipes or None, in which the last match wins.
        skip: Patterns of further layers to leave alone. A layer's exact name means that layer. Any other pattern
            matches whole dotted parts of names, with `*` for anything: `o_proj`, `layers.0`, `mlp.*_proj`.
        seed: Fixes the random signs and the draws of stochastic rounding.
        also_skip: More patterns, as for `skip`.
        attention: An attention recipe for every attention layer of a Hugging Face model. It may be given alone.

    Returns:
        The same model.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
        >>> model = fb.convert(model, "nvidia-nvfp4", skip="2")
        >>> model(torch.randn(16, 32)).sum().backward()
        >>> [row.recipe for row in fb.coverage(model).rows]
        ['nvidia-nvfp4', None]
    """
    check_seed(seed)
    if recipe is None and attention is None:
        raise ValueError("Give a recipe, or `attention`, or both. fb.revert(model) undoes a conversion.")
    if recipe is None and (skip or also_skip):
        raise ValueError("`skip` and `also_skip` do not apply to attention. Give a recipe too, or leave them out.")
    with separate_experts(model):
        plan = {} if recipe is None else _plan(model, recipe, () if skip is None else skip, also_skip)
        if attention is not None:
            convert_attention(model, attention)  # the last step that can refuse
        for matrix, taken in plan.items():
            revert_layer(matrix.owner)
            if taken:
                convert_layer(matrix.layer, taken, matrix.name, int(seed))
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place. The weights stay as they now are.

    If a layer's `forward` was wrapped after the conversion, the wrapper stays and the layer no longer quantizes.

    Args:
        model: Any `nn.Module`, converted or not.

    Returns:
        The same model.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> layer = fb.convert(torch.nn.Linear(32, 8), "mxfp8")
        >>> fb.coverage(fb.revert(layer)).share
        0.0
    """
    with separate_experts(model):
        for each in survey(model):
            revert_layer(each.owner)
    revert_attention(model)
    return model
