"""What a module's class computes: torch's, transformers', and the training libraries'. None of these is imported."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import Any

import torch
from torch import nn

from .experts import ExpertLinear

_LIBRARIES = ("transformer_engine", "megatron")
_LIBRARY_LINEAR = re.compile(r"Linear|LayerNormMLP|GroupedMLP")
_NOT_VALUES = {"dtype", "device", "shape", "size", "is_cuda", "requires_grad"}  # what else code asks of a weight

# By package, the classes whose own `forward` multiplies its first argument by the weight, in whatever precision.
_ONE_PRODUCT = {
    "transformer_engine": {"Linear"},
    "megatron": {"ColumnParallelLinear", "RowParallelLinear", "TELinear"},
    "torchao": {
        "FakeQuantizedLinear",
        "Float8BlockwiseLinear",
        "Float8Linear",
        "Float8LinearNoCompile",
        "Int8MixedPrecisionTrainingLinear",
        "MXFakeQuantizedLinear",
        "MXFP8Linear",
        "NVFP4FakeQuantizedLinear",
        "NVFP4Linear",
    },
    "transformers": {"FalconLinear"},
}


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is transformers' transposed linear layer."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the layer's class computes a product with its weight and nothing else, so that a recipe can do it."""
    return is_conv1d(module) or type(module).forward in (nn.Linear.forward, ExpertLinear.forward)


def is_one_product(module: nn.Module) -> bool:
    """Whether the layer's input, weight and output are those of one product, even if a library computes it."""
    author = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return is_plain_linear(module) or author.__name__ in _ONE_PRODUCT.get(_package(author), ())


def is_torch_linear(module: nn.Module) -> bool:
    """Whether it is an `nn.Linear` or a subclass, a `Conv1D`, or one of an expert's projections."""
    return isinstance(module, nn.Linear | ExpertLinear) or is_conv1d(module)


def is_library_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer of Transformer Engine or Megatron: plain, grouped, or fused with a norm."""
    theirs = [cls.__name__ for cls in type(module).__mro__ if _package(cls) in _LIBRARIES]
    if not any(_LIBRARY_LINEAR.search(name) for name in theirs):
        return False
    holds_weights = bool(list(module.parameters(recurse=False)))  # and does not merely hold layers
    return holds_weights or is_one_product(module)


def why_not_one_product(module: nn.Module) -> str:
    """What a linear layer does besides, in words for a warning."""
    classes = " ".join(cls.__name__ for cls in type(module).__mro__)
    if "Grouped" in classes:
        return "it is a grouped GEMM"
    if "LayerNorm" in classes:
        return "a norm is fused into it, so the product's input is hidden"
    return "its class has a forward of its own"


def _attribute_chains(code: CodeType) -> Iterator[list[str]]:
    """Each run of attributes that the code reads, such as `["fc", "weight", "T"]` for `self.fc.weight.T`."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for is_attribute, run in groupby(steps, lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD")):
        if is_attribute:
            yield [each.argval for each in run]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attribute_chains(constant)


@lru_cache(maxsize=1024)
def bypassed_children(cls: type) -> frozenset[str]:
    """The attributes of which a module's `forward` takes the `weight`, and which none of its methods could call."""
    methods: dict[str, list[list[str]]] = {}
    for base in cls.__mro__:
        for name, method in vars(base).items():
            if inspect.isfunction(method) and base is not nn.Module and name != "__init__":
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                methods.setdefault(name, []).extend(_attribute_chains(code))
    running = ["forward"]
    for name in running:  # grows by the methods that it calls
        running += {chain[0] for chain in methods.get(name, ()) if chain[0] in methods}.difference(running)
    read = set()
    for chain in (chain for name in running for chain in methods.get(name, ())):
        if chain[1:2] == ["weight"] and _NOT_VALUES.isdisjoint(chain[2:]):
            read.add(chain[0])
    called = {chain[0] for chains in methods.values() for chain in chains if chain[1:] in ([], ["forward"])}
    return frozenset(read - called)


def weight_parts(layer: Any) -> list[torch.Tensor]:
    """A linear layer's weight as `[out, in]`, in one part unless Transformer Engine split it along the outputs."""
    if is_conv1d(layer):
        return [layer.weight.T]
    return [getattr(layer, name) for name in getattr(layer, "weight_names", ["weight"])]


def weight_of(layer: Any) -> torch.Tensor:
    """A linear layer's weight as `[out, in]`."""
    parts = weight_parts(layer)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def shape_of(layer: Any) -> tuple[int, int]:
    """A linear layer's `(out, in)`, even while its weight is sharded. Several weights count as one, stacked."""
    if is_conv1d(layer):
        return layer.nf, layer.nx
    if is_torch_linear(layer):
        return layer.out_features, layer.in_features
    weights = [each for each in layer.parameters() if each.dim() > 1]
    if not weights:  # Megatron's tied head is given its weight at each call
        return getattr(layer, "output_size", 0), getattr(layer, "input_size", 0)
    depth = weights[0].shape[-1]
    return sum(each.numel() for each in weights) // depth, depth
