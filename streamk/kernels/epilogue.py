"""What happens to a tile's whole sum, for both kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Scales(NamedTuple):
    """Each operand's scale: at an address or, where that is null, given by value."""

    a_address: Any
    a_value: Any
    b_address: Any
    b_value: Any


SCALES_TYPES = Scales("*fp32", "fp32", "*fp32", "fp32")


@triton.jit
def read_scale(scales):
    a = tl.load(scales.a_address, mask=scales.a_address.to(tl.int64) != 0, other=scales.a_value)
    b = tl.load(scales.b_address, mask=scales.b_address.to(tl.int64) != 0, other=scales.b_value)
    return a * b


@triton.jit
def finish(total, scale, out):
    """The values of `out` for an FP32 sum: scaled first, and narrowed last."""
    return (total * scale).to(out.start.dtype.element_ty)
