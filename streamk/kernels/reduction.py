"""The protocol that joins a tile's partials, for both kernels.

A unit that does not finish its tile writes its sum to a slot and then raises a counter. The unit
that gathers it waits for the counter, adds the slots to its own sum and resets the counter. The
table makes sure that such a wait is only for lower-numbered workers.

fixup: each partial has its own slot, and is added in the table's order.
atomic: a tile has one slot. Its lowest worker zeroes the slot before its main loop and raises the
counter once more than the others, which wait for that before they add to the slot.

sliced: all the units of a flat tile write their sums, and each then finishes some slices of it from
all the slots. That means waiting for higher-numbered workers, which may not have started. So a unit
waits only for a while, or not at all if it has more to run. It then marks its slices in the
counter, and the last unit to arrive finishes them. Whoever does, the sum is in rank order. The
counter holds the arrivals, the departures and the marks, and the last to depart resets it.

So slots need no contents before a launch, and counters are zero again after it.

A sum is a tuple of fragments. Each has a place in a slot: its offsets, and a mask of those that the
tile uses. `lane` numbers the parts of a worker that reduce their own rows independently.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..kernel_shapes import SLICE_LINES
from ..resident import COUNTER_STRIDE
from .build import Aligned

SLICE = tl.constexpr(SLICE_LINES)
_COUNTER_STRIDE = tl.constexpr(COUNTER_STRIDE)
# A sliced tile's counter has a byte of arrivals, a byte of departures, and marks from this bit on.
_DEPARTURE, _MARKS = tl.constexpr(256), tl.constexpr(16)
# About 30 us, which is longer than workers that started together drift apart in most products.
_MOST_POLLS = tl.constexpr(48)


class Workspace(NamedTuple):
    partials: Any
    counters: Any
    stamps: Any  # an empty tuple, unless the build traces


def workspace_types(traced: bool) -> Workspace:
    return Workspace(Aligned("*fp32"), Aligned("*i32"), "*i64" if traced else ())


@triton.jit
def open_slot(unit, workspace, places, lane, variant: tl.constexpr):
    """Call before the main loop."""
    if variant.atomic:  # noqa: SIM102 (the outer test is made at compile time)
        if unit.opens != 0:
            slot = _slot(workspace, unit.slot, variant)
            for i in tl.static_range(len(places)):
                offsets, used = places[i]
                tl.store(slot + offsets, 0.0, used, cache_modifier=".cg")
            _raise(_counter(workspace, unit.counter, lane))


@triton.jit
def gather(sums, unit, workspace, places, lane, variant: tl.constexpr):
    """`sums` plus the partials that the unit gathers."""
    if unit.gathers > 0:
        counter = _counter(workspace, unit.first_slot, lane)
        _wait(counter, unit.gathers + 1 if variant.atomic else unit.gathers)
        tl.store(counter, 0)
        slot = _slot(workspace, unit.first_slot, variant)
        if variant.atomic:
            sums = _add_slots(sums, slot, 1, places, 1, variant)
        else:
            sums = _add_all(sums, slot, unit.gathers, places, variant.gather_batch, variant)
    return sums


@triton.jit
def publish(sums, unit, workspace, places, lane, variant: tl.constexpr):
    slot = _slot(workspace, unit.slot, variant)
    counter = _counter(workspace, unit.counter, lane)
    if variant.atomic:
        _wait(counter, 1)
    for i in tl.static_range(len(sums)):
        offsets, used = places[i]
        if variant.atomic:
            tl.atomic_add(slot + offsets, sums[i], used, sem="relaxed", scope="gpu")
        else:
            tl.store(slot + offsets, sums[i], used, cache_modifier=".cg")
    if not variant.is_sliced or unit.gathers >= 0:
        _raise(counter)


@triton.jit
def claim_slices(unit, slices, is_last_unit, workspace, lane):
    """Arrive at a sliced tile, once published. Gives a bit for each slice to finish."""
    counter, parts = _counter(workspace, unit.counter, lane), -unit.gathers
    each = tl.cdiv(slices, parts)
    first = tl.minimum((unit.slot - unit.first_slot) * each, slices)
    mine = (1 << tl.minimum(first + each, slices)) - (1 << first)
    tl.debug_barrier()
    seen = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
    if seen & 255 == parts:
        mine |= seen >> _MARKS
    elif mine != 0:
        polls = tl.where(is_last_unit, _MOST_POLLS, 0)
        while (seen & 255 < parts) & (polls > 0):
            seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
            polls -= 1
        if seen & 255 < parts:
            seen = tl.atomic_or(counter, mine << _MARKS, sem="acquire", scope="gpu")
            mine = tl.where(seen & 255 < parts, 0, mine)
    return mine


@triton.jit
def sum_slice(sums, unit, workspace, places, variant: tl.constexpr):
    """`sums`, which are zeros, plus one slice of every slot of the tile."""
    slot = _slot(workspace, unit.first_slot, variant)
    return _add_all(sums, slot, -unit.gathers, places, variant.slice_batch, variant)


@triton.jit
def depart(unit, workspace, lane):
    counter = _counter(workspace, unit.counter, lane)
    seen = tl.atomic_add(counter, _DEPARTURE, sem="relaxed", scope="gpu")
    if (seen >> 8 & 255) + 1 == -unit.gathers:
        tl.store(counter, 0)


@triton.jit
def _add_all(sums, first, count, places, batch: tl.constexpr, variant: tl.constexpr):
    for done in range(0, count, batch):
        at = first + done * variant.slot_size
        sums = _add_slots(sums, at, count - done, places, batch, variant)
    return sums


@triton.jit
def _add_slots(sums, first, count, places, batch: tl.constexpr, variant: tl.constexpr):
    """Add up to `batch` slots in order. Their loads are in flight together."""
    added = ()
    for i in tl.static_range(len(sums)):
        offsets, used = places[i]
        at = first + offsets
        total = sums[i] + tl.load(at, used, cache_modifier=".cg")
        for j in tl.static_range(1, batch):
            total += tl.load(
                at + j * variant.slot_size, (j < count) & used, 0.0, cache_modifier=".cg"
            )
        added += (total,)
    return added


@triton.jit
def _slot(workspace, number, variant: tl.constexpr):
    return workspace.partials + number.to(tl.int64) * variant.slot_size


@triton.jit
def _counter(workspace, number, lane):
    return workspace.counters + number * _COUNTER_STRIDE + lane


@triton.jit
def _raise(counter):
    # One thread runs a scalar atomic. The barrier puts the other threads' stores before it.
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release", scope="gpu")


@triton.jit
def _wait(counter, target):
    # One thread polls, and Triton hands its result to the others through a barrier.
    while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < target:
        pass
