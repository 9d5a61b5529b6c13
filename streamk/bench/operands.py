"""Random operands, made on the device."""

import torch

from ..dtypes import BF16, Dtype
from ..torch_dtypes import to_torch


def random_matrices(
    shape: tuple[int, ...], device: torch.device, dtype: Dtype = BF16, layout: str = "R"
) -> torch.Tensor:
    """A matrix or a stack of them, row-major ("R") or column-major ("C")."""
    if layout == "C":
        return random_matrices(_transposed(shape), device, dtype).mT
    stored = to_torch(dtype)
    drawn = torch.bfloat16 if dtype.is_fp8 else stored
    return torch.randn(shape, dtype=drawn, device=device).to(stored)


def random_scales(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Column-major, as torch._scaled_mm asks."""
    return torch.rand(_transposed(shape), device=device).add(0.5).mT


def _transposed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]
