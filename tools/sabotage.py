"""Break the reduction's protocol from outside, to show that the soak notices.

The changes last as long as the process, and must come before its first kernel compiles. They edit
the text that Triton's disk cache keys on, so no other process can load a sabotaged kernel.
"""

import enum
from collections.abc import Iterable

from triton.runtime.jit import JITFunction

from streamk import resident
from streamk.kernels import reduction

# A few milliseconds: far longer than any sound wait in the soak's small products.
MOST_POLLS = 4096
# Warp w of each four sleeps for about 2w microseconds.
_SLEEP = (
    "{ .reg .u32 late; mov.u32 late, %tid.x; and.b32 late, late, 96; shl.b32 late, late, 6; "
    "nanosleep.u32 late; } // $0"
)


class Sabotage(enum.Enum):
    SHARED_COUNTERS = "shared-counters"
    NO_BARRIER = "no-barrier"
    LATE_WARPS = "late-warps"  # harmless alone: it widens the gap that the barrier closes


def apply(sabotages: Iterable[Sabotage]) -> None:
    """Waits are always bounded, so that a lost signal gives a wrong result and not a hang."""
    _bound_waits()
    changes = {
        Sabotage.SHARED_COUNTERS: _share_counters,
        Sabotage.NO_BARRIER: _remove_barriers,
        Sabotage.LATE_WARPS: _delay_warps,
    }
    for sabotage in set(sabotages):
        changes[sabotage]()


def _bound_waits() -> None:
    poll = 'tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < target'
    _edit(
        reduction._wait,
        f"while {poll}:\n        pass",
        f"polls = 0\n    while ({poll}) & (polls < {MOST_POLLS}):\n        polls += 1",
    )


def _share_counters() -> None:
    counters = resident.counters
    resident.counters = lambda device, queue, count: counters(device, (0, 0), count)


def _remove_barriers() -> None:
    """The releases go too, since Triton puts a barrier of its own before one."""
    for function in reduction._raise, reduction.claim_slices:
        _edit(function, "tl.debug_barrier()", "pass")
    _edit(reduction._raise, 'sem="release"', 'sem="relaxed"')
    _edit(reduction.claim_slices, 'sem="acq_rel"', 'sem="acquire"')


def _delay_warps() -> None:
    stores = "for i in tl.static_range(len(sums)):"
    sleep = f'tl.inline_asm_elementwise("{_SLEEP}", "=r", [], tl.int32, is_pure=False, pack=1)'
    _edit(reduction.publish, stores, f"{sleep}\n    {stores}")


def _edit(function: JITFunction, old: str, new: str) -> None:
    if function.src.count(old) != 1:
        raise LookupError(f"{function.__name__} must hold {old!r} exactly once")
    function._unsafe_update_src(function.src.replace(old, new))
