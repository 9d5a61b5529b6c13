"""Warps that load a left operand whose lines TMA cannot reach, because they are not aligned.

They are slower than TMA, but about as fast as device memory. So if the other operand has few lines
they spare a copy. Two groups of them take the steps in turn, and one loads while the other stores.
The host has turned the operand so that its rows are K.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...problem import CACHE_LINE
from ..dependent import wait_for_previous_kernel
from ..strided import locate_along
from ..units import read_unit
from .dialect import barrier
from .fragments import line_by_line
from .instructions import leave
from .pipeline import advance, first_stage, left_block, oriented

_LINES = gl.constexpr(64)
_STEPS_AHEAD = gl.constexpr(2)
_PLACES_A_LINE = gl.constexpr(CACHE_LINE // 2)


@gluon.jit
def load_by_threads(unit, left, shared, group: gl.constexpr, variant: gl.constexpr):
    """A group may miss a phase of a stage. Its own step before shows that the phase has ended."""
    pipeline, depth = shared.pipeline, variant.shape.depth
    cursor, turn = first_stage(), gl.to_tensor(0)
    wait_for_previous_kernel()
    while unit.row_end > 0:
        x, _ = oriented(unit.row_begin, unit.column_begin, variant)
        for k in range(unit.depth_begin, unit.depth_end, depth):
            if turn == group:
                for half in gl.static_range(variant.left.halves):
                    block = left_block(pipeline.left, cursor, 0, half, variant)
                    line, ends = half * shared.out.columns + x, (unit.depth_end, left.columns)
                    values = _read(left, (k, line), ends, block, variant)
                    _prefetch(left, (k + _STEPS_AHEAD * depth, line), ends, block, variant)
                    mbarrier.wait(pipeline.empty.index(cursor.stage), cursor.phase)
                    for i in gl.static_range(len(values)):
                        block.slice(i * _LINES, _LINES).store(values[i])
                hopper.fence_async_shared()
                barrier()
                mbarrier.arrive(pipeline.full.index(cursor.stage))
            cursor, turn = advance(pipeline, cursor, variant), turn ^ 1
        unit = read_unit(shared.table, unit.next_row)
    leave()


@gluon.jit
def _read(left, corner, ends, block, variant: gl.constexpr):
    """A few lines at a time, because each line's offset holds two registers."""
    lines, places = line_by_line(_LINES, block.shape[1], 2, 4)
    values = ()
    for first in gl.static_range(0, gl.constexpr(block.shape[0]), _LINES):
        own = (
            (corner[0], corner[1] + first)
            if variant.left.k_major
            else (corner[0] + first, corner[1])
        )
        at, inside = locate_along(left, 1 - variant.left.k_major, own, ends, lines, places, 1)
        values += (gl.load(at, mask=inside, other=0.0),)
    return values


@gluon.jit
def _prefetch(left, corner, ends, block, variant: gl.constexpr):
    """A block into L2, by the last place of each cache line's worth.

    Along K the step before has fetched the first. Across K that takes a second address.
    """
    extra: gl.constexpr = 1 - variant.left.k_major
    lines, places = line_by_line(block.shape[0], block.shape[1] // _PLACES_A_LINE + extra, 1, 4)
    places = gl.maximum((places + 1 - extra) * _PLACES_A_LINE - 1, 0)
    at, inside = locate_along(left, 1 - variant.left.k_major, corner, ends, lines, places, 1)
    ptx: gl.constexpr = "prefetch.global.L2 [$1]; // $0"
    at = gl.where(inside, at, left.start)
    gl.inline_asm_elementwise(ptx, "=r,l", [at], gl.int32, is_pure=False, pack=1)
