"""A consumer's main loop: one unit's steps, from the pipeline into FP32 registers.

A sum is a tuple with a tensor for each piece of the width, and with SwiGLU for each half of B.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..formats import widen
from .dialect import wait_for_mma
from .fragments import operand_layout, sum_layout
from .merging import begin_merge, choose_width, end_merge
from .pipeline import (
    advance,
    count_stages,
    enter_stage,
    left_address,
    left_block,
    release,
    right_block,
)
from .strands import read_strands, unshift
from .transposing import read_transposed


@gluon.jit
def multiply(unit, lines, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """The unit's sum over at least `lines` of the right operand, and the cursor after it."""
    gl.assume(unit.depth_begin < unit.depth_end)
    if variant.shape.elastic:
        choose_width(lines)
    if variant.promote:
        sums, cursor = _promoted(unit, pipeline, cursor, lane, variant)
    elif variant.shape.in_registers:
        sums, cursor = _chained_from_registers(unit, pipeline, cursor, lane, variant)
    else:
        sums, cursor = _chained(unit, pipeline, cursor, lane, variant)
    return sums, cursor


@gluon.jit
def zeros(variant: gl.constexpr):
    sums = ()
    for j in gl.static_range(len(variant.sum_widths)):
        sums += (zero_piece(variant.sum_widths[j], variant),)
    return sums


@gluon.jit
def zero_piece(width: gl.constexpr, variant: gl.constexpr):
    layout: gl.constexpr = sum_layout(variant.lane_warps, width, variant.mma_depth)
    return gl.zeros([variant.lane_rows, width], gl.float32, layout)


@gluon.jit
def _chained(unit, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """Sum in the tensor core. One step stays in flight, so a stage is released a step late."""
    tokens = [hopper.warpgroup_mma_init(zero) for zero in zeros(variant)]
    for k in range(unit.depth_begin, unit.depth_end, variant.shape.depth):
        enter_stage(pipeline, cursor, variant.right_lead, variant)
        lefts = _take_lefts(pipeline, cursor, True, lane, variant)
        issued = _issue(_pairs(lefts, pipeline, cursor, lane, variant), tokens, variant)
        values = wait_for_mma(len(issued) // variant.run, issued)
        tokens = [hopper.warpgroup_mma_init(value) for value in values]
        release(pipeline, _previous(pipeline, cursor, variant), k > unit.depth_begin, variant)
        cursor = advance(pipeline, cursor, variant)
    sums = wait_for_mma(0, tokens)
    release(pipeline, _previous(pipeline, cursor, variant), True, variant)
    return sums, cursor


@gluon.jit
def _chained_from_registers(unit, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """Sum in the tensor core, waiting at each step: ptxas serialises a wgmma if the registers of
    its left operand are written while an earlier one is in flight.

    In the meantime the next step gets as far as it can: FP8 on its way to BF16 becomes FP16, and
    strands are read. The last step reads whatever the next stage holds, and drops it.
    """
    sums = zeros(variant)
    ahead = _take_lefts(pipeline, cursor, True, lane, variant) if variant.reads_ahead else ()
    for k in range(unit.depth_begin, unit.depth_end, variant.shape.depth):
        lefts = ahead if variant.reads_ahead else _take_lefts(pipeline, cursor, True, lane, variant)
        enter_stage(pipeline, cursor, variant.right_lead, variant)
        issued = _issue(_pairs(lefts, pipeline, cursor, lane, variant), sums, variant)
        cursor = advance(pipeline, cursor, variant)
        if variant.reads_ahead:
            more = k + variant.shape.depth < unit.depth_end
            ahead = _take_lefts(pipeline, cursor, more, lane, variant)
        sums = wait_for_mma(0, issued)
        release(pipeline, _previous(pipeline, cursor, variant), True, variant)
    return sums, cursor


@gluon.jit
def _issue(pairs, sums, variant: gl.constexpr):
    tokens = ()
    for first in gl.static_range(0, len(pairs), variant.run):
        if variant.shape.elastic:
            begin_merge(variant.run, variant.piece_bytes, variant.shape.narrowest)
        for j in gl.static_range(first, first + variant.run):
            tokens += (hopper.warpgroup_mma(pairs[j][0], pairs[j][1], sums[j], is_async=True),)
        if variant.shape.elastic:
            end_merge()
    return tokens


@gluon.jit
def _previous(pipeline, cursor, variant: gl.constexpr):
    # Derived, not carried: Triton 3.6 does not carry `previous = cursor.stage` round a loop that
    # it enters with that same value.
    return gl.where(cursor.stage == 0, count_stages(pipeline, variant), cursor.stage) - 1


@gluon.jit
def _promoted(unit, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """Start the tensor core afresh at each step, and add its result in FP32, times any scales.

    While one consumer adds, another multiplies. Pieces take turns, to share the spare registers.
    """
    sums = zeros(variant)
    for _ in range(unit.depth_begin, unit.depth_end, variant.shape.depth):
        lefts = _take_lefts(pipeline, cursor, True, lane, variant)
        pairs = _pairs(lefts, pipeline, cursor, lane, variant)
        added = ()
        for j in gl.static_range(len(pairs)):
            left, right = pairs[j]
            fresh = gl.zeros_like(sums[j])
            token = hopper.warpgroup_mma(left, right, fresh, use_acc=False, is_async=True)
            scale = _block_scales(pipeline, cursor, lane, j, fresh, variant)
            product = hopper.warpgroup_mma_wait(0, (token,))
            if j == len(pairs) - 1:
                release(pipeline, cursor.stage, True, variant)
            if variant.fusion.has_block_scales:
                total = gl.fma(product, scale, sums[j])
            else:
                total = sums[j] + product
            if variant.is_short_of_registers and j < len(pairs) - 1:
                # Two waits that are already over. They keep LLVM, and then ptxas, from starting
                # the next piece before this one's registers are free, which would spill.
                total = hopper.warpgroup_mma_wait(0, (total,))
                mbarrier.wait(pipeline.full.index(cursor.stage), cursor.phase)
            added += (total,)
        sums = added
        cursor = advance(pipeline, cursor, variant)
    return sums, cursor


@gluon.jit
def _block_scales(
    pipeline, cursor, lane: gl.constexpr, j: gl.constexpr, like, variant: gl.constexpr
):
    layout: gl.constexpr = like.type.layout
    pieces: gl.constexpr = len(pipeline.rights)
    scale = 1.0
    if variant.left.scaling.per_block:
        half: gl.constexpr = j // pieces % variant.left.halves
        block = left_block(pipeline.left_scales, cursor, half, lane, variant.shape.lanes, variant)
        scale = block.load(gl.SliceLayout(1, layout))[:, None]
    if variant.right.scaling.per_block:
        of_right: gl.constexpr = j // pieces % variant.right.halves
        block = right_block(pipeline.right_scales, cursor, j % pieces, of_right, variant)
        scale = scale * block.load(gl.SliceLayout(0, layout))[None, :]
    return scale


@gluon.jit
def _take_lefts(pipeline, cursor, wait, lane: gl.constexpr, variant: gl.constexpr):
    """Wait for a stage, and give the lane's left block of each half."""
    mbarrier.wait(pipeline.full.index(cursor.stage), cursor.phase, wait)
    lefts = ()
    for half in gl.static_range(variant.left.halves):
        lefts += (_take_left(pipeline, cursor, lane, half, variant),)
    return lefts


@gluon.jit
def _take_left(pipeline, cursor, lane: gl.constexpr, half: gl.constexpr, variant: gl.constexpr):
    lanes: gl.constexpr = variant.shape.lanes
    if variant.left.in_strands:
        left = read_strands(pipeline, cursor, lane, half, variant)
    elif variant.left.is_rearranged:
        start: gl.constexpr = (half * lanes + lane) * variant.lane_rows * variant.left.line_bytes
        address = left_address(pipeline, cursor, variant) + start
        left = read_transposed(address, pipeline.left.dtype, variant)
    else:
        left = left_block(pipeline.lanes_left, cursor, half, lane, lanes, variant)
        if not variant.left.k_major:
            left = left.permute((1, 0))
        if variant.shape.in_registers:
            left = left.load(operand_layout(variant.lane_warps, variant.mma_depth // 8))
    return left.to(gl.float16) if variant.is_mixed else left


@gluon.jit
def _pairs(lefts, pipeline, cursor, lane: gl.constexpr, variant: gl.constexpr):
    """For each tensor of the sum, its left block as (rows, depth) and its right one."""
    dtype: gl.constexpr = pipeline.rights[0].dtype
    pairs = ()
    for left_half in gl.static_range(len(lefts)):
        left = lefts[left_half]
        if variant.left.in_strands:
            left = unshift(left, pipeline, dtype, lane, variant)
        if variant.is_mixed:
            left = widen(left, variant.left.element, dtype)
        for right_half in gl.static_range(variant.right.halves):
            for i in gl.static_range(len(variant.shape.widths)):
                right = right_block(pipeline.rights, cursor, i, right_half, variant)
                if variant.right.k_major:
                    right = right.permute((1, 0))
                if variant.shape.in_registers:
                    left = _beside(left, variant.shape.widths[i], variant)
                pairs += ((left, right),)
    return pairs


@gluon.jit
def _beside(left, width: gl.constexpr, variant: gl.constexpr):
    """Gluon wants an operand's layout to name that of its sum."""
    layout: gl.constexpr = operand_layout(variant.lane_warps, variant.mma_depth // 8, width)
    return gl.convert_layout(left, layout, assert_trivial=True)
