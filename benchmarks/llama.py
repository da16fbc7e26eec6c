"""Llama in plain PyTorch, with the plan that splits it across ranks."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn


@dataclasses.dataclass(frozen=True)
class Shape:
    vocabulary: int = 128
    width: int = 32
    hidden: int = 64
    layers: int = 2
    heads: int = 8
    kv_heads: int = 4

    @property
    def head(self):
        return self.width // self.heads


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head = shape.head
        self.q = nn.Linear(shape.width, shape.width, bias=False)
        self.k = nn.Linear(shape.width, shape.kv_heads * shape.head, bias=False)
        self.v = nn.Linear(shape.width, shape.kv_heads * shape.head, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x, cos, sin):
        q, k, v = (
            each(x).unflatten(-1, (-1, self.head)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.gate = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm1, self.attention = nn.RMSNorm(shape.width, eps=1e-5), Attention(shape)
        self.norm2, self.feed_forward = nn.RMSNorm(shape.width, eps=1e-5), FeedForward(shape)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.norm1(x), cos, sin)
        return x + self.feed_forward(self.norm2(x))


class Llama(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.output = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens):
        x, head = self.embedding(tokens), self.shape.head
        rates = 10000.0 ** (torch.arange(0, head, 2, device=tokens.device, dtype=torch.float32) / -head)
        angles = torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.float32)[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.output(self.norm(x))


def split(model, mesh):
    """Tensor parallelism, with sequence parallelism between the products. The logits stay split by column."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        PrepareModuleInput,
        RowwiseParallel,
        SequenceParallel,
        parallelize_module,
    )

    by_position, whole = Shard(1), Replicate()
    plan = {
        "embedding": RowwiseParallel(input_layouts=whole, output_layouts=by_position, use_local_output=False),
        "blocks.*.norm?": SequenceParallel(),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=(by_position, None, None), desired_input_layouts=(whole, None, None)
        ),
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(output_layouts=by_position, use_local_output=False),
        "blocks.*.feed_forward": PrepareModuleInput(input_layouts=by_position, desired_input_layouts=whole),
        "blocks.*.feed_forward.gate": ColwiseParallel(),
        "blocks.*.feed_forward.up": ColwiseParallel(),
        "blocks.*.feed_forward.down": RowwiseParallel(output_layouts=by_position, use_local_output=False),
        "norm": SequenceParallel(),
        "output": ColwiseParallel(input_layouts=by_position, use_local_output=False),
    }
    return parallelize_module(model, mesh, plan)
