"""Whether the output overlaps itself or an input."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .inputs import Inputs
from .problem import ALIGNMENT, Matrix


def overlaps_itself(matrix: Matrix) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    if rows * columns <= 1:
        return False
    # The shortest walk that returns to an address: across / common rows, down / common columns.
    common = math.gcd(down, across) or 1
    return across // common < rows and down // common < columns


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """For any number of dimensions: False if each stride clears all that the smaller ones span."""
    span = 0
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride <= span:
            return True
        span += stride * (length - 1)
    return False


def overlapping(strides: Sequence[int]) -> ValueError:
    return ValueError(f"out's elements overlap each other: its strides are {strides}")


def check_apart(out: torch.Tensor, inputs: Inputs) -> None:
    """Raise if `out` shares a byte with an input. It may interleave, or be the residual itself."""
    begin, end = _extent(out)
    for name, tensor in zip(inputs._fields, inputs, strict=True):
        if not isinstance(tensor, torch.Tensor):
            continue
        other_begin, other_end = _extent(tensor)
        if end <= other_begin or other_end <= begin:
            continue
        if name == "residual" and _interface(out) == _interface(tensor):
            continue
        if np.shares_memory(*(_ghost(each) for each in (out, tensor))):
            raise ValueError(f"out overlaps {name} in memory")


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of the tensor's storage, which are cheaper to find than its own."""
    storage = tensor.untyped_storage()
    begin = storage.data_ptr()
    return begin, begin + storage.nbytes()


def _interface(tensor: torch.Tensor) -> dict[str, Any]:
    size = tensor.element_size()
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (tensor.data_ptr() or ALIGNMENT, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size if length > 1 else 0 for length, stride in pairs),
    }


def _ghost(tensor: torch.Tensor) -> Any:
    """An array at the tensor's addresses, for NumPy to reason about. It is never read."""
    return np.asarray(SimpleNamespace(__array_interface__=_interface(tensor)))
