"""Cuts along K that depend on N and K alone, so that a row's sum is the same in any batch.

A tile's segments are summed last to first, whether a worker each runs them or one folds them all.
"""

from dataclasses import replace

import numpy as np

from .policies import Deal
from .space import Ints, IterationSpace, ceil_div, check_units

# Every kernel's step divides this, so each can end a segment at a multiple of it.
GRAIN = 256
# One row needs about this many columns' worth of workers to draw a card's bandwidth.
_COLUMNS_TO_FILL = 4096
# Folding costs a trip through L2, which a shorter segment would not repay.
_SHORTEST = 1024
# Up to this count the finisher of any tile adds all the others itself, and so in one order.
_MOST = 12


def count_segments(n: int, k: int) -> int:
    return max(1, min(round(_COLUMNS_TO_FILL / max(n, 1)), k // _SHORTEST, _MOST))


def segment_units(space: IterationSpace, workers: int, deal: Deal, segments: int) -> Ints:
    """The units of a deal that leaves each tile whole, to be folded, or cuts it into `segments`."""
    check_units(space.tiles * segments)
    coarse = replace(space, k=segments, tile=(*space.tile[:2], 1))
    dealt = deal.units(coarse, workers)
    counts = dealt[:, 4] - dealt[:, 3]
    units = np.repeat(dealt, counts, axis=0)
    segment = np.repeat(dealt[:, 3] + np.cumsum(counts), counts) - 1 - np.arange(len(units))
    grains = np.arange(segments + 1) * ceil_div(space.k, GRAIN) // segments
    cuts = np.minimum(grains * (GRAIN // space.tile[2]), space.steps_per_tile)
    units[:, 3], units[:, 4] = cuts[segment], cuts[segment + 1]
    return units
