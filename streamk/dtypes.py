"""The number formats, under the names that streamk, torch and Triton give them."""

from typing import NamedTuple

# FP8 tensor cores keep 13 fraction bits, so their sum moves to FP32 after this many elements of K.
# It is also the side of a block of scales, which are applied at the same moment.
PROMOTION_INTERVAL = 128


class Dtype(NamedTuple):
    name: str
    torch: str
    triton: str
    itemsize: int
    fraction_bits: int
    bias: int
    largest: float

    @property
    def is_fp8(self) -> bool:
        return self.itemsize == 1

    @property
    def lowest_exponent(self) -> int:
        """Of a normal number."""
        return 1 - self.bias


FP32 = Dtype("fp32", "float32", "fp32", 4, 23, 127, (2 - 2**-23) * 2.0**127)
FP16 = Dtype("fp16", "float16", "fp16", 2, 10, 15, 65504.0)
BF16 = Dtype("bf16", "bfloat16", "bf16", 2, 7, 127, (2 - 2**-7) * 2.0**127)
FP8 = Dtype("fp8", "float8_e4m3fn", "fp8e4nv", 1, 3, 7, 448.0)
BF8 = Dtype("bf8", "float8_e5m2", "fp8e5", 1, 2, 15, 57344.0)
# AMD's: no infinity and no negative zero, whose code is the only NaN.
FP8_FNUZ = Dtype("fp8_fnuz", "float8_e4m3fnuz", "fp8e4b8", 1, 3, 8, 240.0)
BF8_FNUZ = Dtype("bf8_fnuz", "float8_e5m2fnuz", "fp8e5b16", 1, 2, 16, 57344.0)

WIDE = (FP16, BF16, FP32)
OCP = (FP8, BF8)
FNUZ = (FP8_FNUZ, BF8_FNUZ)
EIGHT_BIT = (*OCP, *FNUZ)
ALL = (*WIDE, *EIGHT_BIT)
_NAMED = {name: each for each in ALL for name in (each.name, each.torch, f"torch.{each.torch}")}
_NAMED |= {"e4m3": FP8, "e5m2": BF8}


def dtype_named(name: str) -> Dtype:
    """A format by streamk's name for it, or by torch's."""
    if str(name).lower() not in _NAMED:
        names = ", ".join(each.name for each in ALL)
        raise ValueError(f"unknown dtype {name!r}; choose one of {names}")
    return _NAMED[str(name).lower()]


def from_torch(name: str, dtype: object, allowed: tuple[Dtype, ...] = ALL) -> Dtype:
    """The format of a torch dtype, or an error that lists those `name` may have."""
    known = {f"torch.{each.torch}": each for each in allowed}
    if repr(dtype) not in known:
        raise TypeError(f"{name} must be one of {', '.join(known)}, not {dtype!r}")
    return known[repr(dtype)]
