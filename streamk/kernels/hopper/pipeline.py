"""The ring of shared-memory stages between the producers and the consumers.

A producer waits for a stage's `empty` barrier and starts its copies, which complete `full`. Each
consumer waits for `full`, and arrives at `empty` once it has read the stage. The ring runs on
across units, so the next unit's operands load during this one's reduction and epilogue.

A stage has a left block for each consumer and a right block for each piece of the width. With
SwiGLU, B's side has each block twice: once for each half. An elastic shape's pieces lie side by
side, so that one copy can fill them and one wgmma can read them.

An elastic shape's stages are only as large as the launch's width needs. Gluon cannot index such a
ring. So it names only the first stage's blocks, and `assembly` moves each access from there.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..units import COLUMNS
from .instructions import set_register


class Loading(NamedTuple):
    """How one launch loads its operands."""

    cluster_size: Any
    left_bits: Any  # in which the numbers of the workers that share it differ
    right_bits: Any
    steps_ahead: Any  # of b, to prefetch while the kernel before it ends
    width: Any  # of its tiles
    stages: Any
    buffers: Any  # for the output's chunks
    unloaded: Any  # the bytes by which a half of the right operand is less than the widest tile's


class Pipeline(NamedTuple):
    left: Any
    lanes_left: Any  # the same, in the blocks that a lane multiplies
    left_address: Any  # for a kernel that reads it by itself; else an empty tuple
    shifts: Any  # of its strands, in a hexadecimal digit each; likewise
    rights: Any  # one ring for each piece, or one for all of an elastic shape's
    left_scales: Any  # likewise, or empty for a side without block scales
    right_scales: Any
    full: Any
    empty: Any
    loading: Any


class Shared(NamedTuple):
    """What every role is given."""

    pipeline: Any
    out: Any
    fused: Any
    table: Any


class Extent(NamedTuple):
    column_end: Any
    lines: Any


class Cursor(NamedTuple):
    stage: Any
    phase: Any


@gluon.jit
def prefetch_unit(table, row):
    """Into L1, where every role then finds it. A row may cross into a second sector."""
    ptx: gl.constexpr = "prefetch.global.L1 [$1]; prefetch.global.L1 [$2]; // $0"
    ends = [table + row * COLUMNS, table + row * COLUMNS + COLUMNS - 1]
    gl.inline_asm_elementwise(ptx, "=r,l,l", ends, gl.int32, is_pure=False, pack=1)


@gluon.jit
def extent(unit, shared, variant: gl.constexpr):
    """Where the unit's columns end, and how many of the right operand's lines it has."""
    column_end, lines = shared.out.columns, variant.width
    if variant.shape.elastic and variant.shape.swapped:
        lines = unit.row_end - unit.row_begin
    elif variant.shape.elastic:
        column_end = gl.minimum(column_end, unit.column_begin + shared.pipeline.loading.width)
        lines = column_end - unit.column_begin
    return Extent(column_end, lines)


@gluon.jit
def enter_stage(pipeline, cursor, lead: gl.constexpr, variant: gl.constexpr):
    """Call before the copies or the wgmmas of a step. Its blocks lie `lead` bytes further on."""
    if variant.shape.elastic:
        set_register("offset", cursor.stage * _left_pitch(pipeline, variant) + lead)


@gluon.jit
def left_address(pipeline, cursor, variant: gl.constexpr):
    return pipeline.left_address + cursor.stage * _left_pitch(pipeline, variant)


@gluon.jit
def _left_pitch(pipeline, variant: gl.constexpr):
    """From one stage's left blocks to the next one's."""
    pitch = variant.operand_bytes[0]
    if variant.shape.elastic:
        pitch += variant.operand_bytes[1] - pipeline.loading.unloaded
    return pitch


@gluon.jit
def left_block(ring, cursor, half: gl.constexpr, i, count: gl.constexpr, variant: gl.constexpr):
    """Number `i` of the `count` blocks into which the ring divides a half of the operand."""
    first = 0 if variant.shape.elastic else cursor.stage * variant.left.halves
    return ring.index((first + half) * count + i)


@gluon.jit
def right_block(rings, cursor, piece: gl.constexpr, half: gl.constexpr, variant: gl.constexpr):
    if variant.shape.elastic:
        block = rings[0].index(variant.first_right + half * variant.run + piece)
    else:
        block = rings[piece].index(cursor.stage * variant.right.halves + half)
    return block


@gluon.jit
def count_stages(pipeline, variant: gl.constexpr):
    return pipeline.loading.stages if variant.shape.elastic else variant.shape.stages


@gluon.jit
def first_stage():
    """For a producer. A fresh barrier counts as having completed phase 1, so it does not wait."""
    return Cursor(gl.to_tensor(0), gl.to_tensor(1))


@gluon.jit
def advance(pipeline, cursor, variant: gl.constexpr):
    wraps = cursor.stage == count_stages(pipeline, variant) - 1
    return Cursor(gl.where(wraps, 0, cursor.stage + 1), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def release(pipeline, stage, when, variant: gl.constexpr):
    """A consumer has read the stage. Gluon's own arrival is for one worker, and once a lane."""
    if variant.can_cluster or variant.shape.elastic:
        set_register("releases", gl.to_tensor(when).to(gl.int32))
        mbarrier.arrive(pipeline.empty.index(stage))
    else:
        mbarrier.arrive(pipeline.empty.index(stage), pred=when)


@gluon.jit
def oriented(for_a, for_b, variant: gl.constexpr):
    """What belongs to a and b, as (left, right); or the other way round."""
    return (for_b, for_a) if variant.shape.swapped else (for_a, for_b)
