"""`streamk.rounding`, for FP32 and FP64 tensors in a kernel."""

import triton
import triton.language as tl


@triton.jit
def exponents(x):
    if x.dtype.is_fp64():
        field = (x.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF
    else:
        field = (x.to(tl.int32, bitcast=True) >> 23) & 0xFF
    return field - x.dtype.exponent_bias


@triton.jit
def power_of_two(exponent, dtype: tl.constexpr):
    field = exponent + dtype.exponent_bias
    bits = field.to(tl.int64) << 52 if dtype.is_fp64() else field << 23
    return bits.to(dtype, bitcast=True)


@triton.jit
def to_integers(x, nearest: tl.constexpr):
    if nearest:
        # The last place of this number is 1, so adding it rounds.
        shift: tl.constexpr = 1.5 * 2.0**x.dtype.fp_mantissa_width
        whole = x + shift - shift
    else:
        size = tl.floor(tl.abs(x))
        whole = tl.where(x < 0, -size, size)
    return whole


@triton.jit
def rounded(x, rounding: tl.constexpr):
    last_place = tl.maximum(exponents(x), rounding.lowest_exponent) - rounding.fraction_bits
    farthest: tl.constexpr = x.dtype.exponent_bias - 1
    last_place = tl.minimum(tl.maximum(last_place, -farthest), farthest)
    whole = to_integers(x * power_of_two(-last_place, x.dtype), rounding.nearest)
    value = whole * power_of_two(last_place, x.dtype)
    limit = tl.where(tl.abs(x) == float("inf"), rounding.infinity, rounding.overflow).to(x.dtype)
    return tl.where(tl.abs(value) > rounding.largest, tl.where(x < 0, -limit, limit), value)


@triton.jit
def add_to_odd(x, y):
    """For FP64."""
    total = x + y
    from_y = total - x
    lost = (x - (total - from_y)) + (y - from_y)
    inexact = tl.abs(lost) > 0
    too_far = inexact & ((lost < 0) != (total < 0))
    bits = total.to(tl.int64, bitcast=True) - too_far.to(tl.int64)
    return (bits | inexact.to(tl.int64)).to(tl.float64, bitcast=True)


@triton.jit
def fma_toward_zero(x, y, z):
    """In FP32, with subnormals, which libdevice's function would flush."""
    return tl.inline_asm_elementwise(
        "fma.rz.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, z], tl.float32, is_pure=True, pack=1
    )
