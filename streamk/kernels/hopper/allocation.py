"""A worker's shared memory: the pipeline's ring and barriers, and the buffers of its output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...fitting import MOST_STAGES
from .clustering import greet_cluster
from .dialect import reinterpret
from .instructions import address_of, set_register
from .pipeline import Pipeline

_MOST_STAGES = gl.constexpr(MOST_STAGES)


@gluon.jit
def make_pipeline(left, rights, loading, variant: gl.constexpr):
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
    if variant.shape.elastic:
        right: gl.constexpr = rights[0][0].block_type
        right_rings = (_allocate_blocks(rights[0][0], variant.ring_bytes // right.nbytes),)
        left_ring = _as_blocks(right_rings[0], left[0], variant)
        lanes_left = left_ring
        if not variant.shape.in_registers:
            lanes_left = _as_blocks(right_rings[0], left[0], variant, by_lanes=True)
    else:
        left_bytes: gl.constexpr = stages * variant.operand_bytes[0]
        left_ring = _allocate_blocks(left[0], left_bytes // left[0].block_type.nbytes)
        lanes_left = left_ring
        right_rings = [_allocate_blocks(each[0], stages * variant.right.halves) for each in rights]
    address = address_of(left_ring) if variant.left.is_rearranged else ()
    shifts = left[-1] if variant.left.in_strands else ()
    full = _make_barriers(variant.arrivals, 1, warp=2)
    empty = _make_barriers(variant.shape.consumers, loading.cluster_size, warp=3)
    greet_cluster(variant)
    lefts_of = left_ring, lanes_left, address, shifts
    return Pipeline(*lefts_of, right_rings, left_scales, right_scales, full, empty, loading)


@gluon.jit
def _make_barriers(arrivals: gl.constexpr, workers, warp: gl.constexpr):
    """Each waits for so many arrivals from each of the workers. `assembly` initialises them all."""
    barriers = gl.allocate_shared_memory(gl.int64, [_MOST_STAGES, 1], mbarrier.MBarrierLayout())
    set_register("mode", workers)
    set_register("warp", warp)
    mbarrier.init(barriers.index(0), count=arrivals)
    return barriers


@gluon.jit
def make_staging(maps, pipeline, variant: gl.constexpr):
    """Buffers for each kind of the output's chunks. An elastic shape's are the end of its ring."""
    if variant.shape.elastic:
        staging = [_as_blocks(pipeline.left, each, variant) for each in maps]
    else:
        staging = ()
        for kind in gl.static_range(len(maps)):
            staging += (_allocate_blocks(maps[kind], variant.staging_blocks(kind)),)
    return staging


@gluon.constexpr_function
def _stack_of(count: int, block: list[int]) -> list[int]:
    return [count, *list(block)[-2:]]


@gluon.jit
def _allocate_blocks(descriptor, count: gl.constexpr):
    shape: gl.constexpr = _stack_of(count, descriptor.block_type.shape)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def _as_blocks(ring, descriptor, variant: gl.constexpr, by_lanes: gl.constexpr = False):
    """An elastic shape's ring, as the descriptor's blocks, or as the left blocks of lanes."""
    block: gl.constexpr = variant.lane_block if by_lanes else descriptor.block_type.shape
    nbytes: gl.constexpr = block[-2] * block[-1] * descriptor.dtype.primitive_bitwidth // 8
    shape: gl.constexpr = _stack_of(variant.ring_bytes // nbytes, block)
    return reinterpret(ring, descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def _allocate_scales(count: gl.constexpr, lines: gl.constexpr, side: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [count, 1 if side.one_scale else lines], layout)
