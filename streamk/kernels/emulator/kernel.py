"""The kernel: a program sums a patch of one unit's piece, chain by chain.

Tensors are (rows, columns, threads). Triton deals the last axis to threads, so each thread holds a
small square of sums, and loads only that square's sides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...dtypes import PROMOTION_INTERVAL
from ...emulation.panels import NO_EXPONENT
from .rounding import add_to_odd, exponents, fma_toward_zero, power_of_two, rounded, to_integers

_BLOCK = tl.constexpr(PROMOTION_INTERVAL)
_NO_EXPONENT = tl.constexpr(NO_EXPONENT)
# A program's threads, as a grid over its patch.
_DOWN, _ACROSS, _THREADS = map(tl.constexpr, (8, 16, 128))
_NUMBERS, _EXPONENTS, _SCALES = map(tl.constexpr, range(3))


class Side(NamedTuple):
    """A `Panel`. What it lacks is an empty tuple."""

    numbers: Any  # Triton's tuples keep the name `values` for themselves
    exponents: Any
    scales: Any
    lines: Any  # of a piece
    pitch: Any


class _Lines(NamedTuple):
    side: Any
    first: Any  # each thread's first line in the panel
    others: Any  # from there to each of its lines


@triton.jit
def streamk_emulator(a, b, units, sums, variant: tl.constexpr):
    """`units` has a row (down, across, depth_begin, depth_end) for each of the pieces in `sums`."""
    wide = tl.cdiv(b.lines, variant.columns)
    patches = tl.cdiv(a.lines, variant.rows) * wide
    unit, patch = tl.program_id(0) // patches, tl.program_id(0) % patches
    row, down = _deal(patch // wide, variant.rows, _DOWN, _ACROSS)
    column, across = _deal(patch % wide, variant.columns, _ACROSS, 1)
    fields = units + 4 * unit
    left = _Lines(a, tl.load(fields) * a.lines + row, down)
    right = _Lines(b, tl.load(fields + 1) * b.lines + column, across)
    total = _unit(left, right, tl.load(fields + 2), tl.load(fields + 3), variant)
    rows, columns = _by_thread(row + down, column + across)
    at = sums + (unit.to(tl.int64) * a.lines + rows) * b.lines + columns
    tl.store(at, total, mask=(rows < a.lines) & (columns < b.lines))


@triton.jit
def _deal(patch, lines: tl.constexpr, threads: tl.constexpr, sharing: tl.constexpr):
    """Each thread's first line, and the way from there to each of its lines.

    They are flat, because a flat load is the only one that every Triton lays out alike.
    """
    index = tl.arange(0, lines // threads * _THREADS)
    return patch * lines + index // sharing % threads, index // _THREADS * threads


@triton.jit
def _by_thread(rows, columns):
    return (
        rows.reshape(rows.numel // _THREADS, 1, _THREADS),
        columns.reshape(1, columns.numel // _THREADS, _THREADS),
    )


@triton.jit
def _read(left, right, field: tl.constexpr, depth):
    """One field of both panels, laid out to broadcast."""
    x = tl.load(left.side[field] + depth * left.side.pitch + left.first + left.others)
    y = tl.load(right.side[field] + depth * right.side.pitch + right.first + right.others)
    return _by_thread(x, y)


@triton.jit
def _zeros(dtype: tl.constexpr, variant: tl.constexpr):
    return tl.zeros([variant.rows // _DOWN, variant.columns // _ACROSS, _THREADS], dtype)


@triton.jit
def _unit(left, right, begin, end, variant: tl.constexpr):
    interval: tl.constexpr = variant.arithmetic.interval
    total = _zeros(tl.float32, variant)
    if variant.promotes:
        for number in range(begin // interval, (end - 1) // interval + 1):
            start = number * interval
            first, last = tl.maximum(start, begin), start + tl.minimum(interval, end - start)
            chain = _chain(left, right, first, last, variant)
            if variant.has_block_scales:
                of_a, of_b = _read(left, right, _SCALES, first // _BLOCK)
                total = tl.fma(chain, of_a * of_b, total)
            else:
                total += chain
    else:
        total += _chain(left, right, begin, end, variant)
    return total


@triton.jit
def _chain(left, right, begin, end, variant: tl.constexpr):
    arithmetic: tl.constexpr = variant.arithmetic
    running = _zeros(left.side.numbers.dtype.element_ty, variant)
    if arithmetic.aligned_bits is not None:
        for first in range(begin, end, arithmetic.products):
            last = tl.minimum(first + arithmetic.products, end)
            running = _instruction(left, right, first, last, running, arithmetic)
    else:
        for depth in tl.range(begin, end, loop_unroll_factor=variant.unroll):
            x, y = _read(left, right, _NUMBERS, depth)
            running = _accumulate(x, y, running, variant)
    if variant.masks:
        running *= variant.masking.scale_up
    return running.to(tl.float32)


@triton.jit
def _instruction(left, right, first, last, running, arithmetic: tl.constexpr):
    rounding: tl.constexpr = arithmetic.rounding
    own = tl.minimum(tl.maximum(exponents(running), rounding.lowest_exponent), 127)
    largest = tl.maximum(tl.where(running == 0, _NO_EXPONENT, own), arithmetic.lowest_alignment)
    for depth in tl.range(first, last, loop_unroll_factor=4):
        of_a, of_b = _read(left, right, _EXPONENTS, depth)
        largest = tl.maximum(largest, of_a + of_b)
    last_place = largest - arithmetic.aligned_bits
    scale = power_of_two(-last_place, running.dtype)
    total = to_integers(running * scale, rounding.nearest)
    for depth in tl.range(first, last, loop_unroll_factor=4):
        x, y = _read(left, right, _NUMBERS, depth)
        total += to_integers(x * y * scale, rounding.nearest)
    return rounded(total * power_of_two(last_place, running.dtype), rounding)


@triton.jit
def _accumulate(x, y, running, variant: tl.constexpr):
    arithmetic: tl.constexpr = variant.arithmetic
    x, y = tl.broadcast(x, y)
    if arithmetic.is_plain_fp32:
        total = tl.fma(x, y, running)
    elif variant.masks:
        if not arithmetic.fused:
            x, y = _masked(fma_toward_zero(x, y, 0.0), variant), 1.0
        total = _masked(fma_toward_zero(x, y, running), variant)
    else:
        term = x * y if arithmetic.fused else rounded(x * y, arithmetic.rounding)
        exact = add_to_odd(running, term) if arithmetic.adds_to_odd else running + term
        total = rounded(exact, arithmetic.rounding)
    return total


@triton.jit
def _masked(x, variant: tl.constexpr):
    return (x.to(tl.int32, bitcast=True) & variant.masking.mask).to(tl.float32, bitcast=True)
