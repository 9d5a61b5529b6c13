"""The warps that fill the pipeline by TMA: one for each operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..dependent import let_next_kernel_start, wait_for_previous_kernel
from ..units import read_unit
from .addressing import coordinates
from .assembly import ALONE, MULTICAST, PREFETCH, mark_loads
from .clustering import is_my_turn, sharers
from .dialect import tma_load
from .instructions import leave, set_register
from .pipeline import (
    advance,
    count_stages,
    enter_stage,
    first_stage,
    left_block,
    oriented,
    prefetch_unit,
    right_block,
)
from .scales import produce_scales
from .strands import fetch_strands

LEFT, RIGHT, _SCALES = map(gl.constexpr, range(3))


@gluon.jit
def start_loading(unit, operands, shared, variant: gl.constexpr):
    """The first copies, made before the roles are handed out. Gives where the producers go on."""
    depth: gl.constexpr = variant.shape.depth
    cursor, begin, loading = first_stage(), unit.depth_begin, shared.pipeline.loading
    if not variant.fusion.grouped:
        # Device memory idles between two kernels. L2 is coherent, so filling it early is safe.
        for k in range(
            begin, gl.minimum(unit.depth_end, begin + loading.steps_ahead * depth), depth
        ):
            step = operands, k, unit, shared, cursor
            _fetch_side(step, variant.prefetched, PREFETCH, variant)
    if variant.first_steps > 0:
        begin = gl.minimum(unit.depth_end, begin + variant.first_steps * depth)
        for k in range(unit.depth_begin, begin, depth):
            wait_for_previous_kernel()  # within the loop, so that its setting up comes first
            for side in gl.static_range(2):
                _fill((operands, k, unit, shared, cursor), side, variant)
            cursor = advance(shared.pipeline, cursor, variant)
    return unit, begin, cursor


@gluon.jit
def produce(started, operands, shared, warp: gl.constexpr, variant: gl.constexpr):
    """The role of each of the four warps."""
    if warp <= RIGHT:
        _produce_side(started, operands, shared, warp, variant)
    elif warp == _SCALES and variant.fusion.has_block_scales:
        produce_scales(started[0], shared, variant)
    leave()


@gluon.jit
def _produce_side(started, operands, shared, side: gl.constexpr, variant: gl.constexpr):
    pipeline = shared.pipeline
    unit, begin, cursor = started
    wait_for_previous_kernel()
    while unit.row_end > 0:
        prefetch_unit(shared.table, unit.next_row)
        for k in range(begin, unit.depth_end, variant.shape.depth):
            mbarrier.wait(pipeline.empty.index(cursor.stage), cursor.phase)
            _fill((operands, k, unit, shared, cursor), side, variant)
            cursor = advance(pipeline, cursor, variant)
        unit = read_unit(shared.table, unit.next_row)
        begin = unit.depth_begin
    let_next_kernel_start()
    if variant.can_cluster and side == RIGHT:
        # The cluster's consumers must not arrive at the barriers of a worker that has ended.
        is_clustered = pipeline.loading.cluster_size > 1
        for _stage in range(gl.where(is_clustered, count_stages(pipeline, variant), 0)):
            mbarrier.wait(pipeline.empty.index(cursor.stage), cursor.phase)
            cursor = advance(pipeline, cursor, variant)


@gluon.jit
def _fill(step, side: gl.constexpr, variant: gl.constexpr):
    """One operand's part of an empty stage."""
    _, k, unit, shared, cursor = step
    loading = shared.pipeline.loading
    set_register("bytes", _count_bytes(unit, shared, side, variant))
    mbarrier.expect(shared.pipeline.full.index(cursor.stage), variant.operand_bytes[side])
    bits = loading.left_bits if side == LEFT else loading.right_bits
    if variant.can_cluster and bits != 0:
        if is_my_turn(k.to(gl.uint32) // variant.shape.depth, bits):
            set_register("sharers", sharers(bits, loading.cluster_size))
            _fetch_side(step, side, MULTICAST, variant)
    else:
        _fetch_side(step, side, ALONE, variant)


@gluon.jit
def _count_bytes(unit, shared, side: gl.constexpr, variant: gl.constexpr):
    """That a step of the unit loads."""
    loading, count = shared.pipeline.loading, variant.operand_bytes[side]
    _, lines = _lines_from(unit, shared, side, variant)
    if side == LEFT and variant.left.in_strands:
        count = variant.strands_loaded
    elif side == LEFT and variant.left.stops_at_edge:
        count = (
            gl.minimum(lines, variant.shape.height) * variant.left.halves * variant.left.line_bytes
        )
    elif side == RIGHT and variant.right.stops_at_edge:
        count = gl.minimum(lines, loading.width) * variant.right.halves * variant.right.line_bytes
    elif side == RIGHT:
        count -= loading.unloaded * variant.right.halves
    return count


@gluon.jit
def _lines_from(unit, shared, side: gl.constexpr, variant: gl.constexpr):
    """The unit's first line of an operand, and how many the operand has from there on."""
    first = oriented(unit.row_begin, unit.column_begin, variant)[side]
    return first, oriented(shared.out.rows, shared.out.columns, variant)[side] - first


@gluon.jit
def _fetch_side(step, side: gl.constexpr, mode: gl.constexpr, variant: gl.constexpr):
    operands, k, unit, shared, cursor = step
    enter_stage(shared.pipeline, cursor, 0 if side == LEFT else variant.right_lead, variant)
    mark_loads(mode)
    for half in gl.static_range(variant.left.halves if side == LEFT else variant.right.halves):
        if side == LEFT and variant.left.in_strands:
            line = half * shared.out.columns + _lines_from(unit, shared, side, variant)[0]
            fetch_strands(operands[0], line, k, half, shared.pipeline, cursor, variant)
        else:
            for i in gl.static_range(variant.loads[side]):
                _fetch_block(step, side, half, i, variant)
    mark_loads(mode)


@gluon.jit
def _fetch_block(
    step, side: gl.constexpr, half: gl.constexpr, i: gl.constexpr, variant: gl.constexpr
):
    """TMA is slower to fill a line past the edge with zeros than to load one.

    So a block that crosses the edge has a descriptor with fewer lines. The rest of it keeps
    whatever it held, which reaches only sums that are never stored.
    """
    operands, k, unit, shared, cursor = step
    pipeline = shared.pipeline
    own: gl.constexpr = variant.left if side == LEFT else variant.right
    first, lines = _lines_from(unit, shared, side, variant)
    if side == LEFT:
        block = left_block(pipeline.left, cursor, half, i, variant.shape.consumers, variant)
        descriptors, start, end = operands[0], i * variant.shape.rows, (i + 1) * variant.shape.rows
    else:
        block = right_block(pipeline.rights, cursor, i, half, variant)
        descriptors, start = operands[1][i // variant.run], variant.piece_start(i)
        end = pipeline.loading.width if variant.shape.elastic else variant.piece_start(i + 1)
    descriptor = descriptors[0]
    if own.stops_at_edge:  # noqa: SIM102 (the outer test is made at compile time)
        if lines < end:
            descriptor = descriptors[1]
    if i == 0 or start < (lines if own.stops_at_edge else end):
        line = half * shared.out.columns + first + start
        outer, inner = (line, k) if own.k_major else (k, line)
        at = coordinates(own.addressing, outer, inner, unit.problem, unit.depth_end)
        tma_load(descriptor, at, pipeline.full.index(cursor.stage), block)
