"""What the Hopper kernel needs and Gluon cannot say, written into its PTX.

The kernel sets registers such as `streamk_mode`, and the instructions that follow are rewritten to
obey them. Without the rewriting such PTX does not assemble, and a form that is not known raises.

Triton has no hook for one kernel's stages, so its backend is wrapped. Other kernels pass unchanged.
"""

import functools
import re
from typing import Any, NamedTuple

from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...fitting import MOST_STAGES
from . import merging

# The modes of a TMA load: into the worker's own pipeline, into its sharers' too, or only into L2.
ALONE, MULTICAST, PREFETCH = map(gl.constexpr, range(3))
_SETTING = gl.constexpr(tuple(f"mov.b32 streamk_mode, {mode}; // $0" for mode in range(3)))


class _Rewrite(NamedTuple):
    kind: str  # matches every such instruction
    form: str
    replacement: str


_LOAD = _Rewrite(
    r"cp\.async\.bulk\S+mbarrier",
    r"@(%p\d+) cp\.async\.bulk\.(tensor\.\dd)\.shared::\w+(\.global\S+) "
    r"\[([^\]]+)\], (\[[^\]]+\]), (\S+);",
    r"""{
.reg .pred alone, multicast, ahead;
.reg .b16 sharers;
.reg .b32 block;
add.s32 block, \4, streamk_offset;
cvt.u16.u32 sharers, streamk_sharers;
setp.eq.and.u32 alone, streamk_mode, 0, \1;
setp.eq.and.u32 multicast, streamk_mode, 1, \1;
setp.eq.and.u32 ahead, streamk_mode, 2, \1;
@alone cp.async.bulk.\2.shared::cluster\3 [block], \5, \6;
@multicast cp.async.bulk.\2.shared::cluster\3.multicast::cluster [block], \5, \6, sharers;
@ahead cp.async.bulk.prefetch.\2.L2.global \5;
}""",
)
# One stands for a row of barriers, whose count the mode multiplies. An elected thread gets the
# shortest code, and each row has a warp of its own.
_INIT = _Rewrite(
    r"mbarrier\.init",
    r"@%p\d+ (mbarrier\.init\S+) \[([^\]]+)\], (\d+);",
    r"""{
.reg .pred own;
.reg .b32 warp, first, count;
shr.u32 warp, streamk_thread, 5;
setp.eq.u32 own, warp, streamk_warp;
@!own bra.uni initialised;
elect.sync _|own, -1;
@!own bra initialised;
add.s32 first, \2, 0;
mul.lo.u32 count, streamk_mode, \3;
"""
    + "".join(f"\\1 [first+{8 * stage}], count;\n" for stage in range(MOST_STAGES))
    + """fence.mbarrier_init.release.cluster;
initialised:
}""",
)
# If it releases, each consumer arrives at every worker of its cluster, with a thread for each.
# A rank kept from the kernel's entry would be spilled in the widest tiles.
_ARRIVE = _Rewrite(
    r"mbarrier\.arrive\.(?!expect_tx|noinc)",
    r"@%p\d+ mbarrier\.arrive\.shared::cta\.b64 _, \[(%r\d+)\];",
    r"""{
.reg .pred arrives;
.reg .b32 far;
setp.ne.and.u32 arrives, streamk_releases, 0, streamk_is_envoy;
mov.u32 far, %laneid;
mapa.shared::cluster.u32 far, \1, far;
@arrives mbarrier.arrive.shared::cluster.b64 _, [far];
}""",
)
# A barrier expects the bytes in the register, and not Gluon's constant.
_EXPECT = _Rewrite(
    r"mbarrier\.arrive\.expect_tx",
    r"(@%p\d+ mbarrier\.arrive\.expect_tx\S+ _, \[[^\]]+\]), \d+;",
    r"\1, streamk_bytes;",
)
_ADDRESS = _Rewrite(
    r"mbarrier\.inval",
    r"(?:@%p\d+ )?mbarrier\.inval\S+ \[([^\]]+)\];",
    r"add.s32 streamk_address, \1, 0;",
)
_ENTRY = re.compile(r"\.entry streamk_hopper\(.*?\n\{", re.DOTALL)
_DESCRIPTOR = re.compile(r"\.param \.align \d+ \.b8 (\w+)\[128\]")
_AT_ENTRY = """
.reg .b32 streamk_mode, streamk_bytes, streamk_choice, streamk_offset;
.reg .b32 streamk_size, streamk_rank, streamk_sharers, streamk_thread, streamk_warp;
.reg .b32 streamk_releases, streamk_address;
.reg .b64 streamk_at;
.reg .pred streamk_chosen, streamk_is_envoy;
mov.u32 streamk_thread, %tid.x;
mov.u32 streamk_offset, 0;
"""
# Otherwise the first copy through a descriptor waits for it to come from memory. The warp that
# does it would only wait for its role.
_PREFETCHES = """setp.ne.u32 streamk_chosen, streamk_thread, {};
@streamk_chosen bra streamk_prefetched;
{}streamk_prefetched:
"""
_FOR_DESCRIPTOR = """mov.b64 streamk_at, {};
cvta.param.u64 streamk_at, streamk_at;
prefetch.tensormap [streamk_at];
"""
# A cluster's barrier counts every thread, and Triton parks all but the first lane's from the start.
_FOR_CLUSTERS = """mov.u32 streamk_size, %cluster_nctarank;
and.b32 streamk_rank, streamk_thread, 127;
setp.lt.u32 streamk_is_envoy, streamk_rank, streamk_size;
setp.ne.u32 streamk_chosen, streamk_size, 1;
setp.ge.and.u32 streamk_chosen, streamk_thread, {}, streamk_chosen;
@streamk_chosen barrier.cluster.arrive.relaxed.aligned;
"""


@gluon.jit
def mark_loads(mode: gl.constexpr):
    """Call before the loads and after them.

    The mode is in the text, so LLVM cannot merge two modes' loads and ptxas keeps one form of each.
    """
    gl.inline_asm_elementwise(_SETTING[mode], "=r", [], gl.int32, is_pure=False, pack=1)


def rewrite(ptx: str, warps: int) -> str:
    """`warps` are those that Triton starts the kernel's own code on."""
    if not (entry := _ENTRY.search(ptx)):
        return ptx
    # The kernel marks what it needs by the registers that it names.
    by_envoy, addresses = "streamk_releases" in ptx, "streamk_address" in ptx
    body = merging.rewrite(ptx[entry.end() :])
    rewrites = [_LOAD, _INIT, _EXPECT, *[_ARRIVE] * by_envoy, *[_ADDRESS] * addresses]
    for kind, form, replacement in rewrites:
        present = len(re.findall(kind, body))
        body, replaced = re.subn(form, replacement, body)
        if not 0 < replaced == present:
            raise RuntimeError(f"this Triton writes {kind} in a form that streamk does not know")
    prefetches = "".join(map(_FOR_DESCRIPTOR.format, _DESCRIPTOR.findall(entry[0])))
    return (
        ptx[: entry.end()]
        + _AT_ENTRY
        + _FOR_CLUSTERS.format(32 * warps) * by_envoy
        + _PREFETCHES.format(32 * warps, prefetches)
        + body
    )


def install() -> None:
    make_ptx = CUDABackend.make_ptx

    @functools.wraps(make_ptx)
    def rewriting(backend: Any, source: str, metadata: Any, options: Any, *rest: Any) -> str:
        return rewrite(make_ptx(backend, source, metadata, options, *rest), options.num_warps)

    CUDABackend.make_ptx = rewriting
