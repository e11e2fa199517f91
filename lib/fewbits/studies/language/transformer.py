"""A small byte-level transformer, and one step of training."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from ...ops.cast import derive_seed

HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


@dataclass(frozen=True)
class Shape:
    width: int = 64
    blocks: int = 2
    context: int = 64
    batch: int = 16  # sequences to a step


class Transformer(nn.Module):
    def __init__(self, shape: Shape, seed: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, shape.width)
        self.position = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.Sequential(*(Block(shape.width) for _ in range(shape.blocks)))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, 256, bias=False)
        source = torch.Generator().manual_seed(derive_seed(seed, "initial weights"))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02, generator=source)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The mean loss, in nats, of predicting each next byte of `tokens[batch, context + 1]`."""
        logits = self.head(self.norm(self.blocks(self.embedding(tokens[:, :-1]) + self.position.weight)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01, fused=True)


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor, rate: float) -> float:
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    loss = model(tokens)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    return loss.item()
