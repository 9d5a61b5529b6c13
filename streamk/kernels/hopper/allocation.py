"""A worker's shared memory: the pipeline's ring and barriers, and the buffers of its output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...fitting import MOST_STAGES
from .clustering import greet_cluster
from .dialect import reinterpret
from .instructions import set_register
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
        left_ring = _allocate_blocks(left[0], variant.ring_bytes // left[0].block_type.nbytes)
        lanes_left = _as_blocks(left_ring, left[0], variant.lane_rows, variant.left, variant)
        width: gl.constexpr = variant.shape.widths[0]
        right_rings = (_as_blocks(left_ring, rights[0][0], width, variant.right, variant),)
    else:
        left_ring = _allocate_left(left, lefts, variant)
        lanes_left = left_ring
        right_rings = [_allocate_blocks(each[0], stages * variant.right.halves) for each in rights]
    full = _make_barriers(variant.arrivals, 1, warp=2)
    empty = _make_barriers(variant.shape.consumers, loading.cluster_size, warp=3)
    greet_cluster(variant)
    return Pipeline(
        left_ring, lanes_left, right_rings, left_scales, right_scales, full, empty, loading
    )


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
        staging = [_as_staging(pipeline.left, each, variant) for each in maps]
    else:
        staging = ()
        for kind in gl.static_range(len(maps)):
            staging += (_allocate_blocks(maps[kind], variant.staging_blocks(kind)),)
    return staging


@gluon.jit
def _as_staging(ring, descriptor, variant: gl.constexpr):
    count: gl.constexpr = variant.ring_bytes // descriptor.block_type.nbytes
    shape: gl.constexpr = _stack_of(count, descriptor.block_type.shape)
    return reinterpret(ring, descriptor.dtype, shape, descriptor.layout)


@gluon.constexpr_function
def _stack_of(count: int, block: list[int]) -> list[int]:
    return [count, *list(block)[-2:]]


@gluon.jit
def _allocate_blocks(descriptor, count: gl.constexpr):
    shape: gl.constexpr = _stack_of(count, descriptor.block_type.shape)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def _as_blocks(ring, descriptor, lines: gl.constexpr, side: gl.constexpr, variant: gl.constexpr):
    count: gl.constexpr = variant.ring_bytes // (lines * variant.line_bytes)
    depth: gl.constexpr = variant.shape.depth
    shape: gl.constexpr = [count, lines, depth] if side.k_major else [count, depth, lines]
    return reinterpret(ring, descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def _allocate_left(left, count: gl.constexpr, variant: gl.constexpr):
    if variant.shape.by_threads:
        lines: gl.constexpr = variant.shape.rows if variant.left.k_major else variant.shape.depth
        length: gl.constexpr = variant.shape.rows * variant.shape.depth // lines
        layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
        ring = gl.allocate_shared_memory(
            left.start.dtype.element_ty, [count, lines, length], layout
        )
    else:
        ring = _allocate_blocks(left[0], count)
    return ring


@gluon.jit
def _allocate_scales(count: gl.constexpr, lines: gl.constexpr, side: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [count, 1 if side.one_scale else lines], layout)
