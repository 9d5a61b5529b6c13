"""A consumer's finished rows, from registers to the output, a chunk of columns at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..epilogue import finish
from ..strided import locate
from .dialect import barrier, tma_store
from .fragments import chunks
from .pipeline import corner


@gluon.jit
def write_tile(sums, scale, unit, out, maps, staging, lane: gl.constexpr, variant: gl.constexpr):
    x, y = corner(unit, variant)
    x += lane * variant.shape.rows
    parts = ()
    for i in gl.static_range(len(sums)):
        parts += chunks(sums[i], variant.chunk_width)
    for j in gl.static_range(len(parts)):
        values = finish(parts[j], scale, out)
        if variant.tma_store:
            _through_tma(values, x, y, maps, staging, j, lane, variant)
        else:
            _through_pointers(values, x, y, unit, out, variant)
        y += values.shape[1]


@gluon.jit
def _through_tma(
    values, x, y, maps, staging, j: gl.constexpr, lane: gl.constexpr, variant: gl.constexpr
):
    kind: gl.constexpr = variant.chunk_kind(values.shape[1])
    count: gl.constexpr = staging[kind].shape[0] // variant.shape.consumers
    buffer = staging[kind].index(lane * count + j % count)
    if j == 0:
        tma.store_wait(0)
    elif kind == 0:
        tma.store_wait(count - 1)
    barrier()
    buffer.store(values.permute(1, 0) if variant.left_inner else values)
    hopper.fence_async_shared()
    barrier()
    tma_store(maps[kind], [y, x] if variant.left_inner else [x, y], buffer)


@gluon.jit
def _through_pointers(values, x, y, unit, out, variant: gl.constexpr):
    if values.shape[1] > 32:
        # Wide chunks repay a trip through shared memory that lays a warp along the inner axis.
        lanes: gl.constexpr = [32, 1] if variant.left_inner else [1, 32]
        warps: gl.constexpr = [2, 2]
        values = gl.convert_layout(values, gl.BlockedLayout([1, 1], lanes, warps, [1, 0]))
    layout: gl.constexpr = values.type.layout
    xs = x + gl.arange(0, values.shape[0], layout=gl.SliceLayout(1, layout))[:, None]
    ys = y + gl.arange(0, values.shape[1], layout=gl.SliceLayout(0, layout))[None, :]
    if variant.shape.swapped:
        at, inside = locate(out, ys, xs, unit.row_end, out.columns, None)
    else:
        at, inside = locate(out, xs, ys, unit.row_end, out.columns, None)
    gl.store(at, values, mask=inside)
