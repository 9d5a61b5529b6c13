"""The built-in policies.

They differ only in how many tiles they stream and into how many shares, so each returns a `Deal`:
a few integers from which `Deal.units` makes the units, and which the planner can price without them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .space import MAX_UNITS, Ints, IterationSpace

# Past this a gang saves no more traffic, and leaves more workers over.
_LARGEST_GANG = 16


class Deal(NamedTuple):
    """The steps of the first `streamed` tiles, laid in a line and cut into `shares` even shares.

    The other tiles follow whole, wave after wave. With `gang` > 1 the line holds groups of that
    many tiles, and each share goes to as many workers.
    """

    streamed: int
    shares: int
    gang: int = 1

    def lanes(self, workers: int) -> int:
        """The shares that run at once. A tile's parts stay in one wave, so none waits a wave."""
        if self.shares <= workers:
            return self.shares
        parts = self.shares // self.streamed
        return workers // parts * parts or workers

    def is_aligned(self) -> bool:
        """Whether every streamed tile is cut alike, so that its neighbours' workers keep in step."""
        return not self.streamed or self.shares * self.gang % self.streamed == 0

    def most_partials(self) -> int:
        """An upper bound on the partials, which is exact for an aligned deal."""
        return self.shares * self.gang - (self.streamed if self.is_aligned() else self.gang)

    def units(self, space: IterationSpace, workers: int) -> Ints:
        """Rows of (worker, tile_m, tile_n, k_begin, k_end), each worker's in running order."""
        if self.shares > MAX_UNITS:
            raise ValueError(f"{self.shares:,} units are past the limit of {MAX_UNITS:,}")
        whole = np.arange(space.tiles - self.streamed)
        ends = np.full_like(whole, space.steps_per_tile)
        columns = [whole % workers, whole + self.streamed, np.zeros_like(whole), ends]
        if self.streamed:
            streamed = self._streamed_units(space.steps_per_tile, workers)
            columns = [np.concatenate(pair) for pair in zip(streamed, columns, strict=True)]
        worker, tile, k_begin, k_end = columns
        tile_m, tile_n = space.tile_order(self.gang if self.gang > 1 else space.band(workers))
        return np.stack([worker, tile_m[tile], tile_n[tile], k_begin, k_end]).T

    def _streamed_units(self, depth: int, workers: int) -> list[Ints]:
        each, extra = divmod(self.streamed // self.gang * depth, self.shares)
        index = np.arange(self.shares + 1)
        cuts = index * each + index * extra // self.shares
        last = (cuts[1:] - 1) // depth
        counts = last - cuts[:-1] // depth + 1
        share = np.repeat(index[:-1], counts)
        # A share runs its tiles last to first. It then publishes its partial at the start and
        # gathers at the end, when the worker below has long since published.
        group = (last + np.cumsum(counts) - counts)[share] - np.arange(len(share))
        k_begin = np.maximum(cuts[share] - group * depth, 0)
        k_end = np.minimum(cuts[share + 1] - group * depth, depth)
        member = np.arange(self.gang)
        worker = (share % self.lanes(workers))[:, None] * self.gang + member
        tile = group[:, None] * self.gang + member
        return [worker.ravel(), tile.ravel(), k_begin.repeat(self.gang), k_end.repeat(self.gang)]


def _stream(space: IterationSpace, tiles: int, shares: int, gang: int = 1) -> Deal:
    return Deal(tiles, min(shares, tiles // gang * space.steps_per_tile), gang)


def data_parallel(space: IterationSpace, workers: int) -> Deal:
    return Deal(0, 0)


def split_k(space: IterationSpace, workers: int, splits: int | None = None) -> Deal:
    splits = splits or max(2, workers // max(space.tiles, 1))
    return _stream(space, space.tiles, space.tiles * splits)


def stream_k(space: IterationSpace, workers: int) -> Deal:
    return _stream(space, space.tiles, workers)


def hybrid(space: IterationSpace, workers: int) -> Deal:
    ragged = space.tiles % workers
    return _stream(space, ragged and min(space.tiles, ragged + workers), workers)


def hybrid_one_tile(space: IterationSpace, workers: int, splits: int | None = None) -> Deal:
    ragged = space.tiles % workers
    return _stream(space, ragged, ragged * splits if splits else workers)


def gang(space: IterationSpace, workers: int) -> Deal:
    across = space.tiles_across
    sizes = [size for size in range(2, min(_LARGEST_GANG, workers) + 1) if across % size == 0]
    # The largest gang that leaves under 5% of the workers over; failing that, the fewest over.
    size = min(sizes, key=lambda size: (max(workers % size, workers // 20), -size), default=1)
    return _stream(space, space.tiles, workers // size, size)


POLICIES: dict[str, Callable[..., Deal]] = {
    policy.__name__: policy
    for policy in (data_parallel, split_k, stream_k, hybrid, hybrid_one_tile, gang)
}
TAKE_SPLITS = ("split_k", "hybrid_one_tile")


def deal(space: IterationSpace, workers: int, policy: str, splits: int | None) -> Deal:
    return POLICIES[policy](space, workers, splits) if splits else POLICIES[policy](space, workers)
