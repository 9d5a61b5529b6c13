"""The number formats, under the names that streamk, torch and Triton give them."""

from typing import NamedTuple

# FP8 tensor cores keep 13 fraction bits, so their sum moves to FP32 after this many elements of K.
PROMOTION_INTERVAL = 128


class Dtype(NamedTuple):
    name: str
    torch: str
    triton: str
    itemsize: int


FP32 = Dtype("fp32", "float32", "fp32", 4)
FP16 = Dtype("fp16", "float16", "fp16", 2)
BF16 = Dtype("bf16", "bfloat16", "bf16", 2)
FP8 = Dtype("fp8", "float8_e4m3fn", "fp8e4nv", 1)
BF8 = Dtype("bf8", "float8_e5m2", "fp8e5", 1)

OPERANDS = (FP16, BF16, FP8, BF8)
OUTPUTS = (FP16, BF16, FP32)


def from_torch(name: str, dtype: object, allowed: tuple[Dtype, ...]) -> Dtype:
    """The format of a torch dtype, or an error that lists those `name` may have."""
    known = {f"torch.{each.torch}": each for each in allowed}
    if repr(dtype) not in known:
        raise TypeError(f"{name} must be one of {', '.join(known)}, not {dtype!r}")
    return known[repr(dtype)]
