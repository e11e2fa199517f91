"""Stand-ins for the linear layers of Transformer Engine and Megatron, which need a GPU.

They have the real ones' module paths, attributes, arguments and results, as of August 2026, and compute in plain torch.
"""

import torch
from torch import nn
from torch.distributed.nn import functional as collectives
from torch.nn.functional import layer_norm, linear


def _weight(*shape):
    return nn.Parameter(torch.randn(shape))


class Linear(nn.Module):
    __module__ = "transformer_engine.pytorch.module.linear"

    def __init__(self, in_features, out_features, parameters_split=()):
        super().__init__()
        self.weight_names = [f"{name}_weight" for name in parameters_split] or ["weight"]
        for name in self.weight_names:
            self.register_parameter(name, _weight(out_features // len(self.weight_names), in_features))

    def forward(self, inp, is_first_microbatch=None):
        return linear(inp, torch.cat([getattr(self, name) for name in self.weight_names]))


class TELinear(Linear):
    __module__ = "megatron.core.extensions.transformer_engine"

    def forward(self, x):
        return super().forward(x), None


class TERowParallelLinear(TELinear):
    __module__ = TELinear.__module__


class LayerNormLinear(nn.Module):
    __module__ = "transformer_engine.pytorch.module.layernorm_linear"

    def __init__(self, size):
        super().__init__()
        self.weight = _weight(size, size)

    def forward(self, inp):
        return linear(layer_norm(inp, inp.shape[-1:]), self.weight)


class GroupedLinear(nn.Module):
    __module__ = "transformer_engine.pytorch.module.grouped_linear"

    def __init__(self, size):
        super().__init__()
        self.weight0 = _weight(size, size)
        self.weight1 = _weight(size, size)


class ColumnParallelLinear(nn.Module):
    """With a group, it gathers the tokens of every rank first."""

    __module__ = "megatron.core.tensor_parallel.layers"

    def __init__(self, weight, tp_group=None):
        super().__init__()
        self.weight = None if weight is None else nn.Parameter(weight.clone())
        self.tp_group = tp_group
        self.sequence_parallel = tp_group is not None

    def forward(self, input_, weight=None):
        if self.sequence_parallel:
            input_ = torch.cat(collectives.all_gather(input_, self.tp_group))
        return linear(input_, self.weight if weight is None else weight), None


class RowParallelLinear(nn.Module):
    """It adds up every rank's product, and keeps its own share of the tokens."""

    __module__ = ColumnParallelLinear.__module__

    def __init__(self, weight, tp_group):
        super().__init__()
        self.weight = nn.Parameter(weight.clone())
        self.tp_group = tp_group
        self.sequence_parallel = True

    def forward(self, input_):
        total = collectives.all_reduce(linear(input_, self.weight), group=self.tp_group)
        return total.chunk(self.tp_group.size())[self.tp_group.rank()], None
