"""The data of one call, as every executor takes it."""

from typing import NamedTuple

import torch


class Inputs(NamedTuple):
    """c = (activation(factor * scaled product + bias) + beta * residual) * scale_out"""

    a: torch.Tensor
    b: torch.Tensor
    factor: float  # alpha, times the scales that were given as numbers
    scale_a: torch.Tensor | None
    scale_b: torch.Tensor | None
    bias: torch.Tensor | None
    beta: float
    residual: torch.Tensor | None
    scale_out: float | torch.Tensor | None
    offs: torch.Tensor | None = None  # where each group ends
