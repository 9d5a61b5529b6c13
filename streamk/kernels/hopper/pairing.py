"""Two workers in a cluster, sharing the loads of one operand by multicast.

Whether a launch has pairs is data, so it costs no second kernel. The two take turns, step by step,
to load the shared blocks into both pipelines. So a stage is empty only once both workers' consumers
have read it, and `assembly` makes each consumer arrive at both barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .assembly import set_mode

# What a launch's pairs share.
NOTHING, LEFT, RIGHT = range(3)

_MEET = gl.constexpr("""{
.reg .pred paired;
setp.ne.u32 paired, streamk_size, 1;
@paired fence.mbarrier_init.release.cluster;
@paired barrier.cluster.arrive.relaxed.aligned;
@paired barrier.cluster.wait.aligned;
} // $0""")


@gluon.jit
def count_arrivals_from(workers, variant: gl.constexpr):
    """The barriers that are initialised next wait for so many workers' arrivals."""
    if variant.can_pair:
        set_mode(workers)


@gluon.jit
def meet_partner(variant: gl.constexpr):
    """After this, both have their barriers ready."""
    if variant.can_pair:
        gl.inline_asm_elementwise(_MEET, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def is_my_turn(step):
    return (step ^ gl.program_id(0)) & 1 == 0
