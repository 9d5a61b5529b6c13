"""The iteration space of a GEMM: a grid of output tiles, each needing some steps along K."""

import math
import numbers
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Tile = tuple[int, int, int]

# The table holds int32, and an edge tile reaches past its dimension.
MAX_DIMENSION = 2**31 - 2**17
MAX_TILE_SIDE = 2**16
MAX_WORKERS = 2**16
MAX_UNITS = 2**24


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """`value` as an int, or an error that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high:,}, not {int(value):,}")
    return int(value)


def checked_tile(tile: object) -> Tile:
    if not isinstance(tile, tuple | list) or len(tile) != 3:
        raise TypeError(f"tile must be (tile_m, tile_n, tile_k), not {tile!r}")
    m, n, k = (whole_number("each side of tile", side, 1, MAX_TILE_SIDE) for side in tile)
    return m, n, k


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class IterationSpace:
    """An M x N x K product cut into tiles and steps. Edge tiles and the last step may be short."""

    m: int
    n: int
    k: int
    tile: Tile

    @property
    def tiles_m(self) -> int:
        return ceil_div(self.m, self.tile[0])

    @property
    def tiles_n(self) -> int:
        return ceil_div(self.n, self.tile[1])

    @property
    def tiles(self) -> int:
        return self.tiles_m * self.tiles_n

    @property
    def steps_per_tile(self) -> int:
        return ceil_div(self.k, self.tile[2])

    @property
    def steps(self) -> int:
        return self.tiles * self.steps_per_tile

    @property
    def short_axis(self) -> int:
        """0 if M is the shorter side of the output, 1 if N is."""
        return int(self.m > self.n)

    @property
    def tiles_across(self) -> int:
        """Tiles along the shorter side."""
        return self.tiles_n if self.short_axis else self.tiles_m

    def band(self, workers: int) -> int:
        """The band, in tiles, that makes a wave cover a square of the output and so load least."""
        axis, across = self.short_axis, self.tiles_across
        square = math.sqrt(workers * self.tile[1 - axis] / self.tile[axis])
        return ceil_div(across, max(1, round(across / square)))

    def tile_order(self, band: int) -> tuple[Ints, Ints]:
        """(tile_m, tile_n) of every tile, ordered so that neighbours share operand panels.

        The shorter side is cut into bands of `band` tiles. The order sweeps each band along the
        longer side, turning round at its end, where the panels it last used are still in L2.
        """
        length = self.tiles // self.tiles_across
        number, place = np.divmod(np.arange(self.tiles), band * length)
        along, across = np.divmod(place, np.minimum(band, self.tiles_across - number * band))
        across += number * band
        along = np.where(number & 1, length - 1 - along, along)
        return (along, across) if self.short_axis else (across, along)


def checked_space(m: object, n: object, k: object, tile: object) -> IterationSpace:
    m, n, k = (whole_number(*pair, 0, MAX_DIMENSION) for pair in (("m", m), ("n", n), ("k", k)))
    return IterationSpace(m, n, k, checked_tile(tile))
