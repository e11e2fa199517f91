"""A pretrained causal language model, in the form that the training loop takes."""

import copy
from functools import lru_cache

import torch
from torch import nn
from torch.nn import functional

from ...files.hub import block_linears
from ...models.experts import is_fused_experts
from .language_model import Source, resident_network, resident_tokenizer

TOKENIZED_BYTES = 2**20  # of each part of the corpus


@lru_cache(maxsize=2)
def _tokens(source: Source, text: bytes) -> torch.Tensor:
    return torch.tensor(resident_tokenizer(source)(text.decode(errors="ignore")))


def as_tokens(source: Source, text: torch.Tensor) -> torch.Tensor:
    """The start of a tensor of bytes, as the model's tokens."""
    return _tokens(source, text[:TOKENIZED_BYTES].numpy().tobytes())


class Pretrained(nn.Module):
    """Only the linear layers and experts of its blocks learn, and dropout is off."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.network = copy.deepcopy(resident_network(source))
        self.blocks = nn.ModuleList(block_linears(self.network).values()).requires_grad_()
        for experts in filter(is_fused_experts, self.network.modules()):
            experts.requires_grad_()
        self.head = self.network.get_output_embeddings()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.network(tokens[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
