"""The warp that fills the pipeline with block scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...dtypes import PROMOTION_INTERVAL
from ..dependent import wait_for_previous_kernel
from ..epilogue import fused_of, line_addresses
from ..units import read_unit
from .dialect import copy_async
from .fragments import interleaved_rows
from .pipeline import advance, first_stage, left_block, oriented, right_block

_BLOCK = gl.constexpr(PROMOTION_INTERVAL)


@gluon.jit
def produce_scales(unit, shared, variant: gl.constexpr):
    """Scales have any strides, so they come element by element, through cp.async."""
    pipeline, out, fused, table = shared
    lanes: gl.constexpr = variant.shape.lanes
    cursor = first_stage()
    wait_for_previous_kernel()
    while unit.row_end > 0:
        x, y = oriented(unit.row_begin, unit.column_begin, variant)
        x_end, y_end = oriented(unit.row_end, out.columns, variant)
        own = fused_of(unit.problem, fused, variant.fusion)
        lefts, rights = oriented(own.scale_a, own.scale_b, variant)
        for k in range(unit.depth_begin, unit.depth_end, variant.shape.depth):
            mbarrier.wait(pipeline.empty.index(cursor.stage), cursor.phase)
            if variant.left.scaling.per_block:
                for half in gl.static_range(variant.left.halves):
                    for lane in gl.static_range(lanes):
                        block = left_block(pipeline.left_scales, cursor, half, lane, lanes, variant)
                        line = x + lane * variant.shape.rows
                        _fetch_scales(
                            lefts, half * out.columns, line, x_end, k, block, variant.left
                        )
            for i in gl.static_range(len(pipeline.right_scales)):
                for half in gl.static_range(variant.right.halves):
                    block = right_block(pipeline.right_scales, cursor, i, half, variant)
                    line = y + variant.piece_start(i)
                    _fetch_scales(rights, half * out.columns, line, y_end, k, block, variant.right)
            async_copy.mbarrier_arrive(pipeline.full.index(cursor.stage), increment_count=False)
            cursor = advance(pipeline, cursor, variant)
        unit = read_unit(table, unit.next_row)
    # The warp ends after this, and its copies must not outlive it.
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fetch_scales(scales, half_start, first, end, k, block, side: gl.constexpr):
    lines = gl.arange(0, block.shape[0], layout=gl.BlockedLayout([1], [32], [1], [0]))
    if side.interleaving > 1:
        lines = interleaved_rows(lines, side.interleaving)
    at = line_addresses(scales, first + lines, end, half_start, side.scaling.shift)
    copy_async(block, at + k // _BLOCK * scales.depth_stride)
