"""A consumer's finished rows, from registers to the output, a chunk of columns at a time."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..epilogue import (
    Factors,
    finish,
    finish_and_store,
    fused_of,
    read_column_terms,
    read_row_terms,
)
from ..strided import locate, locate_along, matrix_of
from .addressing import coordinates
from .dialect import barrier, tma_store
from .fragments import chunks, deinterleave, line_by_line
from .pipeline import extent, oriented


class Terms(NamedTuple):
    """The epilogue's terms, at a register each, so that they can load during the main loop."""

    left: Any
    rights: Any  # those of each chunk


class Target(NamedTuple):
    """Where a consumer's part of a unit goes."""

    unit: Any
    out: Any
    fused: Any
    x: Any  # its first line of the left operand, and of the right
    y: Any
    column_end: Any
    lines: Any  # of the right operand


@gluon.jit
def read_terms(unit, out, fused, lane: gl.constexpr, variant: gl.constexpr):
    fused = fused_of(unit.problem, fused, variant.fusion)
    x, y = _corner(unit, lane, variant)
    left = _read(x, variant.lane_rows, unit, out, fused, not variant.shape.swapped, variant)
    rights = ()
    for j in gl.static_range(len(variant.stores.widths)):
        rights += (
            _read(y, variant.stores.widths[j], unit, out, fused, variant.shape.swapped, variant),
        )
        y += variant.stores.widths[j]
    return Terms(left, rights)


@gluon.jit
def _read(first, count: gl.constexpr, unit, out, fused, of_a: gl.constexpr, variant: gl.constexpr):
    lines = first + gl.arange(
        0, count, layout=gl.BlockedLayout([1], [32], [variant.lane_warps], [0])
    )
    if of_a:
        terms = read_row_terms(fused, lines, unit.row_end, variant.fusion)
    else:
        terms = read_column_terms(fused, lines, out, variant.fusion)
    return terms


@gluon.jit
def write_tile(
    sums, factors, terms, unit, shared, staging, lane: gl.constexpr, variant: gl.constexpr
):
    own = _of_unit(unit, shared, lane, variant)
    if variant.fusion.has_lone_factor:
        # Mostly it is 1, and a jump costs less than fetching the multiplications.
        if factors.product != 1:
            scaled = ()
            for i in gl.static_range(len(sums)):
                scaled += (sums[i] * factors.product,)
            sums = scaled
        factors = Factors(1.0, factors.out)
    parts = ()
    for i in gl.static_range(len(sums)):
        piece = deinterleave(sums[i], variant.left.interleaving)
        parts += chunks(piece, variant.stores.widths[0])
    count: gl.constexpr = len(variant.stores.widths)
    lefts = _spread(terms.left, parts[0], 1)
    for j in gl.static_range(count):
        totals = (parts[j], parts[count + j]) if variant.fusion.halves == 2 else (parts[j],)
        if j == 0 or variant.stores.start(j) < own.lines:
            _write_chunk(totals, factors, lefts, terms.rights[j], own, staging, j, lane, variant)


@gluon.jit
def write_slice(sums, column, factors, unit, shared, lane: gl.constexpr, variant: gl.constexpr):
    """A few of the consumer's columns, from `column` on."""
    own = _of_unit(unit, shared, lane, variant)
    sums = [deinterleave(each, variant.left.interleaving) for each in sums]
    rows, columns = _coordinates(sums[0], own.x, own.y + column, variant)
    finish_and_store(
        sums, factors, rows, columns, own.column_end, unit, own.fused, own.out, None, variant.fusion
    )


@gluon.jit
def _of_unit(unit, shared, lane: gl.constexpr, variant: gl.constexpr):
    return Target(
        unit,
        matrix_of(unit.problem, shared.out, None, variant.fusion.stacked),
        fused_of(unit.problem, shared.fused, variant.fusion),
        *_corner(unit, lane, variant),
        *extent(unit, shared, variant),
    )


@gluon.jit
def _write_chunk(
    totals,
    factors,
    lefts,
    rights,
    own,
    staging,
    j: gl.constexpr,
    lane: gl.constexpr,
    variant: gl.constexpr,
):
    unit = own.unit
    lefts = [gl.convert_layout(term, totals[0].type.layout) for term in lefts]
    by_row, by_column = oriented(lefts, _spread(rights, totals[0], 0), variant)
    y = own.y + variant.stores.start(j)
    rows, columns = _coordinates(totals[0], own.x, y, variant)
    values = finish(
        totals, factors, by_row, by_column, rows, columns, unit, own.fused, own.out, variant.fusion
    )
    if variant.stores.by_tma:
        _through_tma(values, y, own, *staging, j, lane, variant)
    elif variant.stores.run > 0:
        _along_lines(values, y, own, variant)
    else:
        at, inside = locate(own.out, rows, columns, unit.row_end, own.column_end, None)
        gl.store(at, values, mask=inside)


@gluon.jit
def _corner(unit, lane: gl.constexpr, variant: gl.constexpr):
    """Where a consumer's part of the tile begins in the left operand and in the right."""
    x, y = oriented(unit.row_begin, unit.column_begin, variant)
    return x + lane * variant.lane_rows, y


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
    values, y, own, maps, staging, count, j: gl.constexpr, lane: gl.constexpr, variant: gl.constexpr
):
    """Chunks of the first kind take turns at `count` buffers, which are the last of `staging`."""
    kind: gl.constexpr = variant.stores.kind(j)
    turn = gl.to_tensor(0)
    if j == 0:
        tma.store_wait(0)
    elif kind == 0:
        turn = gl.to_tensor(j)
        for fewer in gl.static_range(1, min(j, variant.stores.most_buffers) + 1):
            if count == fewer:
                tma.store_wait(fewer - 1)
                turn = gl.to_tensor(j % fewer)
    buffer = staging[kind].index(staging[kind].shape[0] - 1 - turn * variant.shape.lanes - lane)
    barrier()
    buffer.store(values.permute(1, 0) if variant.stores.left_inner else values)
    hopper.fence_async_shared()
    barrier()
    unit = own.unit
    line, place = (y, own.x) if variant.stores.left_inner else (own.x, y)
    end = own.column_end if variant.stores.clips_columns else unit.row_end
    tma_store(
        maps[kind], coordinates(variant.stores.addressing, line, place, unit.problem, end), buffer
    )


@gluon.jit
def _along_lines(values, y, own, variant: gl.constexpr):
    """For lines that are contiguous but not aligned."""
    if variant.stores.left_inner:
        values = values.permute(1, 0)
    lines, places = line_by_line(
        values.shape[0], values.shape[1], variant.stores.run, variant.lane_warps
    )
    corner = oriented(own.x, y, variant)
    ends = own.unit.row_end, own.column_end
    at, inside = locate_along(
        own.out, variant.stores.axis, corner, ends, lines, places, variant.stores.run
    )
    gl.store(at, gl.convert_layout(values, at.type.layout), mask=inside)
