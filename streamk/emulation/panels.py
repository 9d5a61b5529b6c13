"""A block's operands, decoded and laid out for either executor of the emulator."""

import math
from typing import NamedTuple

import torch

from .. import formulas
from ..blocks import Block
from ..dtypes import PROMOTION_INTERVAL, Dtype
from ..inputs import Inputs
from ..problem import Problem
from ..rounding import exponents
from ..schedulers.space import ceil_div
from .arithmetic import Arithmetic, to_tf32

# A kernel's patch may reach this far past the last line of a panel.
OVERREACH = 128
# The exponent of zero, so low that its products never set an alignment.
NO_EXPONENT = -1000


class Panel(NamedTuple):
    """Rows of A or columns of B, as (K, pieces, lines). Zeros follow in both directions."""

    values: torch.Tensor
    exponents: torch.Tensor | None  # for a tensor core
    scales: torch.Tensor | None  # one for each 128 of K, if either operand has block scales


def panels(
    arithmetic: Arithmetic, dtype: torch.dtype, problem: Problem, inputs: Inputs, block: Block
) -> list[Panel]:
    """Those of A and of B, with values of `dtype`."""
    operands = inputs.a[block.rows], inputs.b.T[block.columns]
    block_scales = (
        formulas.block_scales_a(problem, inputs, block.rows),
        formulas.block_scales_b(problem, inputs, block.columns),
    )
    made = []
    for lines, scales, side, element in zip(
        operands, block_scales, block.piece, arithmetic.formats, strict=True
    ):
        values = _in_pieces(
            to_tf32(lines.double()) if arithmetic.rounds_to_tf32 else lines, side, dtype
        )
        if scales is None and problem.has_block_scales:
            scales = values.new_ones(len(lines), ceil_div(problem.k, PROMOTION_INTERVAL))
        made.append(
            Panel(
                values,
                None if arithmetic.aligned_bits is None else _exponents(values, element),
                None if scales is None else _in_pieces(scales, side, torch.float32),
            )
        )
    return made


def _in_pieces(lines: torch.Tensor, side: int, dtype: torch.dtype) -> torch.Tensor:
    count, depth = lines.shape
    pitch = ceil_div(count, side) * side
    panel = lines.new_zeros((depth + ceil_div(OVERREACH, pitch), pitch), dtype=dtype)
    panel[:depth, :count] = lines.T
    return panel.unflatten(1, (-1, side))


def _exponents(values: torch.Tensor, element: Dtype) -> torch.Tensor:
    """A subnormal counts as its format's lowest normal number, and infinity as its largest."""
    highest = math.frexp(element.largest)[1] - 1
    own = exponents(values).clamp_(element.lowest_exponent, highest).to(torch.int32)
    return own.masked_fill_(values == 0, NO_EXPONENT)
