"""The ring of shared-memory stages between the producers and the consumers.

A producer waits for a stage's `empty` barrier and starts its copies, which complete `full`. Each
consumer waits for `full`, and arrives at `empty` once it has read the stage. The ring runs on
across units, so the next unit's operands load during this one's reduction and epilogue.

A stage has a left block for each consumer and a right block for each piece of the width. With
SwiGLU, B's side has each block twice: once for each half.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..dependent import wait_for_previous_kernel
from ..units import read_unit
from .pairing import count_arrivals_from, meet_partner


class Pipeline(NamedTuple):
    left: Any
    rights: Any  # one ring for each piece
    left_scales: Any  # likewise, or empty for a side without block scales
    right_scales: Any
    full: Any
    empty: Any


class Cursor(NamedTuple):
    stage: Any
    phase: Any


@gluon.jit
def make_pipeline(left, rights, sharing, variant: gl.constexpr):
    stages: gl.constexpr = variant.shape.stages
    lefts: gl.constexpr = stages * variant.shape.consumers * variant.left.halves
    left_scales, right_scales = (), ()
    if variant.left.scaling.per_block:
        left_scales = _allocate_scales(lefts, variant.shape.rows, variant.left)
    if variant.right.scaling.per_block:
        for i in gl.static_range(len(rights)):
            right_scales += (
                _allocate_scales(
                    stages * variant.right.halves, variant.shape.widths[i], variant.right
                ),
            )
    pipeline = Pipeline(
        allocate_blocks(left, lefts),
        [allocate_blocks(right, stages * variant.right.halves) for right in rights],
        left_scales,
        right_scales,
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout()),
    )
    count_arrivals_from(1, variant)
    for stage in gl.static_range(stages):
        # TMA's producer arrives once. That of the scales arrives once for each thread of its warp.
        mbarrier.init(pipeline.full.index(stage), count=1 + 32 * variant.fusion.has_block_scales)
    count_arrivals_from(1 + (sharing > 0).to(gl.int32), variant)
    for stage in gl.static_range(stages):
        mbarrier.init(pipeline.empty.index(stage), count=variant.shape.consumers)
    hopper.fence_async_shared()
    meet_partner(variant)
    return pipeline


@gluon.jit
def allocate_blocks(descriptor, count: gl.constexpr):
    block: gl.constexpr = descriptor.block_type.shape
    shape: gl.constexpr = [count, block[len(block) - 2], block[len(block) - 1]]
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def _allocate_scales(count: gl.constexpr, lines: gl.constexpr, side: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [count, 1 if side.one_scale else lines], layout)


@gluon.jit
def first_unit(table, variant: gl.constexpr):
    """A table that the host wrote can be read while the kernel before this one ends."""
    if variant.fusion.grouped:
        wait_for_previous_kernel()
    return read_unit(table, gl.program_id(0))


@gluon.jit
def left_block(ring, cursor, lane: gl.constexpr, half: gl.constexpr, variant: gl.constexpr):
    return ring.index((cursor.stage * variant.shape.consumers + lane) * variant.left.halves + half)


@gluon.jit
def right_block(ring, cursor, half: gl.constexpr, variant: gl.constexpr):
    return ring.index(cursor.stage * variant.right.halves + half)


@gluon.jit
def advance(cursor, variant: gl.constexpr):
    wraps = cursor.stage == variant.shape.stages - 1
    return Cursor(gl.where(wraps, 0, cursor.stage + 1), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def oriented(for_a, for_b, variant: gl.constexpr):
    """What belongs to a and b, as (left, right); or the other way round."""
    return (for_b, for_a) if variant.shape.swapped else (for_a, for_b)
