"""The ring of shared-memory stages between the producer and the consumers.

The producer waits for a stage's `empty` barrier and starts its copies, which complete `full`. Each
consumer waits for `full`, and arrives at `empty` once its wgmmas have read the stage. The ring runs
on across units, so the next unit's operands load during this one's reduction and epilogue.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..units import read_unit
from .dialect import tma_load, wait_for_previous_kernel


class Pipeline(NamedTuple):
    left: Any  # stages x consumers blocks
    rights: Any  # for each piece of the width, one block a stage
    full: Any
    empty: Any


class Cursor(NamedTuple):
    stage: Any
    phase: Any


@gluon.jit
def make_pipeline(left, rights, variant: gl.constexpr):
    stages: gl.constexpr = variant.shape.stages
    pipeline = Pipeline(
        allocate_blocks(left, stages * variant.shape.consumers),
        [allocate_blocks(right, stages) for right in rights],
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(stages):
        mbarrier.init(pipeline.full.index(stage), count=1)
        mbarrier.init(pipeline.empty.index(stage), count=variant.shape.consumers)
    hopper.fence_async_shared()
    return pipeline


@gluon.jit
def allocate_blocks(descriptor, count: gl.constexpr):
    block: gl.constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(
        descriptor.dtype, [count, block[0], block[1]], descriptor.layout
    )


@gluon.jit
def advance(cursor, variant: gl.constexpr):
    wraps = cursor.stage == variant.shape.stages - 1
    return Cursor(gl.where(wraps, 0, cursor.stage + 1), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def corner(unit, variant: gl.constexpr):
    """Where the unit's tile begins in the left operand and in the right."""
    if variant.shape.swapped:
        left, right = unit.column_begin, unit.row_begin
    else:
        left, right = unit.row_begin, unit.column_begin
    return left, right


@gluon.jit
def produce(left, rights, pipeline, table, variant: gl.constexpr):
    shape: gl.constexpr = variant.shape
    unit = read_unit(table, gl.program_id(0))
    # A row ahead, so that no copy waits for the table and the consumers find their rows in L1.
    following = read_unit(table, unit.next_row)
    wait_for_previous_kernel()
    # A fresh barrier counts as having completed phase 1, so the first lap does not wait.
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(1))
    while unit.row_end > 0:
        x, y = corner(unit, variant)
        for k in range(unit.depth_begin, unit.depth_end, shape.depth):
            mbarrier.wait(pipeline.empty.index(cursor.stage), cursor.phase)
            full = pipeline.full.index(cursor.stage)
            mbarrier.expect(full, variant.stage_bytes)
            for lane in gl.static_range(shape.consumers):
                block = pipeline.left.index(cursor.stage * shape.consumers + lane)
                _fetch(left, x + lane * shape.rows, k, full, block, variant.left_k_major)
            for i in gl.static_range(len(rights)):
                block = pipeline.rights[i].index(cursor.stage)
                _fetch(rights[i], y + variant.piece_start(i), k, full, block, variant.right_k_major)
            cursor = advance(cursor, variant)
        unit = following
        following = read_unit(table, unit.next_row)


@gluon.jit
def _fetch(descriptor, position, k, full, block, k_major: gl.constexpr):
    if k_major:
        tma_load(descriptor, [position, k], full, block)
    else:
        tma_load(descriptor, [k, position], full, block)
