"""Conversions to and from FP8: by the hardware where it has the format, otherwise on the bits."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..dtypes import BF8, FNUZ, Dtype
from ..gpus import Gpu


@dataclass(frozen=True)
class Element:
    """A format as one GPU's kernels see it."""

    dtype: Dtype
    as_bits: bool = False

    @classmethod
    def on(cls, gpu: Gpu, dtype: Dtype) -> "Element":
        return cls(dtype, dtype.is_fp8 and dtype not in gpu.native_fp8)

    @property
    def triton(self) -> str:
        return "u8" if self.as_bits else self.dtype.triton

    @property
    def unsigned_zero(self) -> bool:
        return self.dtype in FNUZ

    @property
    def has_infinity(self) -> bool:
        return self.dtype == BF8

    @property
    def dropped_bits(self) -> int:
        """Of an FP32 fraction."""
        return 23 - self.dtype.fraction_bits

    @property
    def bias(self) -> int:
        return self.dtype.bias

    @property
    def largest(self) -> float:
        return self.dtype.largest


@triton.jit
def widen(x, element: tl.constexpr, to: tl.constexpr):
    """Exactly: FP16 and BF16 hold every FP8 value."""
    if element.as_bits:
        code = x.to(tl.int32)
        magnitude = code & 0x7F
        # Lined up with FP32's fields, a code is its value but for the bias, subnormals included.
        bits = ((code & 0x80) << 24) | (magnitude << element.dropped_bits)
        value = bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - element.bias)
        if element.unsigned_zero:
            is_nan = code == 0x80
        elif element.has_infinity:
            value = tl.where(magnitude == 0x7C, value * float("inf"), value)
            is_nan = magnitude > 0x7C
        else:
            is_nan = magnitude == 0x7F
        wide = tl.where(is_nan, float("nan"), value).to(to)
    elif to.is_bf16() and not x.dtype.is_bf16():
        # The direct conversion goes through a slow unit on NVIDIA's GPUs.
        wide = x.to(tl.float16).to(tl.float32).to(to)
    else:
        wide = x.to(to)
    return wide


@triton.jit
def narrow(x, element: tl.constexpr, to: tl.constexpr):
    """FP32 rounded to nearest, ties to even. FP8 saturates, and NaN stays NaN."""
    if element.as_bits:
        shift: tl.constexpr = element.dropped_bits
        magnitude = tl.minimum(tl.abs(x), element.largest)
        bits = magnitude.to(tl.int32, bitcast=True)
        rounded = (bits + (1 << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift
        normal = rounded - ((127 - element.bias) << (23 - shift))
        # Adding a number whose last place is one subnormal step rounds, and leaves the code there.
        subnormal = (magnitude + 2.0 ** (shift + 1 - element.bias)).to(
            tl.int32, bitcast=True
        ) & 0x7F
        code = tl.where(magnitude < 2.0 ** (1 - element.bias), subnormal, normal)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        if element.unsigned_zero:
            code = tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign))
        else:
            code = tl.where(x != x, 0x7F, code | sign)
        result = code.to(to)
    else:
        result = x.to(to)
    return result


@triton.jit
def round_to_tf32(x):
    """Tensor cores drop the last 13 bits, which would pull every product toward zero."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x != x, float("nan"), rounded)
