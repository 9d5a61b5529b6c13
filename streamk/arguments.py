"""The checks on a call's tensors, which all come before any launch."""

import math
import numbers
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import dtypes
from .problem import ALIGNMENT, Matrix, Problem
from .schedulers.space import MAX_DIMENSION

# All that a plan depends on in a tensor: dtype, shape, strides, device, and whether it is aligned.
Signature = tuple[torch.dtype, torch.Size, tuple[int, ...], torch.device, bool]


def signature(name: str, tensor: torch.Tensor) -> Signature:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError as error:
        raise TypeError(f"{name} must be a dense tensor, with storage and strides") from error
    if tensor.is_neg() or not (address or tensor.is_meta or tensor.numel() == 0):
        raise TypeError(f"{name}, a {type(tensor).__name__}, does not hold its values in memory")
    return tensor.dtype, tensor.shape, strides, tensor.device, address % ALIGNMENT == 0


def checked_problem(
    a: Signature, b: Signature, out: Signature | None, out_dtype: torch.dtype | None
) -> Problem:
    left, right = _matrix("a", a, dtypes.OPERANDS), _matrix("b", b, dtypes.OPERANDS)
    if left.shape[1] != right.shape[0]:
        raise ValueError(
            f"the shapes do not fit: a is {left.shape} and b is {right.shape}, "
            f"and K is {left.shape[1]} in one and {right.shape[0]} in the other"
        )
    is_fp8 = left.dtype.itemsize == right.dtype.itemsize == 1
    if left.dtype != right.dtype and not is_fp8:
        raise TypeError(f"a and b must have one dtype, or both be FP8, not {a[0]} and {b[0]}")
    for name, other in (("b", b), ("out", out)):
        if other is not None and other[3] != a[3]:
            raise ValueError(f"tensors must be on one device: a is on {a[3]}, {name} on {other[3]}")
    shape = left.shape[0], right.shape[1]
    dtype = dtypes.BF16 if is_fp8 else left.dtype
    if out_dtype is not None:
        dtype = dtypes.from_torch("out_dtype", out_dtype, dtypes.OUTPUTS)
    if out is None:
        return Problem(left, right, Matrix(dtype, shape, (shape[1], 1)))
    if out_dtype not in (None, out[0]):
        raise TypeError(f"out is {out[0]}, but out_dtype is {out_dtype}")
    result = _matrix("out", out, dtypes.OUTPUTS)
    if result.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {result.shape}")
    if _overlaps_itself(result):
        raise ValueError(f"out's elements overlap each other: its strides are {result.strides}")
    return Problem(left, right, result)


def checked_scale(name: str, scale: object, device: torch.device) -> float | torch.Tensor:
    if scale is None:
        return 1.0
    if isinstance(scale, numbers.Real):
        return float(scale)
    if not isinstance(scale, torch.Tensor):
        raise TypeError(f"{name} must be a number or a tensor, not {type(scale).__name__}")
    dtype, shape, _, place, _ = signature(name, scale)
    if dtype != torch.float32:
        raise TypeError(f"{name} must be torch.float32, not {dtype}")
    if scale.numel() != 1:
        raise ValueError(f"{name} must have one element, not shape {tuple(shape)}")
    if place != device:
        raise ValueError(f"tensors must be on one device: a is on {device}, {name} on {place}")
    return scale


def check_apart(out: torch.Tensor, **inputs: torch.Tensor | float) -> None:
    """Raise if `out` shares a byte with an input. Views that only interleave are fine."""
    begin, end = _extent(out)
    for name, tensor in inputs.items():
        if isinstance(tensor, float):
            continue
        other_begin, other_end = _extent(tensor)
        if (
            begin < other_end
            and other_begin < end
            and np.shares_memory(*map(_ghost, (out, tensor)))
        ):
            raise ValueError(f"out overlaps {name} in memory")


def _matrix(name: str, tensor: Signature, allowed: tuple[dtypes.Dtype, ...]) -> Matrix:
    dtype, shape, strides, _, aligned = tensor
    if len(shape) != 2:
        raise ValueError(f"{name} must have 2 dimensions, not shape {tuple(shape)}")
    if max(shape) > MAX_DIMENSION:
        raise ValueError(f"{name}'s shape {tuple(shape)} is past the limit of {MAX_DIMENSION:,}")
    element = dtypes.from_torch(f"{name}'s dtype", dtype, allowed)
    return Matrix(element, (shape[0], shape[1]), (strides[0], strides[1]), aligned)


def _overlaps_itself(matrix: Matrix) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    if rows * columns <= 1:
        return False
    # The shortest walk that returns to an address: across / common rows, down / common columns.
    common = math.gcd(down, across) or 1
    return across // common < rows and down // common < columns


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of the tensor's storage, which are cheaper to find than its own."""
    storage = tensor.untyped_storage()
    begin = storage.data_ptr()
    return begin, begin + storage.nbytes()


def _ghost(tensor: torch.Tensor) -> Any:
    """An array at the tensor's addresses, for NumPy to reason about. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (tensor.data_ptr() or ALIGNMENT, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
