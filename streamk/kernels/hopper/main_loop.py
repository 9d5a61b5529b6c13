"""A consumer's main loop: one unit's steps, from the pipeline into FP32 registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .dialect import wait_for_mma
from .pipeline import advance


@gluon.jit
def multiply(unit, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """The unit's sum, as one tensor for each piece of the width, and the cursor after it."""
    gl.assume(unit.depth_begin < unit.depth_end)
    if variant.promote:
        sums, cursor = _promoted(unit, pipeline, cursor, lane, variant)
    else:
        sums, cursor = _chained(unit, pipeline, cursor, lane, variant)
    return sums, cursor


@gluon.jit
def zeros(variant: gl.constexpr):
    sums = ()
    for i in gl.static_range(len(variant.shape.widths)):
        sums += (_zero_piece(variant.shape.widths[i], variant),)
    return sums


@gluon.jit
def _zero_piece(width: gl.constexpr, variant: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, variant.mma_depth])
    return gl.zeros([variant.shape.rows, width], gl.float32, layout)


@gluon.jit
def _chained(unit, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """Sum in the tensor core. One step stays in flight, so a stage is released a step late."""
    tokens = [hopper.warpgroup_mma_init(zero) for zero in zeros(variant)]
    for k in range(unit.depth_begin, unit.depth_end, variant.shape.depth):
        left, rights = _operands(pipeline, cursor, lane, variant)
        issued = ()
        for i in gl.static_range(len(rights)):
            issued += (hopper.warpgroup_mma(left, rights[i], tokens[i], is_async=True),)
        tokens = [hopper.warpgroup_mma_init(value) for value in wait_for_mma(len(issued), issued)]
        mbarrier.arrive(_previous_empty(pipeline, cursor, variant), pred=k > unit.depth_begin)
        cursor = advance(cursor, variant)
    sums = wait_for_mma(0, tokens)
    mbarrier.arrive(_previous_empty(pipeline, cursor, variant))
    return sums, cursor


@gluon.jit
def _previous_empty(pipeline, cursor, variant: gl.constexpr):
    # Derived, not carried: Triton 3.6 does not carry `previous = cursor.stage` round a loop that
    # it enters with that same value.
    return pipeline.empty.index(gl.where(cursor.stage == 0, variant.shape.stages, cursor.stage) - 1)


@gluon.jit
def _promoted(unit, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """Start the tensor core afresh at each step, and add its result in FP32.

    While one consumer adds, another multiplies. Pieces take turns, to share the spare registers.
    """
    sums = zeros(variant)
    for _ in range(unit.depth_begin, unit.depth_end, variant.shape.depth):
        left, rights = _operands(pipeline, cursor, lane, variant)
        added = ()
        for i in gl.static_range(len(rights)):
            fresh = gl.zeros_like(sums[i])
            token = hopper.warpgroup_mma(left, rights[i], fresh, use_acc=False, is_async=True)
            product = hopper.warpgroup_mma_wait(0, (token,))
            if i == len(rights) - 1:
                mbarrier.arrive(pipeline.empty.index(cursor.stage))
            added += (sums[i] + product,)
        sums = added
        cursor = advance(cursor, variant)
    return sums, cursor


@gluon.jit
def _operands(pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """Wait for a stage, and view it as (rows, depth) and as (depth, width) for each piece."""
    mbarrier.wait(pipeline.full.index(cursor.stage), cursor.phase)
    left = pipeline.left.index(cursor.stage * variant.shape.consumers + lane)
    rights = [blocks.index(cursor.stage) for blocks in pipeline.rights]
    if not variant.left_k_major:
        left = left.permute((1, 0))
    if variant.right_k_major:
        rights = [right.permute((1, 0)) for right in rights]
    return left, rights
