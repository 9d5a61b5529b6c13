"""How far a right result may lie from the exact product of its rounded operands.

The docs on numerics derive each term.
"""

import math
from typing import Any, NamedTuple

import torch

from .. import dtypes
from ..arguments import number
from ..emulation.models import GENERATIONS
from ..schedulers.space import MAX_DIMENSION, ceil_div, whole_number
from .sizes import Magnitudes

FP32_ROUNDOFF, _FP32_SMALLEST = 2.0**-24, 2.0**-149
# The coarsest of the generations. Its TF32 also covers FP32's own additions.
_CORES = GENERATIONS["ada"].cores
# Rounding both factors of a product to TF32, which the reference does not do.
_TF32_LOSS = 2.0**-10 + 2.0**-22


class Bound(NamedTuple):
    """An FP32 sum's error, for each unit of its figures. Numbers, or tensors over the output."""

    exact: Any
    total: Any
    norm: Any
    drift: Any
    reach: Any  # the most that any of the partials can add up to
    cuts: Any
    floor: Any

    def atol(self, magnitude: Any) -> Any:
        if not isinstance(magnitude, Magnitudes):
            return (self.total + self.reach) * magnitude + self.floor
        total, norm, drift, peak = magnitude
        reach = torch.minimum(total, drift + self.cuts * peak)
        of_chains = self.norm * norm + self.drift * drift
        return self.total * total + of_chains + self.reach * reach + self.floor


def tolerance(
    k: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    *,
    magnitude: float | torch.Tensor | Magnitudes,
    workers_per_tile: int = 1,
    partial_dtype: torch.dtype = torch.float32,
    fast_accum: bool = False,
    longest_unit: int | None = None,
    tf32: bool = False,
    worst_case: bool = False,
) -> tuple[float, Any]:
    """(rtol, atol), such that a right result has |c - exact| <= rtol * |exact| + atol.

    Args:
        k: the length of the sum.
        dtype, out_dtype: of the wider operand and of the result.
        magnitude: |A| @ |B| times the scales, as its largest element or a tensor of them all; or,
            for a tighter bound, `magnitudes(a, b)`.
        workers_per_tile: how many partials were summed. Their order does not matter.
        partial_dtype: what they were rounded to and summed in.
        fast_accum: whether FP8 sums stayed in the tensor core.
        longest_unit: the most elements of K in one partial; by default all of them.
        tf32: whether FP32 operands were rounded to TF32.
        worst_case: give the bound that holds for any data, in place of the statistical one.
    """
    dtypes.from_torch("out_dtype", out_dtype)
    measured = isinstance(magnitude, Magnitudes)
    if not isinstance(magnitude, Magnitudes):
        magnitude = _checked_magnitude(magnitude)
    bound = bound_of_sum(
        k,
        dtype,
        workers_per_tile,
        partial_dtype,
        fast_accum,
        longest_unit,
        tf32,
        worst_case,
        measured,
    )
    # Rounding the scales, their product and the scaled sum, and then the result.
    rounding, underflow = rounding_error(out_dtype)
    rounding += 4 * FP32_ROUNDOFF
    relative = bound.exact * (1 + rounding) + rounding
    return relative, bound.atol(magnitude) * (1 + rounding) + underflow


def _checked_magnitude(magnitude: object) -> float | torch.Tensor:
    is_tensor = isinstance(magnitude, torch.Tensor)
    given = magnitude if is_tensor else number("magnitude", magnitude, " or a tensor")
    wide = torch.as_tensor(given, dtype=torch.float64)
    if not (wide.isfinite() & (wide >= 0)).all():
        raise ValueError(
            "magnitude is |A| @ |B|, so it must be finite and not negative; compute it in FP32"
        )
    return wide if is_tensor else float(wide)


def bound_of_sum(
    k: int,
    dtype: torch.dtype,
    workers_per_tile: int,
    partial_dtype: torch.dtype,
    fast_accum: bool,
    longest_unit: int | None,
    tf32: bool,
    worst_case: bool,
    measured: bool,
) -> Bound:
    """`measured` says whether the bound will be given `Magnitudes`."""
    k = whole_number("k", k, 0, MAX_DIMENSION)
    cuts = whole_number("workers_per_tile", workers_per_tile, 1, MAX_DIMENSION) - 1
    unit = k if longest_unit is None else whole_number("longest_unit", longest_unit, 0, k)
    itemsize = dtypes.from_torch("dtype", dtype).itemsize
    dtypes.from_torch("partial_dtype", partial_dtype, dtypes.WIDE)

    promoted = itemsize == 1 and not fast_accum
    chain = min(unit, dtypes.PROMOTION_INTERVAL) if promoted else unit
    chains = ceil_div(k, max(chain, 1)) or 1
    core = _CORES[itemsize]
    assert core.sum_bits
    instructions = ceil_div(chain, core.products)
    worst = instructions * (core.products * 2.0**-core.fraction_bits + 2.0**-core.sum_bits)
    # Truncation is biased: on average it takes half the worst loss, from a sum that is half grown.
    bias, spread = worst / 4, worst / 2
    exact = total = norm = drift = 0.0
    if worst_case:
        total = worst
    elif promoted and measured:
        # One product can dominate, and cost its chain the worst loss. The norm is no less than it.
        drift, norm = bias, worst - bias
    elif promoted:
        # A chain's bias has the sign of its sum, so the biases cancel as the chains do. The first
        # of its four instructions on Hopper has no running sum to be truncated against.
        total = spread / math.sqrt(chains)
        exact = bias * 3 / 4 + total
    else:
        total = bias + spread / math.sqrt(instructions or 1)
        # Without the norm, a dominant product is taken to show in the result.
        exact, norm = (bias, worst - 2 * bias) if measured else (worst - total, 0.0)
    total += (chains if worst_case else math.sqrt(chains)) * FP32_ROUNDOFF + tf32 * _TF32_LOSS
    roundoff, underflow = rounding_error(partial_dtype)
    floor = k * _FP32_SMALLEST + (cuts + 1) * underflow
    return Bound(exact + roundoff, total, norm, drift, cuts * roundoff, cuts, floor)


def rounding_error(dtype: torch.dtype) -> tuple[float, float]:
    """The most that rounding to `dtype` changes a value: relatively, and among the subnormals."""
    element = dtypes.from_torch("dtype", dtype)
    roundoff = 2.0 ** -(element.fraction_bits + 1)
    return roundoff, roundoff * 2.0**element.lowest_exponent
