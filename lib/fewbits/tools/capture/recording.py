"""Recording the linear layers of any step: padded, checkpointed, accumulated, or split across ranks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from ...files.captured import DTYPES
from ...files.recording import input_of, on_host, weights_of
from ...models.attention_layers import unseen
from .padding import Padding, is_recomputed


class Unusable(ValueError):
    """A layer whose tensors cannot be saved. The message says why."""


def own_values(x: Any, what: str) -> torch.Tensor:
    """The unquantized values that this process holds of `x`, as a plain tensor. No other process is asked."""
    if x.is_nested:
        return torch.cat(x.detach().unbind())
    if hasattr(x, "device_mesh"):
        if any(placement.is_partial() for placement in x.placements):
            raise Unusable(f"this rank holds only a partial sum of {what}")
        return own_values(x.detach().to_local(), what)
    if hasattr(x, "wait"):  # a collective's result, still on its way
        return own_values(x.wait(), what)
    if type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        if x.dtype in DTYPES:
            return x.detach()
    elif hasattr(x, "__tensor_flatten__"):  # torchao's training weights wrap their true values
        wrapped = [getattr(x, name) for name in x.__tensor_flatten__()[0]]
        whole = [each for each in wrapped if each.shape == x.shape and each.dtype == x.dtype]
        if len(whole) == 1:
            return own_values(whole[0], what)
    raise Unusable(f"{what} is already quantized")


def _own_sequence(layer: nn.Module, x: torch.Tensor, length: int) -> torch.Tensor:
    """Under Megatron's sequence parallelism, a rank has all tokens on one side of a layer and its share on the other.

    This cuts the first axis down to that share.
    """
    group = getattr(layer, "tp_group", None)
    if getattr(layer, "sequence_parallel", False) and group is not None and len(x) == length * group.size():
        return x.narrow(0, group.rank() * length, length)
    return x


def _is_sharded(layer: nn.Module, weight: Any) -> bool:
    if hasattr(weight, "device_mesh"):
        return weight.to_local().shape != weight.shape
    group = getattr(layer, "tp_group", None)
    return group is not None and group.size() > 1 and getattr(layer, "parallel_mode", True) is not None


def _chosen_rows(x: torch.Tensor, rows: torch.Tensor, spare: torch.Tensor | None = None) -> torch.Tensor:
    """A copy on the host, in the memory of `spare` if that will do."""
    if spare is None or spare.dtype != x.dtype:
        spare = torch.empty(0, dtype=x.dtype, device="cpu")
    spare.resize_(len(rows), x.shape[-1])
    matrix = x.reshape(-1, x.shape[-1])
    return torch.index_select(matrix, 0, rows, out=spare) if x.is_cpu else spare.copy_(matrix[rows])


@dataclass(eq=False)
class _Call:
    """Some `rows` of one call's input, and of its gradient once that has come."""

    number: int
    token_shape: torch.Size
    rows: torch.Tensor
    is_masked: bool  # whether a mask said which rows are tokens
    x: torch.Tensor
    dy: torch.Tensor | None = None

    def forget(self) -> None:
        self.x = torch.empty(0, device="cpu")
        self.rows = self.x.long()


def _row_count(calls: Iterable[_Call]) -> int:
    return sum(len(call.x) for call in calls)


def _enough(calls: Iterable[_Call], rows: int) -> Iterator[_Call]:
    """The first calls that make up so many rows."""
    for call in calls:
        if rows <= 0:
            return
        rows -= len(call.x)
        yield call


@dataclass(eq=False)
class Watched:
    """The first `tokens` rows of one layer's calls. Calls that got a gradient come before any that did not."""

    layer: nn.Module
    tokens: int
    weight: torch.Tensor | None = None
    is_sharded: bool = False
    obstacle: str = ""  # why nothing of it can be saved
    calls: int = 0  # that could get a gradient
    missed_gradient: bool = False  # of a call whose input had been forgotten
    paired: dict[int, _Call] = field(default_factory=dict)  # by number: the calls that got their gradient
    _forward_only: list[_Call] = field(default_factory=list)  # in case none does
    # A call that waits for its gradient lives only as long as its graph.
    _waiting: WeakValueDictionary[int, _Call] = field(default_factory=WeakValueDictionary)
    # A forgotten call's memory, for the next. A new allocation at every call makes glibc's heap grow all the same.
    _spare: torch.Tensor | None = None

    def watch(self, x: torch.Tensor, weights: list[torch.Tensor], y: torch.Tensor, padding: Padding) -> torch.Tensor:
        """Record one call. Returns what the model must use in place of `y`."""
        room = self.tokens - _row_count(self.paired.values())
        forward_room = 0 if self.paired or is_recomputed() else self.tokens - _row_count(self._forward_only)
        expects_gradient = room > 0 and y.requires_grad
        if not (expects_gradient or forward_room > 0):
            return y
        if self.weight is None:
            self.weight = torch.cat([on_host(own_values(part, "the weight")) for part in weights])
            self.is_sharded = _is_sharded(self.layer, weights[0])
        call = self._begin(x, y, padding, room if expects_gradient else forward_room)
        if not len(call.x):
            return y
        if forward_room > 0:
            self._forward_only.append(replace(call))
        if expects_gradient:
            self.calls += 1
            self._wait_for(call, room)
            y = y.clone()  # a view would lose its hook to an in-place operation
            y.register_hook(partial(self._pair, call))
        return y

    def _begin(self, x: torch.Tensor, y: torch.Tensor, padding: Padding, room: int) -> _Call:
        values = own_values(x, "the input")
        if not y.is_nested:
            values = _own_sequence(self.layer, values, len(y))
        if self.weight is not None and values.shape[-1] != self.weight.shape[-1]:
            raise Unusable("this rank's input does not fit its share of the weight")
        tokens = padding.rows(self.layer, x if x.is_nested else values)
        rows = torch.arange(values.shape[:-1].numel(), device="cpu") if tokens is None else tokens
        rows = rows[:room].clone()
        kept = _chosen_rows(values, rows, self._spare)
        self._spare = None
        return _Call(self.calls, values.shape[:-1], rows, tokens is not None, kept)

    def _wait_for(self, call: _Call, room: int) -> None:
        """Nothing tells which calls will get a gradient. Keep enough of the earliest and of the latest, and no more."""
        if is_recomputed():  # its gradient comes at once, or never
            return
        self._waiting[call.number] = call
        waiting = list(self._waiting.values())
        kept = {*_enough(waiting, room), *_enough(reversed(waiting), room)}
        for each in waiting:
            if each not in kept:
                self._spare = each.x
                each.forget()
                self._waiting.pop(each.number, None)

    def _pair(self, call: _Call, gradient: torch.Tensor | None) -> None:
        if gradient is None or self.weight is None:
            return
        if not len(call.x):
            self.missed_gradient = True
            return
        with self.guarded(), unseen():
            values = own_values(gradient, "the gradient")
            if call.token_shape:
                values = _own_sequence(self.layer, values, call.token_shape[0])
            if values.shape != (*call.token_shape, len(self.weight)):
                raise Unusable("this rank's gradient does not fit its input and its share of the weight")
            dy = _chosen_rows(values, call.rows)
            call.dy = dy if call.dy is None else call.dy + dy
            self.paired[call.number] = call
            self._waiting.pop(call.number, None)
            self._forward_only.clear()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A layer that cannot be saved must not stop the step."""
        try:
            yield
        except Unusable as error:
            self.obstacle = str(error)

    def _kept(self) -> list[_Call]:
        in_order = [self.paired[number] for number in sorted(self.paired)]
        return list(_enough(in_order or self._forward_only, self.tokens))

    @property
    def is_masked(self) -> bool:
        """Whether a mask vouches for every row that is kept."""
        return all(call.is_masked for call in self._kept())

    def tensors(self) -> dict[str, torch.Tensor]:
        """`x`, `w`, and `dy` if it came. Empty if there is nothing to save."""
        calls = self._kept()
        if self.obstacle or self.weight is None or not calls:
            return {}
        found = {"x": torch.cat([call.x for call in calls])[: self.tokens], "w": self.weight}
        if gradients := [call.dy for call in calls if call.dy is not None]:
            found["dy"] = torch.cat(gradients)[: self.tokens]
        return found


@contextmanager
def watching(layers: Mapping[str, nn.Module], tokens: int, padding: Padding) -> Iterator[dict[str, Watched]]:
    """Gives a dict that gains each of these linear layers when it is first called with any rows."""
    products: dict[str, Watched] = {}

    def record(name: str, layer: nn.Module, arguments: Any, keywords: Any, output: Any) -> Any:
        x = input_of(arguments, keywords)
        if not x.numel():
            return output
        product = products.setdefault(name, Watched(layer, tokens))
        # Megatron and Transformer Engine may return the bias beside the product, for the caller to add.
        y, *rest = output if isinstance(output, tuple) else [output]
        with product.guarded(), unseen():
            y = product.watch(x, weights_of(layer, arguments, keywords), y, padding)
        return (y, *rest) if isinstance(output, tuple) else y

    with ExitStack() as undo:
        for name, layer in layers.items():
            undo.enter_context(layer.register_forward_hook(partial(record, name), prepend=True, with_kwargs=True))
        yield products
