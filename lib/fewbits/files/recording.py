"""Recording linear layers at work: the weight, the input and the output's gradient."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..models.layer_classes import weight_parts

_INPUT_NAMES = ("input", "input_", "inp", "x")  # in torch, Megatron, Transformer Engine and torchao


def on_host(x: torch.Tensor) -> torch.Tensor:
    """A copy, which the model cannot change afterwards."""
    return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def input_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.Tensor:
    return arguments[0] if arguments else next(keywords[name] for name in _INPUT_NAMES if name in keywords)


def weights_of(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[torch.Tensor]:
    """Megatron's tied head and our own experts are handed their weight."""
    handed = arguments[1] if len(arguments) > 1 else keywords.get("weight")
    return [handed] if isinstance(handed, torch.Tensor) else weight_parts(layer)


@dataclass(eq=False)
class Recorded:
    """One layer's weight, and the inputs and gradients of its calls that got a gradient."""

    weight: torch.Tensor
    tokens: int
    calls: int = 0
    paired: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # x and dy, by call

    def _rows(self, x: torch.Tensor) -> torch.Tensor:
        return on_host(x.reshape(-1, x.shape[-1])[: self.tokens])

    def watch(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Record one call. Returns what the model must use in place of `y`."""
        if not y.requires_grad:
            return y
        y = y.clone()  # a view would lose its hook to an in-place operation
        y.register_hook(partial(self._pair, self.calls, self._rows(x)))
        self.calls += 1
        return y

    def _pair(self, call: int, x: torch.Tensor, dy: torch.Tensor) -> None:
        self.paired[call] = x, self._rows(dy)

    def tensors(self) -> dict[str, torch.Tensor]:
        """`w`, and the first `tokens` rows of `x` and `dy`. Some call must be `paired`."""
        inputs, gradients = zip(*(self.paired[call] for call in sorted(self.paired)), strict=True)
        return {"x": torch.cat(inputs)[: self.tokens], "w": self.weight, "dy": torch.cat(gradients)[: self.tokens]}


@contextmanager
def recording(layers: Mapping[str, nn.Module], tokens: int) -> Iterator[dict[str, Recorded]]:
    """Gives a dict that gains each of these linear layers when it is first called with any rows.

    This is for a model that we run ourselves: in one process, without padding, and with one backward pass to a call.
    """
    products: dict[str, Recorded] = {}

    def record(name: str, layer: nn.Module, arguments: Any, keywords: Any, y: torch.Tensor) -> torch.Tensor:
        x = input_of(arguments, keywords)
        if not x.numel():
            return y
        if name not in products:
            products[name] = Recorded(on_host(torch.cat(weights_of(layer, arguments, keywords))), tokens)
        return products[name].watch(x, y)

    with ExitStack() as undo:
        for name, layer in layers.items():
            undo.enter_context(layer.register_forward_hook(partial(record, name), prepend=True, with_kwargs=True))
        yield products
