"""Choose, compile and launch the emulator's kernel for one block."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ... import resident
from ...blocks import Block
from ...emulation.arithmetic import Arithmetic
from ...emulation.panels import Panel, panels
from ...inputs import Inputs
from ...problem import Problem
from ...rounding import Rounding
from ...schedulers.space import MAX_DIMENSION, ceil_div
from .. import build
from .kernel import Side, streamk_emulator


@dataclass(frozen=True)
class Masking:
    """Rounding toward zero as one AND, on values scaled until their subnormals are FP32's.

    It does not saturate, so it serves only data that cannot overflow.
    """

    rounding: Rounding

    @property
    def mask(self) -> int:
        return -1 << (23 - self.rounding.fraction_bits)

    @property
    def shift(self) -> int:
        """The binades by which products are scaled down, half of them in each operand."""
        return 126 + self.rounding.lowest_exponent

    @property
    def scale_up(self) -> float:
        return 2.0**self.shift

    def scale_down(self, left: torch.Tensor, right: torch.Tensor) -> bool:
        """In place. False if that spoilt a value, or if the sums could overflow."""
        # A truncated sum stops growing once its last place exceeds every product.
        reach = left.abs().max().double() * right.abs().max() * (4 << self.rounding.fraction_bits)
        serves = reach <= self.rounding.largest
        for values, shift in (left, self.shift // 2), (right, self.shift - self.shift // 2):
            before = values.clone()
            serves &= (values.mul_(2.0**-shift) * 2.0**shift == before).all()
        return bool(serves)


@dataclass(frozen=True)
class Variant:
    arithmetic: Arithmetic
    has_block_scales: bool
    masking: Masking | None = None

    @property
    def masks(self) -> bool:
        return self.masking is not None

    @property
    def promotes(self) -> bool:
        return self.arithmetic.interval < MAX_DIMENSION

    @property
    def _is_light(self) -> bool:
        """Whether a product costs so little that loads would bind."""
        return self.masks or self.arithmetic.is_plain_fp32

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self._is_light else self.arithmetic.working_dtype

    @property
    def rows(self) -> int:
        """Of a program's patch."""
        return 64 if self._is_light else 32

    @property
    def columns(self) -> int:
        return 2 * self.rows

    @property
    def unroll(self) -> int:
        return 4 if self._is_light else 1

    def source(self) -> build.Source:
        side = Side(
            "*fp32" if self.dtype == torch.float32 else "*fp64",
            () if self.arithmetic.aligned_bits is None else "*i32",
            "*fp32" if self.has_block_scales else (),
            "i32",
            "i64",
        )
        types = side, side, "*i32", "*fp32"
        return build.Source(streamk_emulator, types, {"num_warps": 4, "num_stages": 1})


def multiply(
    arithmetic: Arithmetic,
    advance: Callable[[float], None],
    problem: Problem,
    inputs: Inputs,
    block: Block,
) -> torch.Tensor:
    """A `reference.Multiply`, once the first two are given. `advance` is told of products made."""
    device = inputs.a.device
    variant, sides = _prepare(arithmetic, problem, inputs, block)
    columns = block.down, block.across, block.depth_begin, block.depth_end
    units = torch.from_numpy(np.stack(columns, axis=1).astype(np.int32)).to(device)
    sums = units.new_empty((len(units), *block.piece), dtype=torch.float32)
    patches = ceil_div(block.piece[0], variant.rows) * ceil_div(block.piece[1], variant.columns)
    arguments: list[int] = []
    for panel, lines, pieces in zip(sides, block.piece, block.grid, strict=True):
        arguments += [*(each.data_ptr() for each in panel if each is not None), lines]
        arguments.append(pieces * lines)
    launch = build.load(variant, device).launch
    with torch.accelerator.device_index(device.index):
        stream = resident.current_stream(device.index)
        launch(len(units) * patches, stream, *arguments, units.data_ptr(), sums.data_ptr())
    advance(block.shape[0] * block.shape[1] * problem.k)
    return sums


def _prepare(
    arithmetic: Arithmetic, problem: Problem, inputs: Inputs, block: Block
) -> tuple[Variant, list[Panel]]:
    truncates = arithmetic.aligned_bits is None and not arithmetic.rounding.nearest
    if truncates and not torch.version.hip:
        masking = Masking(arithmetic.rounding)
        sides = panels(arithmetic, torch.float32, problem, inputs, block)
        if masking.scale_down(sides[0].values, sides[1].values):
            return Variant(arithmetic, problem.has_block_scales, masking), sides
    variant = Variant(arithmetic, problem.has_block_scales)
    return variant, panels(arithmetic, variant.dtype, problem, inputs, block)
