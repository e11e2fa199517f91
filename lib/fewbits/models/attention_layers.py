"""Routing a Hugging Face model's attention through `attention`, or past an observer, by transformers' own interface.

Each attention layer gets a copy of its config that names our function. The model's config stays as it is, so the
model makes its masks as before, and another model that shares the config is untouched.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ..ops.attention.attention import attention
from ..ops.attention.masks import visible
from ..specs.attention_recipes import AttentionRecipe, get_attention_recipe
from .layer_names import named_modules

IMPLEMENTATION = "fewbits"

# By the names that transformers gives them, as arguments or as a layer's attributes.
_SPARSE = {"indices": "a sparse choice of keys", "block_indices": "a sparse choice of keys"}
_NOT_MODELLED = _SPARSE | {"position_bias": "a bias on the scores", "head_mask": "a mask on the heads"}
_NOT_MODELLED |= dict.fromkeys(("softcap", "attn_logit_softcapping"), "a soft cap on the scores")
_NOT_MODELLED |= dict.fromkeys(("s_aux", "sinks"), "learned sinks")


@dataclass(frozen=True)
class AttentionCall:
    """What a layer hands to transformers' attention interface.

    Attributes:
        q: Detached, and `[batch, heads, tokens, channels]`.
        k: Likewise, with the KV heads, and with any cache.
        v: As `k`.
        scale: What the scores are multiplied by.
        is_causal: What the layer says of itself. A mask of four axes overrules it.
        mask: In the form that the `implementation` takes, or None.
        options: The other arguments, such as `sliding_window` and `softcap`.
        implementation: Such as "sdpa", "eager" or "flash_attention_2".
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float
    is_causal: bool
    mask: Any
    options: dict[str, Any]
    implementation: str


@dataclass(eq=False)
class _Route:
    """Where one layer's attention goes. `config` is the layer's own."""

    config: Any = field(repr=False)
    recipe: AttentionRecipe | None = None
    observers: list[Callable[[AttentionCall], None]] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"observers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _register()  # the process that unpickles a model may never have converted one


def unseen() -> Any:
    """A context that hides an observer's work from selective checkpointing, which would count it as the model's."""
    return _disable_current_modes()


def _register() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, torch._disable_dynamo(_routed))


def _names_in_forward(module: nn.Module) -> dict[str, Any]:
    """The globals that a layer's `forward` uses."""
    forward = inspect.unwrap(type(module).forward)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    return {name: forward.__globals__[name] for name in names if name in forward.__globals__}


def attention_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that call transformers' attention interface, by name."""
    names: dict[nn.Module, str] = {}
    for name, module in named_modules(model):
        if hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(module):
            names.setdefault(module, name)
    return {name: module for module, name in names.items()}


def other_attention_layers(model: nn.Module) -> list[str]:
    """The names of layers whose class says that they are attention, and that do not call that interface."""
    reached = set(attention_layers(model).values())
    return [
        name
        for name, module in named_modules(model)
        if type(module).__name__.endswith("Attention") and reached.isdisjoint(module.modules())
    ]


def _route(module: Any) -> _Route:
    if "_fewbits_route" not in vars(module):
        _register()
        module._fewbits_route = _Route(module.config)
        module.config = copy.copy(module.config)
        module.config._attn_implementation_internal = IMPLEMENTATION  # the public setter would reach shared sub-configs
    return module._fewbits_route


def _release(module: Any) -> None:
    route = vars(module).get("_fewbits_route")
    if route and not (route.recipe or route.observers):
        module.config = route.config
        del module._fewbits_route


def _refuse(settings: dict[str, Any], unwanted: dict[str, str]) -> None:
    for name, what in unwanted.items():
        if settings.get(name) is not None:
            raise ValueError(f"This model's attention has {what}, which fewbits does not model. Leave `attention` out.")


def _check_masks(config: Any) -> None:
    if config._attn_implementation not in ("sdpa", "eager", None):
        raise ValueError(
            f"Cannot read the masks of {config._attn_implementation}. Call model.set_attn_implementation('sdpa')."
        )


def _own_attention(module: Any, config: Any, *arguments: Any, **options: Any) -> Any:
    """What the layer would have called."""
    _refuse(options, _SPARSE)  # such a layer chooses by its implementation's name how to pass them
    names = _names_in_forward(module)
    if config._attn_implementation in ("eager", None):
        if getattr(module, "reorder_and_upcast_attn", False):
            raise ValueError("This layer bypasses the attention interface. Call model.set_attn_implementation('sdpa').")
        function = next(each for name, each in names.items() if name.endswith("attention_forward"))
    else:
        function = names["ALL_ATTENTION_FUNCTIONS"][config._attn_implementation]
    routed = module.config
    module.config = config
    try:
        return function(module, *arguments, **options)
    finally:
        module.config = routed


def _routed(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, Any]:
    """The function that transformers calls for a layer that is converted or observed."""
    route = module._fewbits_route
    implementation = route.config._attn_implementation or "eager"
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else float(options["scaling"])
    is_causal = bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])
    for observer in route.observers:
        with unseen():
            q, k, v = (x.detach() for x in (query, key, value))
            # Some layers keep these to themselves, for their own eager function.
            own = {"softcap": getattr(module, "attn_logit_softcapping", None), "s_aux": getattr(module, "sinks", None)}
            observer(AttentionCall(q, k, v, scale, is_causal, attention_mask, own | options, implementation))
    if route.recipe is None:
        return _own_attention(module, route.config, query, key, value, attention_mask, **options)

    _refuse(options, _NOT_MODELLED)
    _check_masks(route.config)
    if options.get("output_attentions"):
        raise ValueError("A tiled kernel never holds the attention weights. Leave output_attentions off.")
    run = partial(attention, query, key, value, route.recipe, scale=scale, dropout_p=options.get("dropout", 0.0))
    if attention_mask is None:  # sdpa leaves a causal mask out where its flag means the same; eager never does
        out = run(is_causal=is_causal and query.shape[2] > 1 and implementation == "sdpa")
    else:
        parts = [run(part) for part in _tokens_and_padding(attention_mask[..., : key.shape[2]])]
        out = parts[0] if len(parts) == 1 else parts[0] + parts[1]
    return out.transpose(1, 2).contiguous(), None


def _tokens_and_padding(mask: torch.Tensor) -> list[torch.Tensor]:
    """Padding is hidden as a key, but as a query it may see the text. It then runs apart, to stay out of Q's scales."""
    if mask.shape[-2] != mask.shape[-1]:
        return [mask]
    is_token = visible(mask).any(-2)[..., None]
    if not (visible(mask).any(-1, keepdim=True) & ~is_token).any():
        return [mask]
    hidden = -torch.inf if mask.is_floating_point() else False
    return [mask.masked_fill(~is_token, hidden), mask.masked_fill(is_token, hidden)]


def convert_attention(model: nn.Module, attention: str | AttentionRecipe) -> None:
    """Put every attention layer of a Hugging Face model under a recipe, in place. A refusal changes nothing."""
    recipe = get_attention_recipe(attention)
    layers = attention_layers(model)
    if not layers:
        raise ValueError(
            "No layer of this model uses transformers' attention interface. In a model of your own, "
            "call fb.attention in place of scaled_dot_product_attention, or save q, k and v yourself."
        )
    for module in layers.values():
        _refuse({name: getattr(module, name, None) for name in ("attn_logit_softcapping", "sinks")}, _NOT_MODELLED)
        _check_masks(vars(module).get("_fewbits_route", module).config)
    unreached = other_attention_layers(model)
    if unreached:
        warnings.warn(
            f"{len(unreached)} attention layers stay unquantized, because they do not use transformers' interface: "
            f"{', '.join(unreached[:3])}.",
            stacklevel=3,
        )
    for module in layers.values():
        _route(module).recipe = recipe


def converted_attention(model: nn.Module) -> dict[str, AttentionRecipe]:
    """The recipe of each converted attention layer, by name."""
    routes = {name: vars(module).get("_fewbits_route") for name, module in attention_layers(model).items()}
    return {name: route.recipe for name, route in routes.items() if route and route.recipe}


def revert_attention(model: nn.Module) -> None:
    """Undo `convert_attention`, wherever it was done."""
    for module in model.modules():
        if route := vars(module).get("_fewbits_route"):
            route.recipe = None
            _release(module)


@contextmanager
def observing_calls(model: nn.Module, callback: Callable[[str, AttentionCall], None]) -> Iterator[None]:
    """Call `callback(name, call)` before each attention, and change no result or gradient."""
    observers = {module: partial(callback, name) for name, module in attention_layers(model).items()}
    for module, observer in observers.items():
        _route(module).observers.append(observer)
    try:
        yield
    finally:
        for module, observer in observers.items():
            _route(module).observers.remove(observer)
            _release(module)
