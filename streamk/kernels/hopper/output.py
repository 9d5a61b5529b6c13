"""A consumer's finished rows, from registers to the output, a chunk of columns at a time."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..epilogue import finish, finish_and_store, fused_of, read_column_terms, read_row_terms
from ..strided import locate, matrix_of
from .addressing import coordinates
from .dialect import barrier, tma_store
from .fragments import chunks, deinterleave
from .pipeline import oriented


class Terms(NamedTuple):
    """The epilogue's terms, at a register each, so that they can load during the main loop."""

    left: Any
    rights: Any  # those of each chunk


@gluon.jit
def read_terms(unit, out, fused, lane: gl.constexpr, variant: gl.constexpr):
    fused = fused_of(unit.problem, fused, variant.fusion)
    x, y = _corner(unit, lane, variant)
    left = _read(x, variant.shape.rows, unit, out, fused, not variant.shape.swapped, variant)
    rights = ()
    for j in gl.static_range(len(variant.chunk_widths)):
        rights += (
            _read(y, variant.chunk_widths[j], unit, out, fused, variant.shape.swapped, variant),
        )
        y += variant.chunk_widths[j]
    return Terms(left, rights)


@gluon.jit
def _read(first, count: gl.constexpr, unit, out, fused, of_a: gl.constexpr, variant: gl.constexpr):
    lines = first + gl.arange(0, count, layout=gl.BlockedLayout([1], [32], [4], [0]))
    if of_a:
        terms = read_row_terms(fused, lines, unit.row_end, variant.fusion)
    else:
        terms = read_column_terms(fused, lines, out, variant.fusion)
    return terms


@gluon.jit
def write_tile(
    sums, factors, terms, unit, shared, maps, staging, lane: gl.constexpr, variant: gl.constexpr
):
    _, out, fused, _ = shared
    out = matrix_of(unit.problem, out, None, variant.fusion.stacked)
    fused = fused_of(unit.problem, fused, variant.fusion)
    x, y = _corner(unit, lane, variant)
    parts = ()
    for i in gl.static_range(len(sums)):
        piece = deinterleave(sums[i]) if variant.left.interleaved else sums[i]
        parts += chunks(piece, variant.chunk_width)
    count: gl.constexpr = len(variant.chunk_widths)
    lefts = _spread(terms.left, parts[0], 1)
    for j in gl.static_range(count):
        totals = (parts[j], parts[count + j]) if variant.fusion.halves == 2 else (parts[j],)
        lefts = [gl.convert_layout(term, parts[j].type.layout) for term in lefts]
        by_row, by_column = oriented(lefts, _spread(terms.rights[j], parts[j], 0), variant)
        rows, columns = _coordinates(parts[j], x, y, variant)
        values = finish(
            totals, factors, by_row, by_column, rows, columns, unit, fused, out, variant.fusion
        )
        if variant.tma_store:
            _through_tma(values, x, y, unit, maps, staging, j, lane, variant)
        else:
            _through_pointers(values, x, y, unit, out, variant)
        y += values.shape[1]


@gluon.jit
def write_slice(sums, column, factors, unit, shared, lane: gl.constexpr, variant: gl.constexpr):
    """A few of the consumer's columns, from `column` on."""
    _, out, fused, _ = shared
    out = matrix_of(unit.problem, out, None, variant.fusion.stacked)
    fused = fused_of(unit.problem, fused, variant.fusion)
    x, y = _corner(unit, lane, variant)
    if variant.left.interleaved:
        sums = [deinterleave(each) for each in sums]
    rows, columns = _coordinates(sums[0], x, y + column, variant)
    finish_and_store(sums, factors, rows, columns, unit, fused, out, None, variant.fusion)


@gluon.jit
def _corner(unit, lane: gl.constexpr, variant: gl.constexpr):
    """Where a consumer's part of the tile begins in the left operand and in the right."""
    x, y = oriented(unit.row_begin, unit.column_begin, variant)
    return x + lane * variant.shape.rows, y


@gluon.jit
def _spread(terms, like, axis: gl.constexpr):
    """Each term, laid out to broadcast along `axis` of a tensor."""
    layout: gl.constexpr = gl.SliceLayout(axis, like.type.layout)
    return [gl.convert_layout(term, layout).expand_dims(axis) for term in terms]


@gluon.jit
def _coordinates(chunk, x, y, variant: gl.constexpr):
    layout: gl.constexpr = chunk.type.layout
    xs = x + gl.arange(0, chunk.shape[0], layout=gl.SliceLayout(1, layout))[:, None]
    ys = y + gl.arange(0, chunk.shape[1], layout=gl.SliceLayout(0, layout))[None, :]
    return oriented(xs, ys, variant)


@gluon.jit
def _through_tma(
    values, x, y, unit, maps, staging, j: gl.constexpr, lane: gl.constexpr, variant: gl.constexpr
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
    line, place = (y, x) if variant.left_inner else (x, y)
    tma_store(maps[kind], coordinates(maps[kind], line, place, unit.problem, unit.row_end), buffer)


@gluon.jit
def _through_pointers(values, x, y, unit, out, variant: gl.constexpr):
    if variant.coalesces:
        # Wide tiles repay a trip through shared memory that lays a warp along the inner axis.
        lanes: gl.constexpr = [32, 1] if variant.left_inner else [1, 32]
        warps: gl.constexpr = [2, 2] if values.shape[1] > 32 or variant.left_inner else [4, 1]
        values = gl.convert_layout(values, gl.BlockedLayout([1, 1], lanes, warps, [1, 0]))
    rows, columns = _coordinates(values, x, y, variant)
    at, inside = locate(out, rows, columns, unit.row_end, out.columns, None)
    gl.store(at, values, mask=inside)
