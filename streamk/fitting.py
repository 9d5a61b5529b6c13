"""Fit the kernel shapes to a problem: its formats, layouts, scales and epilogue."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from .dtypes import PROMOTION_INTERVAL
from .gpus import Gpu
from .kernel_shapes import (
    HOPPER_16_BIT,
    HOPPER_FP8,
    HOPPER_IN_REGISTERS,
    PORTABLE,
    HopperShape,
    KernelShape,
    PortableShape,
)
from .problem import Matrix, Problem, Scale

HOPPER_SHARED_BYTES = 227 * 1024
# The rest is for staging the output.
_PIPELINE_BYTES = 210 * 1024
# By number of consumers: the registers of a thread that are free for sums, operands and scales.
_REGISTERS = {1: 184, 2: 196, 3: 128}
_EPILOGUE_REGISTERS = 32
WARP_GROUP_THREADS = 128
STRIP_ROWS = 16
_FEW_ROWS, _BYTES_AHEAD = 64, 32 * 1024

T = TypeVar("T")


class Side(NamedTuple):
    """The left or the right operand of a Hopper shape."""

    matrix: Matrix
    k_axis: int
    scale: Scale | None
    halves: int  # the blocks that it loads for each one of the tile
    lines: int  # of one consumer's left block, or of all the right pieces
    one_scale: bool  # whether the lines of each block or piece share a block scale

    @property
    def is_blocked(self) -> bool:
        return self.scale is not None and self.scale.blocked


def oriented(shape: HopperShape, for_a: T, for_b: T) -> tuple[T, T]:
    """What belongs to a and b, as (left, right); or the other way round."""
    return (for_b, for_a) if shape.swapped else (for_a, for_b)


def sides(problem: Problem, shape: HopperShape) -> tuple[Side, Side]:
    a_lines, b_lines = oriented(shape, shape.rows, sum(shape.widths))
    a_pieces, b_pieces = oriented(shape, (shape.rows,), shape.widths)

    def one_scale(scale: Scale | None, pieces: tuple[int, ...], start: int) -> bool:
        within_blocks = len(set(pieces)) == 1 and start % PROMOTION_INTERVAL == 0
        return scale is not None and scale.lines > 1 and within_blocks

    second_half = problem.n * (problem.halves - 1)
    a_shares = one_scale(problem.scale_a, a_pieces, 0)
    b_shares = one_scale(problem.scale_b, b_pieces, second_half)
    a = Side(problem.a, 1, problem.scale_a, 1, a_lines, a_shares)
    b = Side(problem.b, 0, problem.scale_b, problem.halves, b_lines, b_shares)
    return oriented(shape, a, b)


def stage_bytes(problem: Problem, shape: HopperShape) -> int:
    total = 0
    for side, blocks in zip(sides(problem, shape), (shape.consumers, 1), strict=True):
        scales = 4 * side.is_blocked
        total += (
            blocks * side.halves * side.lines * (shape.depth * side.matrix.dtype.itemsize + scales)
        )
    return total


def strip_rows(side: Side, axis: int | None) -> int:
    """Of the strips in which a block that crosses A's edge is loaded; 0 if it loads whole."""
    return STRIP_ROWS if axis == side.k_axis == 1 and side.lines > 2 * STRIP_ROWS else 0


def shares_an_sm(problem: Problem, shape: HopperShape) -> bool:
    """Whether two workers fit on one SM, or one beside a worker of the next kernel."""
    return 2 * shape.stages * stage_bytes(problem, shape) < HOPPER_SHARED_BYTES


def steps_ahead(problem: Problem, shape: HopperShape) -> tuple[int, int]:
    """Of a and of b: those that a worker prefetches into L2 while the kernel before it ends.

    It pays where b's bytes bind. Elsewhere, and past these bytes, it delays the real loads.
    """
    _, columns, depth = shape.tile
    step_bytes = columns * problem.halves * depth * problem.b.dtype.itemsize
    return 0, max(_BYTES_AHEAD // step_bytes, 1) if problem.m <= _FEW_ROWS else 0


def tma_axes(problem: Problem, shape: HopperShape) -> tuple[int | None, int | None]:
    """For a and b: the inner axis by which TMA reads it in place, or None if it needs a copy.

    From shared memory wgmma takes 16-bit operands either way round, and others only along K.
    """
    a_transposes, b_transposes = oriented(shape, shape.in_registers, False)

    def axis(matrix: Matrix, k_axis: int, may_transpose: bool) -> int | None:
        axes = (k_axis, 1 - k_axis) if may_transpose else (k_axis,)
        return next((each for each in axes if matrix.pitch(each)), None)

    a, b = problem.a, problem.b
    b_transposes = (b_transposes or b.dtype.itemsize == 2) and problem.halves_are_aligned
    return axis(a, 1, a_transposes or a.dtype.itemsize == 2), axis(b, 0, b_transposes)


def repacks(problem: Problem, shape: KernelShape) -> tuple[int | None, int | None]:
    """For a and b: the inner axis of the copy that is made first, or None."""
    if not isinstance(shape, HopperShape):
        return None, None
    a, b = problem.a, problem.b
    a_in_place, b_in_place = (axis is not None for axis in tma_axes(problem, shape))
    a_axis = a.inner_axis if a.dtype.itemsize == 2 else 1
    b_axis = b.inner_axis if b.dtype.itemsize == 2 and problem.halves_are_aligned else 0
    return None if a_in_place else a_axis, None if b_in_place else b_axis


def hopper_shapes(problem: Problem, promote: bool) -> list[HopperShape]:
    fitted = (_fit(problem, shape, promote) for shape in _family(problem))
    return list(dict.fromkeys(shape for shape in fitted if shape is not None))


def _family(problem: Problem) -> list[HopperShape]:
    a, b, itemsize = problem.a, problem.b, problem.itemsize
    if a.dtype.itemsize != b.dtype.itemsize:
        # Narrow tiles do best with one consumer. Wide ones take short steps, to keep four stages.
        return [
            replace(shape, swapped=b.dtype.is_fp8, depth=64 if sum(shape.widths) > 128 else 128)
            for shape in HOPPER_IN_REGISTERS
            if shape.consumers == 1 or sum(shape.widths) > 64
        ]
    if itemsize == 2:
        return list(HOPPER_16_BIT)
    in_place = HOPPER_FP8 if itemsize == 1 else HOPPER_16_BIT
    family = [replace(shape, depth=shape.depth // max(itemsize // 2, 1)) for shape in in_place]
    for swapped, operand, k_axis in ((True, b, 0), (False, a, 1)):
        if not operand.pitch(k_axis) and operand.pitch(1 - k_axis):
            depth = 128 // itemsize
            family += [
                replace(shape, swapped=swapped, depth=depth) for shape in HOPPER_IN_REGISTERS
            ]
    return family


def _fit(problem: Problem, shape: HopperShape, promote: bool) -> HopperShape | None:
    if promote:
        # A step may not span two blocks of scales, and a fresh sum must fit beside the total.
        widths = (128, 128) if shape.widths == (256,) else shape.widths
        shape = replace(shape, widths=widths, depth=min(shape.depth, PROMOTION_INTERVAL))
    left, right = sides(problem, shape)
    beside = max(promote * shape.rows * shape.widths[0], _EPILOGUE_REGISTERS * WARP_GROUP_THREADS)
    words = shape.rows * sum(shape.widths) * problem.halves + beside
    if shape.in_registers:
        words += shape.rows * left.halves * shape.depth * problem.itemsize // 4
    registers = words // WARP_GROUP_THREADS
    if right.is_blocked and not right.one_scale:
        registers += shape.widths[0] // 4
    stages = min(shape.stages, _PIPELINE_BYTES // stage_bytes(problem, shape))
    fits = registers <= _REGISTERS[shape.consumers] and stages >= 3
    return replace(shape, stages=stages) if fits else None


def portable_shapes(problem: Problem, gpu: Gpu) -> list[PortableShape]:
    shapes = []
    for shape in PORTABLE:
        m, n, depth = shape.tile
        # AMD's programs have 64 KiB of shared memory, and SwiGLU loads B twice.
        stages = 2 if gpu.is_amd else 3 if problem.halves > 1 else shape.stages
        if n * problem.halves <= 128:
            shapes.append(PortableShape((m, n, depth // problem.itemsize), shape.warps, stages))
    return shapes
