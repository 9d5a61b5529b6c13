"""Two workers in a cluster, sharing the loads of one operand by multicast.

Whether a launch has pairs is data, so it costs no second kernel. The two take turns, step by step,
to load the shared blocks into both pipelines. So a stage is empty only once both workers' consumers
have read it, and each consumer arrives at both barriers.

Gluon cannot say this in Triton 3.6, nor decide it at run time in any version. So the kernel sets a
PTX register, `streamk_mode`, and `rewrite` makes three kinds of instruction obey it or the size of
the cluster. Left as it is, such PTX does not assemble.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# What a launch's pairs share.
NOTHING, LEFT, RIGHT = range(3)

_AT_ENTRY = """
.reg .b32 streamk_mode, streamk_size, streamk_partner;
{
.reg .pred paired, arrives;
.reg .b32 thread;
mov.u32 streamk_size, %cluster_nctarank;
mov.u32 streamk_partner, %cluster_ctarank;
xor.b32 streamk_partner, streamk_partner, 1;
mov.u32 thread, %tid.x;
setp.ne.u32 paired, streamk_size, 1;
setp.ge.and.u32 arrives, thread, 128, paired;
@arrives barrier.cluster.arrive.relaxed.aligned;
}
"""
_MEET = """{
.reg .pred paired;
setp.ne.u32 paired, streamk_size, 1;
@paired fence.mbarrier_init.release.cluster;
@paired barrier.cluster.arrive.relaxed.aligned;
@paired barrier.cluster.wait.aligned;
} // $0"""
_REWRITES = {
    r"@(%p\d+) (mbarrier\.init\S+ \[[^\]]+\]), (\d+);": r"""{
.reg .b32 count;
mul.lo.u32 count, streamk_mode, \3;
@\1 \2, count;
}""",
    r"@(%p\d+) mbarrier\.arrive\.shared::cta\.b64 _, \[(%r\d+)\];": r"""\g<0>
{
.reg .pred paired;
.reg .b32 far;
setp.ne.and.u32 paired, streamk_size, 1, \1;
mapa.shared::cluster.u32 far, \2, streamk_partner;
@paired mbarrier.arrive.shared::cluster.b64 _, [far];
}""",
    r"@(%p\d+) (cp\.async\.bulk\.tensor\.\dd)\.shared::\w+(\.global\S+) ([^;]+);": r"""{
.reg .pred alone, multicast;
setp.eq.and.u32 alone, streamk_mode, 0, \1;
setp.ne.and.u32 multicast, streamk_mode, 0, \1;
@alone \2.shared::cluster\3 \4;
@multicast \2.shared::cluster\3.multicast::cluster \4, 3;
}""",
}
_KINDS = (
    r"mbarrier\.init",
    r"mbarrier\.arrive\.(?!expect_tx|noinc)",
    r"cp\.async\.bulk\S+mbarrier",
)
_MEETING = gl.constexpr(_MEET)


def rewrite(ptx: str) -> tuple[str, str]:
    """The PTX of a kernel that can pair, and what must run first in it."""
    if "streamk_mode" not in ptx:
        return ptx, ""
    for (pattern, replacement), kind in zip(_REWRITES.items(), _KINDS, strict=True):
        present = len(re.findall(kind, ptx))
        ptx, replaced = re.subn(pattern, replacement, ptx)
        if not 0 < replaced == present:
            raise RuntimeError(f"this Triton writes {kind} in a form that streamk does not know")
    return ptx, _AT_ENTRY


@gluon.jit
def count_arrivals_from(workers, variant: gl.constexpr):
    """The barriers that are initialised next wait for so many workers' arrivals."""
    _set_mode(workers, variant)


@gluon.jit
def meet_partner(variant: gl.constexpr):
    """Both have their barriers ready after this. The warps that Triton parks arrived at entry."""
    if variant.can_pair:
        gl.inline_asm_elementwise(_MEETING, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_for_both(multicast: gl.constexpr, variant: gl.constexpr):
    """Whether the loads that follow are multicast. As it is constant, ptxas keeps only one form."""
    _set_mode(1 if multicast else 0, variant)


@gluon.jit
def is_my_turn(step):
    return (step ^ gl.program_id(0)) & 1 == 0


@gluon.jit
def _set_mode(mode, variant: gl.constexpr):
    if variant.can_pair:
        ptx: gl.constexpr = "mov.b32 streamk_mode, $1; // $0"
        values = [gl.to_tensor(mode)]
        gl.inline_asm_elementwise(ptx, "=r,r", values, dtype=gl.int32, is_pure=False, pack=1)
