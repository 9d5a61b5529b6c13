"""Clusters of workers that run neighbouring tiles in lockstep, and so can share their loads.

A policy deals larger tiles to the clusters. Each then splits among its cluster's workers.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .policies import Deal
from .space import Ints, IterationSpace, ceil_div


class Cluster(NamedTuple):
    """Its tiles along M, which share b, and along N, which share a. M counts fastest."""

    down: int = 1
    across: int = 1

    @property
    def size(self) -> int:
        return self.down * self.across

    def among(self, workers: int) -> int:
        """How many run at once.

        A cluster lies within one of the chip's groups of SMs, whose sizes are even but differ from
        card to card. So larger ones leave some SMs over: up to 12 of an H100's 132.
        """
        return (workers * 10 // 11 if self.size > 2 else workers) // self.size

    def fits(self, space: IterationSpace) -> bool:
        down, across = ceil_div(space.m, space.tile[0]), space.tiles_n
        return down % self.down == across % self.across == 0

    def space(self, space: IterationSpace) -> IterationSpace:
        m, n, k = space.tile
        return space if self.size == 1 else replace(space, tile=(m * self.down, n * self.across, k))

    def units(self, space: IterationSpace, workers: int, deal: Deal) -> Ints:
        """From a deal of the clusters' space."""
        assert self.fits(space)
        units = deal.units(self.space(space), self.among(workers))
        if self.size == 1:
            return units
        members = [(rank, rank % self.down, rank // self.down, 0, 0) for rank in range(self.size)]
        return (units[:, None] * (self.size, *self, 1, 1) + np.array(members)).reshape(-1, 5)


ALONE = Cluster()
CLUSTERS = (
    ALONE,
    *(Cluster(*sides) for sides in [(2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)]),
)
