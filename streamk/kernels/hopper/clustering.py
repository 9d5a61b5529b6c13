"""Two, four or eight workers in a cluster, sharing their loads by multicast.

A launch's cluster is data, so it costs no second kernel. Workers whose tiles share an operand
differ in some bits of their number. They take turns, step by step, to load it into all their
pipelines. So a stage is empty only once the whole cluster has read it, and `assembly` makes each
consumer arrive at every worker's barrier.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .dialect import barrier

_IF_CLUSTERED = (
    "{{ .reg .pred clustered; setp.ne.u32 clustered, streamk_size, 1; @clustered {}; }} // $0"
)
_ARRIVE = gl.constexpr(_IF_CLUSTERED.format("barrier.cluster.arrive.relaxed.aligned"))
_WAIT = gl.constexpr(_IF_CLUSTERED.format("barrier.cluster.wait.aligned"))
# A byte for each value of `bits`.
_SHARERS_OF_RANK_0 = gl.constexpr(
    sum(1 << 8 * bits + rank for bits in range(8) for rank in range(8) if not rank & ~bits)
)


@gluon.jit
def greet_cluster(variant: gl.constexpr):
    """Call once the barriers are ready."""
    if variant.can_cluster:
        gl.inline_asm_elementwise(_ARRIVE, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_barriers(variant: gl.constexpr):
    """Those of this worker, and of the rest of its cluster."""
    barrier()
    if variant.can_cluster:
        gl.inline_asm_elementwise(_WAIT, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def sharers(bits, size):
    """A mask of the ranks in a cluster that differ from this worker's only in `bits`."""
    of_rank_0 = (gl.to_tensor(_SHARERS_OF_RANK_0) >> (8 * bits).to(gl.uint64)).to(gl.int32) & 255
    return of_rank_0 << (gl.program_id(0) & (size - 1) & ~bits)


@gluon.jit
def is_my_turn(step, bits):
    return (step.to(gl.int32) * (bits & -bits) ^ gl.program_id(0)) & bits == 0
