"""Arithmetic that torch lacks: rounding to any format, and a multiply-add that rounds once."""

import math
from dataclasses import dataclass

import torch

from .dtypes import BF8, WIDE, Dtype

# For each working dtype: its integer twin, its fraction bits and its bias.
_FIELDS = {torch.float32: (torch.int32, 23, 127), torch.float64: (torch.int64, 52, 1023)}


@dataclass(frozen=True)
class Rounding:
    """A format with subnormals, and the way into it: to nearest with ties to even, or to zero."""

    fraction_bits: int
    lowest_exponent: int
    largest: float
    nearest: bool
    overflow: float  # what a finite value becomes if it rounds past `largest`
    infinity: float  # what infinity becomes

    @classmethod
    def to(cls, dtype: Dtype, nearest: bool) -> "Rounding":
        """As IEEE 754 has it. A format without infinity has NaN in its place."""
        infinity = math.inf if dtype in (*WIDE, BF8) else math.nan
        overflow = infinity if nearest else dtype.largest
        bits, lowest = dtype.fraction_bits, dtype.lowest_exponent
        return cls(bits, lowest, dtype.largest, nearest, overflow, infinity)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        last_place = exponents(x).clamp_(min=self.lowest_exponent) - self.fraction_bits
        # Only zero, infinity and NaN ask for a unit outside the working dtype.
        farthest = _FIELDS[x.dtype][2] - 1
        unit = power_of_two(last_place.clamp_(-farthest, farthest), x.dtype)
        value = to_integers(x / unit, self.nearest).mul_(unit)
        beyond = value.abs() > self.largest
        if not beyond.any():
            return value
        limit = torch.full_like(x, self.overflow).masked_fill_(x.isinf(), self.infinity)
        return torch.where(beyond, limit.copysign(x), value)


def exponents(x: torch.Tensor) -> torch.Tensor:
    """The exponent field of FP32 or FP64 values, less its bias."""
    integer, fraction_bits, bias = _FIELDS[x.dtype]
    return (x.view(integer) >> fraction_bits).bitwise_and_(2 * bias + 1).sub_(bias)


def power_of_two(exponent: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    integer, fraction_bits, bias = _FIELDS[dtype]
    return (exponent.to(integer) + bias).bitwise_left_shift_(fraction_bits).view(dtype)


def to_integers(x: torch.Tensor, nearest: bool) -> torch.Tensor:
    """In place."""
    return x.round_() if nearest else x.trunc_()


def add_to_odd(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """x + y, with the last bit set if it is inexact. Rounding that again is as good as once."""
    total = x + y
    from_y = total - x
    lost = (x - (total - from_y)).add_(y - from_y)
    inexact = lost.abs() > 0
    too_far = inexact & (lost.signbit() != total.signbit())
    bits = total.view(_FIELDS[total.dtype][0])
    return (bits - too_far.to(bits.dtype)).bitwise_or_(inexact).view(total.dtype)


def fma(x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    """x * y + z, in the dtype of x. In FP32 it is rounded once, as a GPU's instruction is."""
    if x.dtype == torch.float64:
        return x * y + z
    return add_to_odd(x.double() * y, z.double()).float()
