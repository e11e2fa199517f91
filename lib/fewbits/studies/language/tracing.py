"""Running a causal language model on a text, to see its layers at work."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...files.captured_attention import Attention, attention_of
from ...files.hub import SEQUENCE_LENGTH, Layer, block_linears, check_token_count
from ...files.recording import recording
from ...models.attention_layers import AttentionCall, attention_layers, observing_calls
from ...models.experts import separate_experts
from .language_model import CHARACTERS_A_TOKEN, Source, load, longest_context

Chooser = Callable[[list[str]], list[str]]


def _start_gradient(layer: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The model is frozen, so the backward pass then stops at the first chosen layer."""
    x, *rest = arguments
    return (x if x.requires_grad else x.detach().requires_grad_(), *rest)


def _one_step(network: Any, linears: dict[str, Any], sequence: torch.Tensor) -> list[Layer]:
    """Those of `linears` that the sequence's next-token loss reaches."""
    with recording(linears, len(sequence)) as products:
        logits = network(sequence[None], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], sequence[1:], reduction="sum")
        if loss.requires_grad:  # unless no chosen expert got a token
            loss.backward()
    seen = {name: product.tensors() for name, product in products.items() if product.paired}
    return [Layer(name, each["w"], each["x"], each["dy"]) for name, each in seen.items()]


def _followed_by(first: Layer, second: Layer) -> Layer:
    inputs = torch.cat([first.inputs, second.inputs])
    return replace(first, inputs=inputs, output_gradient=torch.cat([first.output_gradient, second.output_gradient]))


def trace_linears(source: Source, text: str, tokens: int, choose: Chooser, thin: Callable[[Layer], Any]) -> list[Layer]:
    """Run the next-token loss forward and backward on the start of `text`. An expert may get no token."""
    network, tokenizer = source.load()
    ids = torch.tensor(tokenizer(text[: 64 * tokens], verbose=False)["input_ids"][:tokens], dtype=torch.int64)
    check_token_count(ids)
    found: dict[str, Layer] = {}
    with separate_experts(network), torch.enable_grad():
        linears = block_linears(network)
        chosen = {name: linears[name] for name in choose(list(linears))}
        for linear in chosen.values():
            linear.register_forward_pre_hook(_start_gradient)
        for sequence in ids.split(longest_context(network, SEQUENCE_LENGTH)):
            for layer in map(thin, _one_step(network, chosen, sequence)):
                found[layer.name] = _followed_by(found[layer.name], layer) if layer.name in found else layer
    empty = torch.empty(0, 0)
    return [found.get(name, Layer(name, empty, empty, empty)) for name in chosen]


@torch.no_grad()
def trace_attention(source: Source, text: str, tokens: int, choose: Chooser) -> list[Attention]:
    """What the chosen attention layers are given, in one pass over the start of `text`."""
    network, tokenize = load(source)
    tokens = longest_context(network, tokens)
    ids = torch.tensor(tokenize(text[: CHARACTERS_A_TOKEN * tokens])[:tokens], dtype=torch.int64)
    check_token_count(ids)
    chosen = choose(list(attention_layers(network)))
    if not chosen:
        raise ValueError("No layer of this model uses transformers' attention interface. Choose another model.")
    found = []

    def keep(name: str, call: AttentionCall) -> None:
        if name in chosen:
            found.append(attention_of(name, call))

    with observing_calls(network, keep):
        network.base_model(ids[None], use_cache=False)
    return found
