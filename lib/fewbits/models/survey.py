"""A model's weight matrices: which are linear layers, what each is for, and what keeps a recipe from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..specs.recipes import Recipe
from .experts import ExpertLinear, expert_linears, is_fused_experts
from .layer_classes import bypassed_children, is_library_linear, is_plain_linear, is_torch_linear, shape_of
from .layer_names import Patterns, joined, matching, named_modules
from .quantized_forward import conversion_of, has_foreign_forward
from .roles import EMBEDDING, HEAD, ROUTER, is_router_name, is_task_head, roles_of

NEVER_CALLED = "its forward is never called"


@dataclass(eq=False)
class Matrix:
    """A linear layer, or any other parameter of two or more axes.

    Attributes:
        shape: `(out, in)` of a layer, or the parameter's own.
        owner: The layer, or the module that holds the parameter.
        layer: The layer, or None.
        obstacle: Why `convert` cannot reach it, or "".
        names: Its name first, then any others that it answers to.
        role: `EMBEDDING`, `HEAD`, `ROUTER`, `BIAS`, or "" for a matrix that counts. `convert` spares the others.
    """

    shape: Sequence[int]
    owner: nn.Module
    layer: Any
    obstacle: str
    names: list[str] = field(default_factory=list)
    role: str = ""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def key(self) -> str:
        """The name of its weight."""
        return self.name if self.layer is None else joined(self.name, "weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def recipe(self) -> Recipe | None:
        conversion = None if self.layer is None else conversion_of(self.layer)
        return conversion.recipe if conversion else None


def _with_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in named_modules(model):
        yield name, module
        for part, layer in expert_linears(module).items():
            yield joined(name, part), layer


def _obstacle(layer: nn.Module, bypassed: set[nn.Module]) -> str:
    if not is_torch_linear(layer):
        return "it is a layer of Transformer Engine or Megatron"
    if not is_plain_linear(layer) or has_foreign_forward(layer):
        return "its forward is replaced"
    return NEVER_CALLED if layer in bypassed else ""


def _other_names(name: str, layer: nn.Module) -> list[str]:
    """An expert also answers to the name of its fused parameter, and a library's layer to those of its own."""
    if isinstance(layer, ExpertLinear):
        return [joined(*name.split(".")[:-2], layer.projection)]
    return [] if is_torch_linear(layer) else [key for key, _ in layer.named_parameters(name)]


def _is_matrix(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and sum(length > 1 for length in parameter.shape) >= 2


def _bypassed(model: nn.Module) -> set[nn.Module]:
    """The layers whose every parent takes their weight in place of calling them, as `nn.MultiheadAttention` does."""
    bypassed: set[nn.Module] = set()
    called: set[nn.Module] = set()
    for parent in model.modules():
        cls: type = type(parent)
        for name, child in parent.named_children():
            is_bypassed = is_torch_linear(child) and name in bypassed_children(cls)
            (bypassed if is_bypassed else called).add(child)
    return bypassed - called


def _find_matrices(model: nn.Module) -> list[Matrix]:
    bypassed = _bypassed(model)
    found: dict[int, Matrix] = {}  # by the identity of the layer or the parameter
    in_layers: set[int] = set()
    for name, module in _with_experts(model):
        if is_torch_linear(module) or is_library_linear(module):
            matrix = found.setdefault(id(module), Matrix(shape_of(module), module, module, _obstacle(module, bypassed)))
            matrix.names += [name, *_other_names(name, module)]
            in_layers.update(map(id, module.parameters()))
        elif not expert_linears(module):
            for key, parameter in module.named_parameters(name, recurse=False):
                if id(parameter) not in in_layers and _is_matrix(parameter):
                    matrix = found.setdefault(
                        id(parameter), Matrix(parameter.shape, module, None, "not in a linear layer")
                    )
                    matrix.names.append(key)
    return list(found.values())


def _declared_heads(module: Any) -> Iterator[nn.Module]:
    """What the outermost language models give as their heads, under whatever wraps them, with the heads' own parts."""
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None
    if isinstance(head, nn.Module):
        yield from head.modules()
    else:
        for child in module.children():
            yield from _declared_heads(child)


def _declared_routers(model: nn.Module) -> Iterator[nn.Module]:
    """The routers beside transformers' fused experts, with their own parts."""
    modules = list(named_modules(model))
    mixtures = {name.rpartition(".")[0] for name, each in modules if expert_linears(each) or is_fused_experts(each)}
    for name, module in modules:
        parent, _, own_name = name.rpartition(".")
        if parent in mixtures and is_router_name(own_name):
            yield from module.modules()


def survey(model: nn.Module) -> list[Matrix]:
    """Every matrix, in the model's order. Within `separate_experts`, each expert's are linear layers.

    Roles come from names and shapes, unless the model says better by its classes or by `get_output_embeddings()`.
    """
    matrices = _find_matrices(model)
    by_name = roles_of({each.key: each.shape for each in matrices})
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    declared: dict[nn.Module, str] = dict.fromkeys(tables, EMBEDDING)
    declared |= dict.fromkeys(_declared_routers(model), ROUTER)
    declared |= dict.fromkeys(_declared_heads(model), HEAD)
    for each in matrices:
        each.role = declared.get(each.owner) or by_name.get(each.key, "")
        if each.role == EMBEDDING and each.layer is not None:  # a linear layer looks nothing up, whatever its name
            each.role = ""
        if not each.role and each.layer is not None and is_task_head(each.name):
            each.role = HEAD
    return matrices


def matched(matrices: Sequence[Matrix], patterns: Patterns, argument: str) -> list[Matrix]:
    """Those of which any name matches. A pattern that matches none is an error, which names the caller's `argument`."""
    names = matching(dict.fromkeys(name for each in matrices for name in each.names), patterns, argument)
    return [each for each in matrices if any(name in names for name in each.names)]


def notable_size(matrices: Sequence[Matrix]) -> int:
    """From how many values a matrix outside any linear layer is worth a warning: 1% of the model, within bounds."""
    total = sum(each.size for each in matrices if each.role != EMBEDDING)
    return min(2**16, max(2**10, total // 100))


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """The plain linear layers by name, but for routers. Within `separate_experts`, the experts' too."""
    layers = [each for each in survey(model) if each.layer is not None and each.role != ROUTER]
    return {each.name: each.layer for each in layers if is_plain_linear(each.layer)}
