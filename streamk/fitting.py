"""Fit the kernel shapes to a problem: its formats, layouts, scales and epilogue."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .dtypes import PROMOTION_INTERVAL
from .gpus import Gpu
from .kernel_shapes import (
    HOPPER_16_BIT,
    HOPPER_FP8,
    HOPPER_IN_REGISTERS,
    HOPPER_IN_STRANDS,
    PORTABLE,
    WIDTH_GRAIN,
    HopperShape,
    KernelShape,
    PortableShape,
)
from .problem import ALIGNMENT, Matrix, Problem, Scale
from .schedulers.clusters import Cluster

HOPPER_SHARED_BYTES = 227 * 1024
# The rest is for barriers, and for what Triton takes to pass values between threads.
USABLE_SHARED_BYTES = 224 * 1024
# The rest is for staging the output. An elastic shape keeps so much for each consumer.
_PIPELINE_BYTES, _STAGING_BYTES = 210 * 1024, 8 * 1024
# Large clusters wait for their slowest worker, and gain by more stages. Others lose a little.
MOST_STAGES, _STAGES_ALONE = 12, 8
# By number of consumers: the registers of a thread that are free for sums, operands and scales.
_REGISTERS = {1: 184, 2: 196, 3: 128}
_EPILOGUE_REGISTERS = 32
_WIDEST_PROMOTED = 128
WARP_GROUP_THREADS = 128
# Of 16-bit lines. Those that are so far apart are aligned alike.
STRANDS = ALIGNMENT // 2
_FEW_ROWS, _BYTES_AHEAD = 64, 32 * 1024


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


def oriented[T](shape: HopperShape, for_a: T, for_b: T) -> tuple[T, T]:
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
    left, right = sides(problem, shape)
    total = left.halves * margin_bytes(shape)
    for side, lines in (left, shape.height), (right, right.lines):
        scales = 4 * side.is_blocked
        total += side.halves * lines * (shape.depth * side.matrix.dtype.itemsize + scales)
    return total


def margin_bytes(shape: HopperShape) -> int:
    """What strands add to a left block, whichever way its lines run."""
    return shape.in_strands * max(shape.height, shape.depth) * ALIGNMENT


def ring_bytes(problem: Problem, shape: HopperShape) -> int:
    """The most that a kernel's stages take."""
    if shape.elastic:
        return USABLE_SHARED_BYTES - shape.consumers * _STAGING_BYTES
    return shape.stages * stage_bytes(problem, shape)


def count_stages(problem: Problem, shape: HopperShape, cluster: Cluster) -> int:
    if not shape.elastic:
        return shape.stages
    most = MOST_STAGES if cluster.size >= 4 else _STAGES_ALONE
    return min(ring_bytes(problem, shape) // stage_pitch(problem, shape), most)


def stage_pitch(problem: Problem, shape: HopperShape) -> int:
    """From one stage to the next. An elastic shape's lack the lines that a launch does not load."""
    unloaded = sum(shape.widths) - loaded_width(problem, shape)
    return stage_bytes(problem, shape) - unloaded * shape.depth * problem.itemsize


def loaded_width(problem: Problem, shape: HopperShape) -> int:
    """Lines that run across K are loaded by whole pieces."""
    piece = shape.widths[0] if shape.elastic and is_right_across(problem, shape) else 1
    return shape.width + -shape.width % piece


def is_right_across(problem: Problem, shape: HopperShape) -> bool:
    """Whether the kernel meets a right operand whose lines run across K, copied or not."""
    in_place, copy = (oriented(shape, *axes(problem, shape))[1] for axes in (tma_axes, repacks))
    return (copy if in_place is None else in_place) != shape.swapped


def steps_ahead(problem: Problem, shape: HopperShape) -> int:
    """Of b: those that a worker prefetches into L2 while the kernel before it ends.

    It pays where b's bytes bind. Elsewhere, in strands and past these bytes, it delays real loads.
    """
    if problem.m > _FEW_ROWS or (shape.in_strands and shape.swapped):
        return 0
    _, columns, depth = shape.tile
    step_bytes = columns * problem.halves * depth * problem.b.dtype.itemsize
    return max(_BYTES_AHEAD // step_bytes, 1)


def tma_axes(problem: Problem, shape: HopperShape) -> tuple[int | None, int | None]:
    """For a and b: the inner axis by which it is read in place, or None if it needs a copy.

    From shared memory wgmma takes 16-bit operands either way round, and others only along K.
    """
    a_transposes, b_transposes = oriented(shape, shape.in_registers, False)

    def axis(matrix: Matrix, k_axis: int, may_transpose: bool) -> int | None:
        axes = (k_axis, 1 - k_axis) if may_transpose else (k_axis,)
        return next((each for each in axes if matrix.pitch(each)), None)

    a, b = problem.a, problem.b
    b_transposes = (b_transposes or b.dtype.itemsize == 2) and problem.halves_are_aligned
    a_in_strands, b_in_strands = oriented(shape, shape.in_strands, False)
    return (
        a.line_axis if a_in_strands else axis(a, 1, a_transposes or a.dtype.itemsize == 2),
        b.line_axis if b_in_strands else axis(b, 0, b_transposes),
    )


def repacks(problem: Problem, shape: KernelShape) -> tuple[int | None, int | None]:
    """For a and b: the inner axis of the copy that is made first, or None."""
    if not isinstance(shape, HopperShape):
        return None, None
    a, b = problem.a, problem.b
    a_in_place, b_in_place = (axis is not None for axis in tma_axes(problem, shape))
    a_axis = a.inner_axis if a.dtype.itemsize == 2 else 1
    b_axis = b.inner_axis if b.dtype.itemsize == 2 and problem.halves_are_aligned else 0
    return None if a_in_place else a_axis, None if b_in_place else b_axis


def hopper_shapes(problem: Problem, promote: bool) -> tuple[HopperShape, ...]:
    """One for each kernel that can run the problem."""
    a, b = problem.a, problem.b
    # For a and b: whether it lies aligned across K, and only so.
    across = bool(a.pitch(0) and not a.pitch(1)), bool(b.pitch(1) and not b.pitch(0))
    a_axis, b_axis = tma_axes(problem, HOPPER_16_BIT[0])
    stranded = (
        a_axis is None and _has_strands(a) and not problem.is_stack,
        b_axis is None and _has_strands(b) and not problem.is_stack and problem.halves_are_aligned,
    )
    return _hopper_shapes(problem.formats, across, stranded, promote)


def _has_strands(matrix: Matrix) -> bool:
    axis = matrix.line_axis
    if axis is None:
        return False
    return matrix.shape[1 - axis] >= STRANDS and matrix.strides[1 - axis] >= matrix.shape[axis] > 0


@functools.lru_cache(maxsize=1024)
def _hopper_shapes(
    formats: Problem, across: tuple[bool, bool], stranded: tuple[bool, bool], promote: bool
) -> tuple[HopperShape, ...]:
    fitted = (_fit(formats, shape, promote) for shape in _family(formats, across, stranded))
    return tuple(dict.fromkeys(shape for shape in fitted if shape is not None))


def width_grain(problem: Problem, kernel: KernelShape) -> int:
    """By how much a kernel's tiles may differ in width for this problem; 0 if they may not."""
    if not isinstance(kernel, HopperShape) or not kernel.elastic:
        return 0
    if problem.groups_rows and not kernel.swapped:
        return kernel.widths[0]  # the output's descriptor clips rows, so it cannot clip columns
    is_along_lines = problem.out.inner_axis != kernel.swapped
    return max(WIDTH_GRAIN, is_along_lines * ALIGNMENT // problem.out.dtype.itemsize)


def every_width(kernel: KernelShape, grain: int) -> list[KernelShape]:
    """Widest first."""
    if not grain or not isinstance(kernel, HopperShape):
        return [kernel]
    return [kernel.narrowed(width) for width in range(kernel.width, kernel.narrowest - 1, -grain)]


def served(problem: Problem, kernels: Iterable[KernelShape]) -> list[KernelShape]:
    """Every shape at which the kernels can run the problem."""
    return [shape for each in kernels for shape in every_width(each, width_grain(problem, each))]


def _family(
    problem: Problem, across: tuple[bool, bool], stranded: tuple[bool, bool]
) -> list[HopperShape]:
    a, b, itemsize = problem.a, problem.b, problem.itemsize
    if a.dtype.itemsize != b.dtype.itemsize:
        # Narrow tiles do best with one consumer. Wide ones take short steps, to keep four stages.
        return [
            replace(shape, swapped=b.dtype.is_fp8, depth=64 if sum(shape.widths) > 128 else 128)
            for shape in HOPPER_IN_REGISTERS
            if shape.consumers == 1 or sum(shape.widths) > 64
        ]
    if itemsize == 2:
        # The narrowest tiles read b once, so they never gain by a copy of it.
        family = [shape for shape in HOPPER_16_BIT if shape.elastic or not stranded[1]]
        return family + [shape for shape in HOPPER_IN_STRANDS if stranded[shape.swapped]]
    in_place = HOPPER_FP8 if itemsize == 1 else HOPPER_16_BIT
    family = [replace(shape, depth=shape.depth // max(itemsize // 2, 1)) for shape in in_place]
    for swapped in True, False:
        if across[swapped]:
            depth = 128 // itemsize
            family += [
                replace(shape, swapped=swapped, depth=depth) for shape in HOPPER_IN_REGISTERS
            ]
    return family


def _fit(problem: Problem, shape: HopperShape, promote: bool) -> HopperShape | None:
    if promote:
        # A step may not span two blocks of scales, and a fresh sum must fit beside the total.
        wide, rest = divmod(shape.width, _WIDEST_PROMOTED)
        widths = (_WIDEST_PROMOTED,) * wide + (rest,) * (rest > 0) if wide else shape.widths
        depth = min(shape.depth, PROMOTION_INTERVAL)
        shape = replace(shape, widths=widths, depth=depth, narrowest=0)
    left, right = sides(problem, shape)
    beside = max(promote * shape.rows * shape.widths[0], _EPILOGUE_REGISTERS * WARP_GROUP_THREADS)
    words = shape.rows * sum(shape.widths) * problem.halves + beside
    if shape.in_registers:
        words += shape.rows * left.halves * shape.depth * problem.itemsize // 4
    registers = words // WARP_GROUP_THREADS
    if right.is_blocked and not right.one_scale:
        registers += shape.widths[0] // 4
    stages = min(shape.stages, MOST_STAGES, _PIPELINE_BYTES // stage_bytes(problem, shape))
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
