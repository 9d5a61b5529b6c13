"""A schedule's output, cut into rectangles whose sums and operands fit in bounded memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .schedulers import Schedule
from .schedulers.space import Ints, ceil_div

_LARGEST_PIECE = 2**16
_OPERANDS_PER_SUM = 8
# Of both operands. With fewer, reading them again for each block would cost more than the products.
_FEWEST_LINES = 32


class Block(NamedTuple):
    """A grid of equal pieces, each a tile or part of one, and the units that work on them."""

    rows: slice
    columns: slice
    piece: tuple[int, int]  # those at the edges reach past the block
    units: Ints  # indices into the schedule's, ascending
    down: Ints  # each unit's piece
    across: Ints
    depth_begin: Ints  # each unit's range of K, in elements
    depth_end: Ints

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.shape[0], self.piece[0]), ceil_div(self.shape[1], self.piece[1])


def blocks(schedule: Schedule, most_sums: int) -> Iterator[Block]:
    """Halve the output until a block's units hold at most `most_sums` elements."""
    space, table = schedule.space, schedule.units
    tiles = np.stack([table["tile_m"], table["tile_n"]]).astype(np.int64)
    waiting = [([slice(0, space.m), slice(0, space.n)], np.arange(len(table)))]
    while waiting:
        spans, units = waiting.pop()
        shape = [span.stop - span.start for span in spans]
        piece = min(shape[0], space.tile[0]), min(shape[1], space.tile[1])
        area = piece[0] * piece[1]
        fits = (
            area <= _LARGEST_PIECE
            and len(units) * area <= most_sums
            and sum(shape) <= max(_OPERANDS_PER_SUM * most_sums // space.k, _FEWEST_LINES)
        )
        if fits or shape == [1, 1]:
            down, across = (tiles[i, units] - spans[i].start // space.tile[i] for i in (0, 1))
            begin = table["k_begin"][units].astype(np.int64) * space.tile[2]
            end = table["depth_end"][units].astype(np.int64)
            yield Block(spans[0], spans[1], piece, units, down, across, begin, end)
            continue
        axis = int(shape[1] > shape[0])
        span, side, at = spans[axis], space.tile[axis], tiles[axis, units]
        # A cut runs between tiles, until a single one is left.
        grain = side if shape[axis] > side else 1
        middle = span.start + ceil_div(shape[axis], grain) // 2 * grain
        for half in slice(middle, span.stop), slice(span.start, middle):
            inside = (at * side < half.stop) & ((at + 1) * side > half.start)
            waiting.append(([spans[0], half] if axis else [half, spans[1]], units[inside]))
