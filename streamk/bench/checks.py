"""Checks for results that are too large to hold whole against FP64."""

import torch

from ..schedulers.space import Tile, ceil_div
from ..testing import assert_close

_ROWS = 256
# Two right BF16 products differ by a few roundings, since cuBLAS may sum partials in BF16.
_BF16_TOLERANCE = 0.02


def check_last_rows(
    c: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    tile: Tile,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
) -> None:
    """Hold the end of one matrix against FP64, however the schedule cut it along K."""
    assert_close(
        c[-_ROWS:],
        a[-_ROWS:],
        b,
        scale_a=None if scale_a is None else scale_a[-_ROWS:],
        scale_b=scale_b,
        workers_per_tile=ceil_div(a.shape[1], tile[2]),
    )


def check_near(ours: torch.Tensor, stock: torch.Tensor, tolerance: float = _BF16_TOLERANCE) -> None:
    """Hold every row against torch's, by the norm of their difference."""
    error, size = (
        torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32).flatten()
        for each in (ours - stock, stock)
    )
    worst, row = (error / size).max(0)
    if not worst <= tolerance:
        raise AssertionError(
            f"row {int(row)} differs from torch's by {float(worst):.3g} of its norm, "
            f"and {tolerance} is allowed"
        )
