"""The operands of the weight gradient, dYᵀX, over many real tokens: a few channels of each, to keep them small."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any

import torch

from ...files.models import SEQUENCE_LENGTH, block_linears, check_token_count, load_model
from ...files.text import read_text
from ...models.experts import separate_experts
from ...ops.quantize import Quantized, fake_quantize, quantize
from ...tools.capture.capture import recording
from ..errors import norm
from ..models.studied_model import StudiedModel, evenly_spaced
from ..synthetic import generator

BLOCK = 128  # of DeepSeek's scales
SEQUENCES_A_PASS = 4


@dataclass(frozen=True)
class Operands:
    """Some channels of one layer's output gradient and inputs, with a row for each token."""

    name: str
    dy: torch.Tensor
    x: torch.Tensor  # a whole block of channels, so that the forward pass's scales can be found

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, tokens: slice) -> "Operands":
        return replace(self, dy=self.dy[tokens], x=self.x[tokens])

    def exact(self) -> torch.Tensor:
        """The gradient of the unquantized operands, for at most as many channels of X as of dY."""
        return self.dy.double().T @ self.x.double()[:, : self.dy.shape[1]]

    def quantized(self, scheme: str, target: float) -> tuple[Quantized, Quantized]:
        """dYᵀ and Xᵀ, scaled along the tokens. As in DeepSeek's recipe, X is requantized from the forward pass's."""
        forward = fake_quantize(self.x, "fp8-block", target=target)[:, : self.dy.shape[1]]
        return quantize(self.dy.T, scheme, target=target), quantize(forward.T, scheme, target=target)


def _sampled(name: str, x: torch.Tensor, dy: torch.Tensor, channels: int, seed: int) -> Operands:
    """The same channels for every call with this name and seed."""
    source = generator("weight gradient", name, seed)
    outputs = torch.randperm(dy.shape[1], generator=source)[:channels]
    block = int(torch.randint(max(1, x.shape[1] // BLOCK), (), generator=source))
    return Operands(name, dy[:, outputs].float(), x[:, block * BLOCK : (block + 1) * BLOCK].float().clone())


def without_repeats(text: str) -> str:
    """Each paragraph once. Python's own help, the default text, has many under several topics."""
    return "\n\n".join(dict.fromkeys(text.split("\n\n")))


def _start_gradient(layer: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The model is frozen, so the backward pass then stops at the first chosen layer."""
    x, *rest = arguments
    return (x if x.requires_grad else x.detach().requires_grad_(), *rest)


def _trace(folder: Path, text: str, count: int, tokens: int, channels: int, seed: int) -> list[Operands]:
    """The next-token loss, forward through the model and backward through its later half."""
    network, tokenizer = load_model(folder)
    ids = tokenizer(without_repeats(text)[: 64 * tokens], return_tensors="pt", verbose=False)["input_ids"][0, :tokens]
    check_token_count(ids)
    length = min(SEQUENCE_LENGTH, getattr(network.config, "max_position_embeddings", SEQUENCE_LENGTH), len(ids))
    parts = defaultdict(list)
    with separate_experts(network), torch.enable_grad(), ExitStack() as hooks:
        linears = block_linears(network)
        chosen = {name: linears[name] for name in evenly_spaced(list(linears)[len(linears) // 2 :], count)}
        for layer in chosen.values():
            hooks.enter_context(layer.register_forward_pre_hook(_start_gradient))
        for batch in ids.unfold(0, length, length).split(SEQUENCES_A_PASS):
            with recording(chosen, batch.numel()) as products:
                logits = network(batch, use_cache=False).logits
                following = torch.nn.functional.pad(batch[:, 1:], (0, 1), value=-100)  # the last token has none
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="sum")
                if loss.requires_grad:  # unless no chosen expert got a token
                    loss.backward()
            for name, product in products.items():
                if product.paired:
                    found = product.tensors()
                    parts[name].append(_sampled(name, found["x"], found["dy"], channels, seed))
    return [
        Operands(name, torch.cat([part.dy for part in each]), torch.cat([part.x for part in each]))
        for name, each in parts.items()
    ]


@dataclass(frozen=True)
class Gradients:
    """Layers that all have `tokens` tokens. `origin` is for a figure's note, and `notices` for the reader."""

    layers: Sequence[Operands]
    tokens: int
    origin: str
    notices: Sequence[str]
    source: str  # what tables call them

    def samples(self) -> Iterator[tuple[str, str, Operands]]:
        """For `sweep_tensors`."""
        return ((self.source, layer.name, layer) for layer in self.layers)


def gradient_operands(studied: StudiedModel, count: int, text: str, tokens: int, channels: int) -> Gradients:
    """Up to `tokens` tokens of `count` layers. Call `studied.layers` first, which finds out whether the model runs."""
    channels = min(channels, BLOCK)
    own = replace(studied, notices=[])
    if studied.location and studied.traced and not studied.captured:
        layers = _trace(studied.location, read_text(text)[1], count, tokens, channels, studied.seed)
        part = "the later half of "
    else:
        whole = own.layers(count, text, tokens)
        layers = [_sampled(each.name, each.inputs, each.output_gradient, channels, studied.seed) for each in whole]
        part = ""

    layers = [layer for layer in layers if layer.exact().any()]
    if not layers:
        raise ValueError("In every chosen layer the weight gradient is zero. Take more layers or gradient_tokens.")
    reached = median_low(map(len, layers))  # an expert sees only some tokens
    kept = [layer[:reached] for layer in layers if len(layer) >= reached]
    notices = [notice for notice in own.notices if "asked for" not in notice and notice not in studied.notices]
    if reached < tokens:
        notices.append(f"The weight gradients sum {reached:,} tokens, fewer than the {tokens:,} asked for.")
    if len(kept) < len(layers):
        notices.append(f"The weight gradients leave out {len(layers) - len(kept)} layers that got fewer tokens.")
    origin = replace(own, name=part + own.name).describe(len(kept))
    return Gradients(kept, reached, origin, notices, own.operand_label)


def split_error(result: torch.Tensor, reference: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The share by which `result` falls short along `reference`, and the rest of its error, over that one's norm."""
    size = norm(reference) or 1
    unit = reference.double() / size
    error = (result.double() - reference) / size
    shrinkage = -float((error * unit).sum())
    return shrinkage, error + shrinkage * unit


def lost_values(x: torch.Tensor, target: float) -> dict[str, float]:
    """What becomes zero in blocks of 128 along the rows: a share of the nonzero values, and of the squared norm."""
    is_lost = (quantize(x, "fp8-block", target=target).elements == 0) & (x != 0)
    return {
        "lost": float(is_lost.sum() / x.count_nonzero()),
        "lost_energy": (norm(x * is_lost) / norm(x)) ** 2,
    }
