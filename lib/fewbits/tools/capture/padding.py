"""Which rows of a layer's input are tokens and which are padding, from the mask that the model was called with."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from ...models.attention_layers import unseen
from ...models.experts import ExpertLinear


def is_recomputed() -> bool:
    """Whether this is a forward pass that activation checkpointing repeats during the backward one."""
    return ModuleTracker().is_bw


def _is_token(mask: object) -> torch.Tensor | None:
    """From one of transformers' masks, if it is `[batch, tokens]`."""
    return mask != 0 if isinstance(mask, torch.Tensor) and mask.dim() == 2 else None


def _transformers_mask(arguments: dict[str, Any], parameters: Any) -> torch.Tensor | None:
    # Outside its encoder, which is a model of its own, a model with a decoder works on the decoder's tokens.
    side = "decoder_" if "decoder_attention_mask" in parameters else ""
    mask = _is_token(arguments.get(f"{side}attention_mask"))
    for name in (f"{side}input_ids", f"{side}inputs_embeds"):
        if mask is not None and getattr(arguments.get(name), "ndim", 0) >= 2:
            mask = mask[:, -arguments[name].shape[1] :]  # any earlier tokens are in a cache
    return mask


def _torch_mask(layer: Any, arguments: dict[str, Any]) -> torch.Tensor | None:
    is_padding = arguments.get("src_key_padding_mask", arguments.get("tgt_key_padding_mask"))
    if is_padding is None:
        return None
    is_token = is_padding > torch.finfo(is_padding.dtype).min if is_padding.is_floating_point() else ~is_padding
    return is_token if layer.self_attn.batch_first else is_token.t()


def _is_torch_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)


def _takes_mask(module: nn.Module) -> bool:
    """Only where a library fixes what the mask means: in other code, True stands for padding as often as not."""
    return _is_torch_layer(module) or any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


@dataclass
class _ModelCall:
    """The masks that one call was given, True at tokens, and the numbers that autograd gave its operations."""

    mask: torch.Tensor | None
    encoder_mask: torch.Tensor | None = None
    encoder_address: int | None = None  # of the encoder's output, from which cross-attention makes K and V
    first_operation: int = field(default_factory=torch.autograd._get_sequence_nr)
    operations: range = range(0)  # known once it has ended

    def mask_of(self, x: torch.Tensor) -> torch.Tensor | None:
        return self.encoder_mask if x.data_ptr() == self.encoder_address else self.mask


def _model_call(module: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> _ModelCall:
    parameters = inspect.signature(type(module).forward).parameters
    arguments = dict(zip(parameters, (module, *positional), strict=False)) | keywords
    if _is_torch_layer(module):
        return _ModelCall(_torch_mask(module, arguments))
    encoded = arguments.get("encoder_hidden_states")
    return _ModelCall(
        _transformers_mask(arguments, parameters),
        _is_token(arguments.get("encoder_attention_mask")),
        encoded.data_ptr() if isinstance(encoded, torch.Tensor) else None,
    )


def _by_row(mask: torch.Tensor, layer: nn.Module, x: torch.Tensor) -> torch.Tensor | None:
    """The mask with a value for each row of `x`, or None if their shapes do not say how."""
    if isinstance(layer, ExpertLinear) and layer.routed is not None:
        chosen, out_of = layer.routed
        return mask.flatten()[chosen.to(mask.device)] if out_of == mask.numel() else None
    return mask.flatten() if x.shape[:-1] in (mask.shape, (mask.numel(),)) else None


@dataclass
class Padding:
    """Follows the masks of a model's calls. Where none is followed, one that is `given` holds for every call."""

    given: torch.Tensor | None = None
    misfits: set[nn.Module] = field(default_factory=set)  # layers whose input did not have a padded batch's shape
    _open_calls: dict[int, list[_ModelCall]] = field(default_factory=lambda: defaultdict(list))  # by thread
    _calls: list[_ModelCall] = field(default_factory=list)  # that a backward pass may repeat a part of

    def enter(self, module: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        with unseen():
            call = _model_call(module, positional, keywords)
        self._open_calls[threading.get_ident()].append(call)
        if torch.is_grad_enabled():
            self._calls.append(call)

    def leave(self, *_: Any) -> None:
        if calls := self._open_calls[threading.get_ident()]:
            call = calls.pop()
            call.operations = range(call.first_operation, torch.autograd._get_sequence_nr())

    def _innermost_call(self) -> _ModelCall | None:
        """Checkpointing runs a block again after its call has ended, from an operation that the call recorded."""
        if calls := self._open_calls[threading.get_ident()]:
            return calls[-1]
        operation = torch._C._current_autograd_node()
        if operation is None:
            return None
        return next((call for call in reversed(self._calls) if operation._sequence_nr() in call.operations), None)

    def _mask(self, x: torch.Tensor) -> torch.Tensor | None:
        call = self._innermost_call()
        return call.mask_of(x) if call else self.given

    def rows(self, layer: nn.Module, x: torch.Tensor) -> torch.Tensor | None:
        """In a hook of `layer`: the indices of the tokens among the rows of its input. None if no mask tells."""
        if x.is_nested:  # it holds no padding
            return torch.arange(x.numel() // x.size(-1), device="cpu")
        with unseen():
            mask = self._mask(x)
            if mask is None:
                return None
            is_token = _by_row(mask, layer, x)
            if is_token is None and not mask.all():
                self.misfits.add(layer)
            return None if is_token is None else is_token.nonzero()[:, 0].cpu()


@contextmanager
def watching_padding(model: nn.Module) -> Iterator[Padding]:
    """Gives the padding of the model's calls inside the block, by the masks that it is called with.

    Those are the `attention_mask` of a Hugging Face model, and the key padding masks of torch's transformer layers.
    """
    padding = Padding()
    with ExitStack() as undo:
        for module in filter(_takes_mask, model.modules()):
            undo.enter_context(module.register_forward_pre_hook(padding.enter, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(padding.leave, always_call=True))
        yield padding
