"""How far a right result may lie from the exact product of its rounded operands."""

import math
from typing import NamedTuple, TypeVar

import torch

from .. import dtypes
from ..schedulers.space import MAX_DIMENSION, ceil_div, whole_number

Magnitude = TypeVar("Magnitude", float, torch.Tensor)

_FP32_ROUNDOFF = 2.0**-24


class _TensorCore(NamedTuple):
    """One instruction aligns `products` and the running sum to the largest, and truncates them."""

    products: int
    aligned_bits: int
    sum_bits: int

    @property
    def worst_loss(self) -> float:
        """What one instruction can lose, relative to its largest term."""
        return self.products * 2.0**-self.aligned_bits + 2.0**-self.sum_bits


# For each operand size, the coarsest accumulator among Ampere, Ada and Hopper. That of TF32 also
# covers FP32's own additions.
_CORES = {1: _TensorCore(16, 13, 13), 2: _TensorCore(8, 24, 23), 4: _TensorCore(4, 24, 23)}
# Rounding both factors of a product to TF32, which the reference does not do.
_TF32_LOSS = 2.0**-10


def tolerance(
    k: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    *,
    magnitude: Magnitude,
    workers_per_tile: int = 1,
    partial_dtype: torch.dtype = torch.float32,
    fast_accum: bool = False,
    longest_unit: int | None = None,
    tf32: bool = False,
) -> tuple[float, Magnitude]:
    """(rtol, atol), such that a right result has |c - exact| <= rtol * |exact| + atol.

    Args:
        k: the length of the sum.
        dtype, out_dtype: of the wider operand and of the result.
        magnitude: |A| @ |B| times the scales: its largest element, or a tensor of them all.
        workers_per_tile: how many partials were summed. Their order does not matter.
        partial_dtype: what they were summed in.
        fast_accum: whether FP8 sums stayed in the tensor core.
        longest_unit: the most elements of K in one partial; by default all of them.
        tf32: whether FP32 operands were rounded to TF32.
    """
    k = whole_number("k", k, 0, MAX_DIMENSION)
    partials = whole_number("workers_per_tile", workers_per_tile, 1, MAX_DIMENSION)
    unit = k if longest_unit is None else whole_number("longest_unit", longest_unit, 0, k)
    itemsize = dtypes.from_torch("dtype", dtype).itemsize
    dtypes.from_torch("out_dtype", out_dtype)
    dtypes.from_torch("partial_dtype", partial_dtype, dtypes.WIDE)
    if bool(torch.as_tensor(magnitude < 0).any()):
        raise ValueError("magnitude is |A| @ |B|, and cannot be negative")

    promoted = itemsize == 1 and not fast_accum
    chain = min(unit, dtypes.PROMOTION_INTERVAL) if promoted else unit
    chains = ceil_div(k, max(chain, 1)) or 1
    core = _CORES[itemsize]
    worst = core.worst_loss * ceil_div(chain, core.products)
    # Truncation is biased: on average it takes half the worst loss, from a sum that is half grown.
    bias = worst / 4
    # Around the bias, the losses of independent stretches of K average out.
    stretches = chains if promoted else ceil_div(chain, core.products) or 1
    spread = worst / 2 / math.sqrt(stretches)
    if promoted:
        # A chain's bias has the sign of its sum, so the biases cancel as the chains do. The first
        # of its four instructions on Hopper has no running sum to be truncated against.
        relative, absolute = bias * 3 / 4 + spread, spread
    else:
        relative, absolute = bias, bias + spread
    absolute += (
        math.sqrt(chains) * _FP32_ROUNDOFF + (partials - 1) * rounding_error(partial_dtype)[0]
    )
    if tf32:
        absolute += _TF32_LOSS
    # Rounding the scales, their product and the scaled sum, and then the result.
    rounding, underflow = rounding_error(out_dtype)
    rounding += 4 * _FP32_ROUNDOFF
    return relative + rounding, magnitude * (absolute * (1 + rounding)) + underflow


def rounding_error(dtype: torch.dtype) -> tuple[float, float]:
    """The most that rounding to `dtype` changes a value: relatively, and among the subnormals."""
    element = dtypes.from_torch("dtype", dtype)
    roundoff = 2.0 ** -(element.fraction_bits + 1)
    return roundoff, roundoff * 2.0 ** (1 - element.bias)
