"""The built-in policies.

They differ only in how many tiles they stream and into how many shares, so each returns a `Deal`:
a few integers from which `Deal.units` makes the units, and which the planner prices without them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .space import Ints, IterationSpace, ceil_div, check_units

# Past this a gang saves no more traffic, and leaves more workers over.
_LARGEST_GANG = 16


class Deal(NamedTuple):
    """The steps of the first `streamed` tiles, laid in a line and cut into `shares` even shares.

    With `gang` > 1 the line holds groups of that many tiles, and each share goes to as many
    workers. The other tiles are dealt whole, wave after wave. They run first, while the workers
    are still in step along K and so meet each other's panels in L2.
    """

    streamed: int
    shares: int
    gang: int = 1

    @property
    def groups(self) -> int:
        return ceil_div(self.streamed, self.gang)

    @property
    def is_aligned(self) -> bool:
        """Whether every streamed tile is cut alike, which keeps all their workers in step."""
        return not self.streamed or self.shares % self.groups == 0

    @property
    def most_partials(self) -> int:
        return (self.shares - (self.groups if self.is_aligned else 1)) * self.gang

    @property
    def most_slots(self) -> int:
        """A tile that is reduced in slices has one for its finisher too."""
        return self.most_partials + self.streamed * (self.shares > 2 * self.groups)

    def lanes(self, workers: int) -> int:
        """The shares that run at once. A tile's parts stay in one wave, so none waits a wave."""
        if self.shares <= workers:
            return self.shares
        parts = self.shares // self.streamed
        return workers // parts * parts or workers

    def band(self, square: int) -> int:
        """The band nearest to `square` that has whole gangs, so that their tiles share a panel."""
        return max(1, round(square / self.gang)) * self.gang

    def units(self, space: IterationSpace, workers: int) -> Ints:
        """Rows of (worker, tile_m, tile_n, k_begin, k_end), each worker's in running order."""
        check_units(max(self.shares, space.tiles))
        whole = np.arange(space.tiles - self.streamed)
        ends = np.full_like(whole, space.steps_per_tile)
        columns = [whole % workers, whole + self.streamed, np.zeros_like(whole), ends]
        if self.streamed:
            streamed = self._streamed_units(space.steps_per_tile, workers)
            columns = [np.concatenate(pair) for pair in zip(columns, streamed, strict=True)]
        worker, tile, k_begin, k_end = columns
        tile_m, tile_n = space.tile_order(self.band(space.band(workers)))
        return np.array([worker, tile_m[tile], tile_n[tile], k_begin, k_end]).T

    def _streamed_units(self, depth: int, workers: int) -> list[Ints]:
        each, extra = divmod(self.groups * depth, self.shares)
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
        lane = share % self.lanes(workers)
        if self.gang == 1:
            return [lane, group, k_begin, k_end]
        member = np.arange(self.gang)
        worker = lane[:, None] * self.gang + member
        tile = group[:, None] * self.gang + member
        columns = np.broadcast_arrays(worker, tile, k_begin[:, None], k_end[:, None])
        return [column[tile < self.streamed] for column in columns]


def _stream(space: IterationSpace, tiles: int, shares: int, gang: int = 1) -> Deal:
    return Deal(tiles, min(shares, ceil_div(tiles, gang) * space.steps_per_tile), gang)


def _last_two_waves(space: IterationSpace, workers: int) -> int:
    """The tiles of the partial wave and of one full wave; none if the waves are all full."""
    ragged = space.tiles % workers
    return ragged and min(space.tiles, ragged + workers)


def data_parallel(space: IterationSpace, workers: int) -> Deal:
    return Deal(0, 0)


def split_k(space: IterationSpace, workers: int, splits: int | None = None) -> Deal:
    splits = splits or max(2, workers // max(space.tiles, 1))
    return _stream(space, space.tiles, space.tiles * splits)


def stream_k(space: IterationSpace, workers: int) -> Deal:
    return _stream(space, space.tiles, workers)


def hybrid(space: IterationSpace, workers: int) -> Deal:
    return _stream(space, _last_two_waves(space, workers), workers)


def hybrid_one_tile(space: IterationSpace, workers: int, splits: int | None = None) -> Deal:
    ragged = space.tiles % workers
    return _stream(space, ragged, ragged * splits if splits else workers)


def gang(space: IterationSpace, workers: int) -> Deal:
    size = _gang_size(space.tiles_across, workers)
    return _stream(space, _last_two_waves(space, workers), workers // size, size)


@functools.lru_cache(maxsize=1024)
def _gang_size(across: int, workers: int) -> int:
    """Weighs the workers left over against the traffic that a larger gang saves."""
    sizes = range(2, min(_LARGEST_GANG, workers, across) + 1)
    even = [size for size in sizes if across > _LARGEST_GANG or across % size == 0]
    return min(even, key=lambda size: workers % size / workers + 0.3 / size, default=1)


POLICIES: dict[str, Callable[..., Deal]] = {
    policy.__name__: policy
    for policy in (data_parallel, split_k, stream_k, hybrid, hybrid_one_tile, gang)
}
TAKE_SPLITS = ("split_k", "hybrid_one_tile")


def deal(space: IterationSpace, workers: int, policy: str, splits: int | None) -> Deal:
    return POLICIES[policy](space, workers, splits) if splits else POLICIES[policy](space, workers)
