"""The number formats as torch's own objects, which `dtypes` cannot hold: it loads without torch."""

import torch

from .dtypes import Dtype


def to_torch(dtype: Dtype) -> torch.dtype:
    return getattr(torch, dtype.torch)


def default_out_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a.itemsize > 1 else b if b.itemsize > 1 else torch.bfloat16
