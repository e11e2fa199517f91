"""Showing each linear layer's x, w and dy to a visitor, one layer at a time: from a live model, or from a file."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...files.captured import read_captured
from ...models.experts import separate_experts
from ...models.layer_classes import is_conv1d, weight_of
from ...models.layer_names import by_kind, unwrapped
from ...models.roles import is_task_head, roles_of
from ...models.survey import Matrix, notable_size, survey
from ...ops.cast import derive_seed

NO_LABEL = -100  # as transformers marks a token that is not predicted
_CONV1D_NAMES = ("c_attn", "q_attn", "c_fc", "c_proj")  # what transformers calls them. A file keeps no classes

Batch = torch.Tensor | Mapping[str, Any]
Visitor = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], None]  # takes a layer's name, x, w and dy


@dataclass(frozen=True)
class Visited:
    """What a pass went through."""

    shapes: dict[str, tuple[int, ...]]  # [out, in] of each layer that could be quantized, in the model's order
    spared: list[str]  # the linear layers that never are: the output head, routers, and those out of reach
    tokens: int  # that the loss was summed over
    notices: Sequence[str]  # what was left out, and why
    may_have_conv1d: bool


def visit_file(path: str | Path, visit: Visitor) -> Visited:
    """Visit each layer of a captured file that has a dy."""
    captured = read_captured(path)
    shapes = {layer.name: tuple(layer.parts["w"].shape) for layer in captured.layers}
    roles = roles_of({f"{name}.weight": shape for name, shape in shapes.items()})
    heads = filter(is_task_head, shapes)
    spared = dict.fromkeys([*captured.spared, *(key.removesuffix(".weight") for key in roles), *heads])
    with_gradient = [layer for layer in captured.layers if "dy" in layer.parts and layer.name not in spared]
    if not with_gradient:
        raise ValueError(f"No layer in {captured.file.name} has a dy. Capture a step with its backward() inside.")
    tokens = 0
    for layer in with_gradient:
        visit(unwrapped(layer.name), layer.inputs, layer.weight, layer.output_gradient)
        tokens = max(tokens, len(layer.inputs))
    ranked = {unwrapped(name): shape for name, shape in shapes.items() if name not in spared}
    may_have_conv1d = any(name.rpartition(".")[2] in _CONV1D_NAMES for name in ranked)
    return Visited(ranked, list(map(unwrapped, spared)), tokens, captured.notices, may_have_conv1d)


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and on the way back hands its input and gradient to `receive`.

    Every tap depends on one `anchor`. So a backward pass runs them all, even in a model that is frozen.
    """

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, x: torch.Tensor, anchor: torch.Tensor, receive: Any) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.receive = receive
        return y.clone()  # the model may change it in place

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        ctx.receive(*ctx.saved_tensors, dy)
        return dy, None, None, None


@contextmanager
def _tapped(model: nn.Module, layers: Mapping[str, nn.Module], visit: Visitor) -> Iterator[None]:
    anchor = torch.zeros((), requires_grad=True)

    def receive(name: str, x: torch.Tensor, dy: torch.Tensor) -> None:
        with torch.autocast(x.device.type, enabled=False):
            rows_of_x = x.reshape(-1, x.shape[-1]).float()
            rows_of_dy = dy.reshape(-1, dy.shape[-1]).float()
            visit(name, rows_of_x, weight_of(layers[name]).detach().float(), rows_of_dy)

    def tap(name: str, layer: nn.Module, arguments: Any, keywords: Any, y: torch.Tensor) -> torch.Tensor:
        x = (*arguments, *keywords.values())[0]
        return _Tap.apply(y, x.detach(), anchor, partial(receive, name))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(tap, name), prepend=True, with_kwargs=True))
        for module in model.modules():
            # Reentrant checkpointing recomputes a block only if its input needs a gradient.
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(lambda _module, _arguments, y: y + anchor))
        yield


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, with gradients but none for a parameter, and uncompiled, so that new hooks are noticed."""
    was_training = {module: module.training for module in model.modules()}
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.requires_grad_(False)
                undo.callback(parameter.requires_grad_, True)
        try:
            model.eval()
            yield
        finally:
            for module, mode in was_training.items():
                module.training = mode


def _as_inputs(batch: Batch, device: torch.device) -> dict[str, Any]:
    """The batch as keyword arguments on the model's device. Copies, since autograd refuses inference tensors."""
    if isinstance(batch, torch.Tensor):
        if batch.dtype not in (torch.int32, torch.int64) or batch.dim() not in (1, 2) or not batch.numel():
            raise ValueError(f"A batch holds token ids, [sequences, tokens], not {batch.dtype} {list(batch.shape)}.")
        batch = {"input_ids": torch.atleast_2d(batch)}
    if not isinstance(batch, Mapping):
        raise TypeError(f"A batch is a tensor of token ids or a dict of the model's arguments, not {type(batch)}.")
    return {key: each.to(device, copy=True) if isinstance(each, torch.Tensor) else each for key, each in batch.items()}


def _logits(model: nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
    is_ids_alone = inputs.keys() == {"input_ids"}  # a model of the user's own may call its argument anything
    output = model(inputs["input_ids"]) if is_ids_alone else model(**inputs)
    logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    if not (isinstance(logits, torch.Tensor) and logits.dim() == 3):
        raise ValueError(
            "The model must return logits, [sequences, tokens, vocabulary], as a causal language model does. "
            "For any other, save a step with fb.capture, and rank that file."
        )
    return logits


def _sampled_labels(probabilities: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A token from each distribution. `torch.multinomial` would draw a number for every word of the vocabulary."""
    cumulative = probabilities.cumsum(-1)
    draws = torch.rand(*cumulative.shape[:-1], 1, generator=generator).to(cumulative.device)
    labels = torch.searchsorted(cumulative, draws * cumulative[..., -1:], right=True)
    return labels.squeeze(-1).clamp(max=cumulative.shape[-1] - 1)


def _summed_loss(model: nn.Module, inputs: dict[str, Any], generator: torch.Generator) -> tuple[torch.Tensor, int]:
    """The next-token loss, and how many tokens it is summed over."""
    given = inputs.pop("labels", None)
    logits = _logits(model, inputs).float()
    mask = inputs.get("attention_mask")
    is_padding = torch.zeros(logits.shape[:2], dtype=torch.bool, device=logits.device)
    if isinstance(mask, torch.Tensor) and mask.shape == is_padding.shape:
        is_padding = mask.to(logits.device) == 0
    if given is None:
        labels = _sampled_labels(logits.detach().softmax(-1), generator)
    elif given.shape == is_padding.shape:
        labels = given.to(logits.device, torch.int64).masked_fill(is_padding, NO_LABEL)
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=NO_LABEL)
    else:
        raise ValueError(f"labels must be {list(is_padding.shape)}, as the tokens are, not {list(given.shape)}.")
    labels = labels.masked_fill(is_padding, NO_LABEL)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=NO_LABEL, reduction="sum")
    return loss, int((labels != NO_LABEL).sum())


def _holds_experts(matrix: Matrix) -> bool:
    is_stack = len(matrix.shape) == 3 and min(matrix.shape) > 1 and not hasattr(matrix.owner, "kernel_size")
    return matrix.layer is None and (is_stack or "experts" in matrix.name.split("."))


def _unreached(matrices: list[Matrix]) -> list[str]:
    """Notices of what no recipe reaches. Experts are refused: they are most of a mixture, and so of any budget."""
    large = notable_size(matrices)
    counted = [each for each in matrices if each.obstacle and not each.role]
    notable = [each for each in counted if each.layer is not None or each.size >= large]
    experts = by_kind(each.name for each in notable if _holds_experts(each))
    if experts:
        raise ValueError(
            f"Cannot rank {', '.join(experts)}: they are neither linear layers nor run through transformers' interface "
            "for experts. Rank a model in which each expert's projection is an nn.Linear."
        )
    by_obstacle: dict[str, list[str]] = {}
    for each in notable:
        by_obstacle.setdefault(each.obstacle, []).append(each.name)
    return [f"Not ranked ({obstacle}): {', '.join(by_kind(names))}." for obstacle, names in by_obstacle.items()]


def visit_model(model: nn.Module, batches: Iterable[Batch] | Batch, seed: int, visit: Visitor) -> Visited:
    """Run each batch forward and backward, and visit every call of a linear layer. The model is left as it was."""
    if isinstance(batches, torch.Tensor | Mapping):
        batches = [batches]
    with _evaluating(model), separate_experts(model):
        matrices = survey(model)
        if any(each.recipe for each in matrices):
            raise ValueError("The model is converted, and layers are ranked unquantized. Call fb.revert(model) first.")
        notices = _unreached(matrices)
        linears = {unwrapped(each.name): each for each in matrices if each.layer is not None}
        layers = {name: each.layer for name, each in linears.items() if not (each.role or each.obstacle)}
        if not layers:
            raise ValueError("The model has no nn.Linear or Conv1D besides its head, so there is nothing to rank.")
        device = next(model.parameters()).device
        generator = torch.Generator().manual_seed(derive_seed(seed, "labels"))
        tokens = 0
        with _tapped(model, layers, visit):
            for batch in batches:
                loss, count = _summed_loss(model, _as_inputs(batch, device), generator)
                if loss.requires_grad:
                    loss.backward()  # reentrant checkpointing refuses `torch.autograd.grad`
                tokens += count
        shapes = {name: tuple(weight_of(layer).shape) for name, layer in layers.items()}
    if not tokens:
        raise ValueError("The batches hold no token to predict. Give at least one batch that has some.")
    spared = [name for name in linears if name not in layers]
    return Visited(shapes, spared, tokens, notices, any(map(is_conv1d, layers.values())))
