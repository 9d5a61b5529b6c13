"""An FP8 weight and its scales: made, checked, and laid out for the kernels."""

from typing import Any, NamedTuple

import torch

from .. import dtypes
from ..arguments import check_tensor, is_wrapper, number, signature
from ..checks import checked_matrix
from ..dtypes import PROMOTION_INTERVAL
from ..problem import Matrix
from ..quantization import Block, quantize
from ..schedulers.space import ceil_div

ROWS = (1, -1)
STRIPS = (1, PROMOTION_INTERVAL)
_BLOCKS = (None, ROWS, STRIPS, (PROMOTION_INTERVAL, PROMOTION_INTERVAL))


class Quantized(NamedTuple):
    weight: torch.nn.Parameter  # (N, K)
    scale: torch.Tensor  # (), (N, 1), (N, K/128) or (N/128, K/128)
    block: Block


def checked_block(dtype: object, block: Any) -> Block:
    dtypes.from_torch("dtype", dtype, dtypes.EIGHT_BIT)
    block = tuple(block) if isinstance(block, list) else block
    if block not in _BLOCKS:
        raise ValueError(f"block must be one of {', '.join(map(str, _BLOCKS))}, not {block!r}")
    return block


def from_wide(weight: torch.Tensor, dtype: torch.dtype, block: Block) -> Quantized:
    values, scale = quantize(weight.detach(), dtype, block)
    return Quantized(_frozen(values), scale.contiguous(), block)


def from_stored(weight: torch.Tensor, scale: torch.Tensor | float) -> Quantized:
    """The scale's shape says what its blocks are."""
    n, k = checked_matrix("weight", signature("weight", weight), dtypes.EIGHT_BIT).shape
    if not isinstance(scale, torch.Tensor):
        scale = weight.new_tensor(number("scale", scale, " or a tensor"), dtype=torch.float32)
    dtypes.from_torch("scale's dtype", scale.dtype, dtypes.WIDE)
    check_beside("scale", scale, weight)
    down, across = (ceil_div(size, PROMOTION_INTERVAL) for size in (n, k))
    shapes = (), (n, 1), (n, across), (down, across)
    shape = () if scale.numel() == 1 else (n, 1) if scale.shape == (n,) else tuple(scale.shape)
    if shape not in shapes:
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}. For a weight of {(n, k)} it must have one "
            f"element, or shape ({n},), {shapes[1]}, {shapes[2]} or {shapes[3]}"
        )
    return Quantized(
        _frozen(weight.detach()),
        scale.detach().float().reshape(shape).contiguous(),
        _BLOCKS[shapes.index(shape)],
    )


def check_beside(name: str, tensor: torch.Tensor, weight: torch.Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.device != weight.device:
        raise ValueError(f"weight is on {weight.device}, and {name} on {tensor.device}")


def laid_out(weight: torch.Tensor) -> torch.Tensor:
    """In aligned rows along K, which need no copy at a call. It is `weight` itself if it can be."""
    if is_wrapper(weight):
        return weight
    matrix = checked_matrix("weight", signature("weight", weight))
    if matrix.pitch(1):
        return weight
    dense = matrix._replace(strides=(matrix.shape[1], 1), aligned_start=True)
    strides = (dense if dense.pitch(1) else Matrix.packed(matrix.dtype, matrix.shape, 1)).strides
    return weight.new_empty_strided(matrix.shape, strides).copy_(weight.detach())


def _frozen(weight: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(laid_out(weight), requires_grad=False)
