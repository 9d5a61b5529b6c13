"""What a tolerance needs to know of the data."""

from typing import NamedTuple

import torch

from ..arguments import check_tensor
from ..dtypes import PROMOTION_INTERVAL


class Magnitudes(NamedTuple):
    """For each element of a product. A chain is 128 elements of K."""

    total: torch.Tensor  # |A| @ |B|
    norm: torch.Tensor  # the root of the sum of the squared products
    drift: torch.Tensor  # the sum of the chains' absolute sums
    peak: torch.Tensor  # the largest chain's share of `total`


@torch.no_grad()
def magnitudes(a: torch.Tensor, b: torch.Tensor) -> Magnitudes:
    """A `magnitude` for `tolerance` that is tighter, and safer, than |A| @ |B| alone."""
    check_tensor("a", a)
    check_tensor("b", b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(
            f"a and b must be (M, K) and (K, N), not {tuple(a.shape)}, {tuple(b.shape)}"
        )
    return measure(a.double(), b.double(), aligned_size(a), aligned_size(b))


def aligned_size(operand: torch.Tensor) -> torch.Tensor:
    """Absolute values in FP64. Tensor cores align a subnormal as the lowest normal number."""
    size = operand.double().abs()
    return size.clamp(min=torch.finfo(operand.dtype).smallest_normal).masked_fill(size == 0, 0)


def measure(
    left: torch.Tensor,
    right: torch.Tensor,
    left_size: torch.Tensor,
    right_size: torch.Tensor,
    by_chain: bool = True,
) -> Magnitudes:
    """`by_chain` takes a pass for each. Without it, their figures are the most they can be."""
    norm = (left_size.square() @ right_size.square()).sqrt_()
    if not by_chain:
        total = left_size @ right_size
        return Magnitudes(total, norm, total, total)
    total, drift, peak = left.new_zeros((3, *norm.shape))
    for start in range(0, len(right), PROMOTION_INTERVAL):
        chain = slice(start, start + PROMOTION_INTERVAL)
        drift += (left[:, chain] @ right[chain]).abs_()
        share = left_size[:, chain] @ right_size[chain]
        total += share
        torch.maximum(peak, share, out=peak)
    return Magnitudes(total, norm, drift, peak)
