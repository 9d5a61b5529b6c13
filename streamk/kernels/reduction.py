"""The protocol that joins a tile's partials, for both kernels.

A unit that does not finish its tile writes its sum to a slot and then raises a counter. The unit
that gathers it waits for the counter, adds the slots to its own sum and resets the counter. The
table makes sure that a unit waits only for lower-numbered workers.

fixup: each partial has its own slot, and is added in the table's order.
atomic: a tile has one slot. Its lowest worker zeroes the slot before its main loop and raises the
counter once more than the others, which wait for that before they add to the slot.

So slots need no contents before a launch, and counters are zero again after it.

A sum is a tuple of fragments, with a tuple of their offsets in a slot. `lane` numbers the warp
groups of a worker, which reduce their own rows independently.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..resident import COUNTER_STRIDE
from .build import Aligned

_COUNTER_STRIDE = tl.constexpr(COUNTER_STRIDE)


class Workspace(NamedTuple):
    partials: Any
    counters: Any
    stamps: Any  # an empty tuple, unless the build traces


def workspace_types(traced: bool) -> Workspace:
    return Workspace(Aligned("*fp32"), Aligned("*i32"), "*i64" if traced else ())


@triton.jit
def open_slot(unit, workspace, offsets, lane, variant: tl.constexpr):
    """Call before the main loop."""
    if variant.atomic:  # noqa: SIM102 (the outer test is made at compile time)
        if unit.opens != 0:
            slot = _slot(workspace, unit.slot, variant)
            for i in tl.static_range(len(offsets)):
                tl.store(slot + offsets[i], 0.0, cache_modifier=".cg")
            _raise(_counter(workspace, unit.counter, lane))


@triton.jit
def gather(sums, unit, workspace, offsets, lane, variant: tl.constexpr):
    """`sums` plus the partials that the unit gathers."""
    if unit.gathers > 0:
        counter = _counter(workspace, unit.first_slot, lane)
        _wait(counter, unit.gathers + 1 if variant.atomic else unit.gathers)
        tl.store(counter, 0)
        slot = _slot(workspace, unit.first_slot, variant)
        if variant.atomic:
            sums = _add_slots(sums, slot, 1, offsets, 1, variant)
        else:
            for done in range(0, unit.gathers, variant.gather_batch):
                first, left = slot + done * variant.slot_size, unit.gathers - done
                sums = _add_slots(sums, first, left, offsets, variant.gather_batch, variant)
    return sums


@triton.jit
def publish(sums, unit, workspace, offsets, lane, variant: tl.constexpr):
    slot = _slot(workspace, unit.slot, variant)
    counter = _counter(workspace, unit.counter, lane)
    if variant.atomic:
        _wait(counter, 1)
    for i in tl.static_range(len(sums)):
        if variant.atomic:
            tl.atomic_add(slot + offsets[i], sums[i], sem="relaxed", scope="gpu")
        else:
            tl.store(slot + offsets[i], sums[i], cache_modifier=".cg")
    _raise(counter)


@triton.jit
def _add_slots(sums, first, count, offsets, batch: tl.constexpr, variant: tl.constexpr):
    """Add up to `batch` slots in order. Their loads are in flight together."""
    added = ()
    for i in tl.static_range(len(sums)):
        total = sums[i] + tl.load(first + offsets[i], cache_modifier=".cg")
        for j in tl.static_range(1, batch):
            slot = first + j * variant.slot_size
            total += tl.load(slot + offsets[i], mask=j < count, other=0.0, cache_modifier=".cg")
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
