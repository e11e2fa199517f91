"""One linear layer under a recipe: what stands in for its `forward`, and how that is put in and taken out."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..ops.linear import LayerState, Matmul, Observer, uncompiled
from ..ops.matmul import output_dtype
from ..specs.recipes import Recipe
from .experts import ExpertLinear
from .layer_classes import weight_of

_ATTRIBUTE = "_fewbits_forward"  # where a layer's conversion is found, even if someone has wrapped its `forward` since
_calling = threading.local()  # `layer` is the shallow copy whose call has just begun in this thread


@dataclass(eq=False)
class QuantizedForward(LayerState):
    """Stands in for one layer's `forward`. The layer keeps its class, parameters and hooks."""

    module: Any = field(repr=False, kw_only=True)
    is_reverted: bool = False  # and yet still called, by a wrapper: it then computes what the layer's class does
    was_called: bool = False
    state_hooks: tuple[RemovableHandle, ...] = field(default=(), repr=False)
    watcher: Callable[["QuantizedForward"], Observer | None] | None = field(default=None, repr=False)  # see `watch`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watcher": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.is_reverted:
            vars(self.module)[_ATTRIBUTE] = self  # older pickles lack it

    @uncompiled
    def __call__(self, input: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
        caller = vars(_calling).pop("layer", None)
        layer = caller if caller is not None and conversion_of(caller) is self else self.module
        if self.is_reverted:
            arguments = [input] if weight is None else [input, weight]
            return type(layer).forward(layer, *arguments)
        self.was_called = True
        if weight is None:
            weight = weight_of(layer)
        if hasattr(weight, "device_mesh"):
            raise TypeError(
                f"The weight of {self.name or 'this layer'} is a DTensor, and a recipe needs it whole. "
                "Convert a model without tensor parallelism, or use fb.capture."
            )
        if input.is_nested:
            return self._nested(input, weight, layer.bias)
        return self._dense(input, weight, layer.bias)

    def _dense(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        tokens = x.shape[:-1]
        observe = self.watcher(self) if self.watcher else None
        y = Matmul.apply(x.reshape(tokens.numel(), x.shape[-1]), weight, self, observe)
        if bias is not None:
            y = y + bias
        return y.to(output_dtype(x)).view(*tokens, len(weight))

    def _nested(self, x: Any, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Sequences of several lengths, such as `nn.TransformerEncoder` makes of a padded batch, are one product."""
        if x.layout == torch.jagged:
            y = self._dense(x.values(), weight, bias)
            return torch.nested.nested_tensor_from_jagged(y, x.offsets(), x.lengths())
        sequences = x.unbind()
        y = self._dense(torch.cat(sequences), weight, bias)
        return torch.nested.as_nested_tensor(list(y.split([len(each) for each in sequences])))


def conversion_of(layer: nn.Module) -> QuantizedForward | None:
    """What computes this layer under a recipe, if it is converted."""
    return vars(layer).get(_ATTRIBUTE)


def has_foreign_forward(layer: nn.Module) -> bool:
    """Whether someone else has set this very layer's `forward`."""
    return "forward" in vars(layer) and not isinstance(layer.forward, QuantizedForward)


@uncompiled
def _keep_calling_forward(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    """A converted layer's hook. Without one, torch's fused transformer layers would never call the layer.

    A shallow copy, such as a replica of `DataParallel`, shares the original's `forward`. Only a hook is told which of
    the two was called, so it passes that on.
    """
    conversion = conversion_of(module)
    if conversion is not None and conversion.module is not module:
        _calling.layer = module


def _save_step(conversion: QuantizedForward, key: str, module: Any, state: Any, prefix: str, metadata: Any) -> None:
    metadata[key] = conversion.step


def _load_step(
    conversion: QuantizedForward, key: str, module: Any, state: Any, prefix: str, metadata: Any, *others: Any
) -> None:
    conversion.step = metadata.get(key, conversion.step)


def _keep_step_in_state_dict(conversion: QuantizedForward) -> None:
    """So that a resumed run goes on with new draws. The step goes in `_metadata`, which a plain model ignores."""
    holder = conversion.module
    key = "fewbits_step"
    if isinstance(holder, ExpertLinear):  # it is no child of the model, so the fused experts speak for it
        key += f".{holder.index}.{holder.projection}"
        holder = holder.experts
    conversion.state_hooks = (
        holder.register_state_dict_post_hook(partial(_save_step, conversion, key)),
        holder.register_load_state_dict_pre_hook(partial(_load_step, conversion, key)),
    )


def convert_layer(layer: Any, recipe: Recipe, name: str, seed: int) -> None:
    """Put a plain linear layer that is not converted under `recipe`. Its `name` and `seed` fix its random draws."""
    conversion = QuantizedForward(recipe, name, seed, module=layer)
    layer.forward = conversion
    vars(layer)[_ATTRIBUTE] = conversion
    layer.register_forward_pre_hook(_keep_calling_forward)
    _keep_step_in_state_dict(conversion)


def revert_layer(layer: Any) -> None:
    """Undo `convert_layer`. A `forward` that someone set afterwards stays, and what it wraps no longer quantizes."""
    conversion = vars(layer).pop(_ATTRIBUTE, None)
    if isinstance(vars(layer).get("forward"), QuantizedForward):
        del layer.forward
    elif conversion is not None:
        conversion.is_reverted = True
    if conversion is None:
        return
    if conversion.module is layer:  # a shallow copy leaves them to the original
        for handle in conversion.state_hooks:
            handle.remove()
    hooks = layer._forward_pre_hooks
    others = OrderedDict((key, hook) for key, hook in hooks.items() if hook is not _keep_calling_forward)
    if conversion.module is layer and others:  # their handles point at this very dict
        for key in hooks.keys() - others.keys():
            del hooks[key]
    else:  # a shallow copy shares the dict, and still needs the hook
        layer._forward_pre_hooks = others
