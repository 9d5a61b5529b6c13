"""The times that a tracing build records, for both kernels. Any other build holds none of this."""

import triton
import triton.language as tl

from ..schedulers.traces import MOMENTS

# A table's row has a stamp for each moment of each of a worker's lanes.
LANES = 3
_LANES, _MOMENTS = tl.constexpr(LANES), tl.constexpr(len(MOMENTS))
BEGIN, MULTIPLIED, GATHERED, END = map(tl.constexpr, range(len(MOMENTS)))


@triton.jit
def stamp(moment: tl.constexpr, row, workspace, lane, variant: tl.constexpr):
    if variant.traced:
        nanoseconds = tl.inline_asm_elementwise(
            "mov.u64 $0, %globaltimer;", "=l", [], dtype=tl.int64, is_pure=False, pack=1
        )
        tl.store(workspace.stamps + (row * _LANES + lane) * _MOMENTS + moment, nanoseconds)
