"""The check that a policy's units run every step exactly once."""

import numpy as np
from numpy.typing import ArrayLike

from .space import Ints, IterationSpace, check_units

FIELDS = ("worker", "tile_m", "tile_n", "k_begin", "k_end")


def checked_columns(units: ArrayLike, space: IterationSpace, workers: int) -> Ints:
    """The units as one row for each of `FIELDS`, or an error that names the first fault."""
    columns = _columns(units)
    worker, tile_m, tile_n, k_begin, k_end = columns
    depth = space.steps_per_tile
    for fine, rule in (
        ((worker >= 0) & (worker < workers), f"0 <= worker < {workers}"),
        ((tile_m >= 0) & (tile_m < space.tiles_m), f"0 <= tile_m < {space.tiles_m}"),
        ((tile_n >= 0) & (tile_n < space.tiles_n), f"0 <= tile_n < {space.tiles_n}"),
        ((k_begin >= 0) & (k_begin < k_end) & (k_end <= depth), f"0 <= k_begin < k_end <= {depth}"),
    ):
        if not fine.all():
            index = int(fine.argmin())
            unit = dict(zip(FIELDS, columns[:, index].tolist(), strict=True))
            raise ValueError(f"unit {index} of the policy, {unit}, breaks {rule}")
    start = (tile_m * space.tiles_n + tile_n) * depth
    _check_each_step_once(start + k_begin, start + k_end, space)
    return columns


def _columns(units: ArrayLike) -> Ints:
    array = np.asarray(units)
    if array.dtype.names and set(FIELDS) <= set(array.dtype.names):
        array = np.stack([array[field] for field in FIELDS]).T
    if array.size == 0:
        return np.empty((len(FIELDS), 0), np.int64)
    if array.ndim != 2 or array.shape[1] != len(FIELDS) or array.dtype.kind not in "iu":
        raise TypeError(
            f"a policy must return rows of integers ({', '.join(FIELDS)}), or a structured array "
            f"with those fields; it returned {type(units).__name__} of shape {array.shape} "
            f"and dtype {array.dtype}"
        )
    check_units(len(array))
    return np.ascontiguousarray(array.T, np.int64)


def _check_each_step_once(begins: Ints, ends: Ints, space: IterationSpace) -> None:
    """Ranges cover a line exactly once when each one, in sorted order, begins where one ended."""
    begins = np.append(np.sort(begins), space.steps)
    ends = np.append(0, np.sort(ends))
    if (begins == ends).all():
        return
    index = (begins != ends).argmax()
    begin, end = int(begins[index]), int(ends[index])
    tile, step = divmod(min(begin, end), space.steps_per_tile)
    raise ValueError(
        f"the policy must run every step exactly once, but step {step} of tile "
        f"{divmod(tile, space.tiles_n)} is {'never run' if begin > end else 'run more than once'}"
    )
