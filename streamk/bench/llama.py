"""Llama's decoder layers in plain PyTorch, with the linear layers that Hugging Face gives them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .classes import Dimensions
from .draws import Step

_ROTARY_BASE = 500_000
_EPSILON = 1e-5


class Context(NamedTuple):
    """What a step reads besides its input. Its tokens take the cache's last positions."""

    cos: Tensor  # (tokens, head size)
    sin: Tensor
    cache: Tensor  # (layers, keys then values, batch, key-value heads, positions, head size)

    @classmethod
    def random(cls, sizes: Dimensions, step: Step, device: torch.device) -> "Context":
        """Decoding follows a full cache. A prefill starts its sequence, and fills the cache."""
        length, head = sizes.positions if step.tokens == 1 else step.tokens, sizes.head_size
        positions = torch.arange(length - step.tokens, length, device=device)
        frequencies = _ROTARY_BASE ** (-torch.arange(0, head, 2, device=device) / head)
        angles = (positions[:, None] * frequencies).repeat(1, 2)
        shape = sizes.layers, 2, step.batch, sizes.key_value_heads, length, head
        cache = torch.randn(shape, dtype=torch.bfloat16, device=device)
        return cls(angles.cos().bfloat16(), angles.sin().bfloat16(), cache)


class Decoder(nn.Module):
    """In BF16, from hidden states to hidden states: it has no embedding and no head."""

    def __init__(self, sizes: Dimensions, device: torch.device) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(sizes, device) for _ in range(sizes.layers))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor) -> Tensor:
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            x = layer(x, cos, sin, keys, values)
        return x


class _Layer(nn.Module):
    def __init__(self, sizes: Dimensions, device: torch.device) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False, device=device, dtype=torch.bfloat16)
        hidden, key_value = sizes.hidden, sizes.key_value_heads * sizes.head_size
        self.head_size = sizes.head_size
        self.input_layernorm, self.post_attention_layernorm = (
            nn.RMSNorm(hidden, _EPSILON, device=device, dtype=torch.bfloat16) for _ in range(2)
        )
        self.q_proj = linear(hidden, hidden)
        self.k_proj = linear(hidden, key_value)
        self.v_proj = linear(hidden, key_value)
        self.o_proj = linear(hidden, hidden)
        self.gate_proj = linear(hidden, sizes.inner)
        self.up_proj = linear(hidden, sizes.inner)
        self.down_proj = linear(sizes.inner, hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        x = x + self._attend(self.input_layernorm(x), cos, sin, keys, values)
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(functional.silu(self.gate_proj(normed)) * self.up_proj(normed))

    def _attend(self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        q, k, v = (
            project(x).view(batch, tokens, -1, self.head_size).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        keys[:, :, -tokens:] = _rotated(k, cos, sin)
        values[:, :, -tokens:] = v
        attended = functional.scaled_dot_product_attention(
            _rotated(q, cos, sin), keys, values, is_causal=tokens > 1, enable_gqa=True
        )
        return self.o_proj(attended.transpose(1, 2).reshape(batch, tokens, -1))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin
