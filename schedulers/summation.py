"""The order in which a tile's partials are summed.

A tile's units are ranked by worker number, highest first, and a worker's own units last to first.
They form a heap: unit `rank` adds the partials of ranks `rank * fan_in + 1` onwards to its own, in
rank order, and passes the sum up. Rank 0 finishes the tile.

Two kinds of tile have no such heap. One whose units a worker runs back to back is folded: each unit
adds the sum of the one before it to its own. A large one with many units is flat: rank 0 adds all
the others in rank order, which lets a kernel share the work out in slices.

So a unit has to wait only for lower-numbered workers, or for what its own worker has already run.
Worker 0 has to wait for nobody, and by induction every worker ends. No policy can deadlock, even
when workers start one at a time.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from .space import Ints, Tile, ceil_div


@functools.lru_cache(maxsize=1024)
def fan_in(tile: Tile) -> int:
    """The most partials one unit gathers. A level costs a round trip; a partial costs its bytes."""
    return min(max(round(math.sqrt(2**19 / (tile[0] * tile[1]))), 4), 32)


@functools.lru_cache(maxsize=1024)
def flat_counts(tile: Tile) -> range:
    """The counts of units that make a tile flat: from where one gatherer would read 192 KB."""
    area = tile[0] * tile[1]
    return range(max(4, 1 + ceil_div(49152, area)), 256) if area >= 4096 else range(0)


def are_flat(tiles: Ints, tile: Tile) -> NDArray[np.bool_]:
    """For each unit, whether its tile has such a count."""
    counts, flat = np.bincount(tiles)[tiles], flat_counts(tile)
    return (counts >= flat.start) & (counts < flat.stop)


def levels(units: int, tile: Tile) -> int:
    """The round trips that lie between the deepest of a tile's `units` and its finisher."""
    rank, count, width = units - 1, 0, fan_in(tile)
    while rank > 0:
        rank, count = (rank - 1) // width, count + 1
    return count


def ranks_and_parents(workers: Ints, tiles: Ints, tile: Tile) -> tuple[Ints, Ints]:
    """Each unit's rank, and the index of the unit that gathers it (-1 for a finisher).

    `tiles` numbers the units' tiles, with the units sorted by worker and then in running order.
    """
    counts = np.bincount(tiles)
    if counts.max(initial=0) <= 1:
        return np.zeros_like(tiles), np.full_like(tiles, -1)
    order = tiles.argsort(kind="stable")
    finisher = counts.cumsum()[tiles] - 1
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    rank = finisher - place
    width = np.where(are_flat(tiles, tile), len(tiles), fan_in(tile))
    width[are_folded(workers, tiles)] = 1
    parent = order[finisher - np.maximum(rank - 1, 0) // width]
    return rank, np.where(rank > 0, parent, -1)


def are_folded(workers: Ints, tiles: Ints) -> NDArray[np.bool_]:
    """For each unit, whether its tile has several, which one worker runs back to back."""
    follows = (tiles[1:] == tiles[:-1]) & (workers[1:] == workers[:-1])
    if not follows.any():
        return np.zeros(len(tiles), bool)
    counts = np.bincount(tiles)
    links = np.bincount(tiles[1:][follows], minlength=len(counts))
    return ((counts > 1) & (links == counts - 1))[tiles]
