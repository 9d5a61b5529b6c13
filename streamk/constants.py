"""The constants of the cost model."""

from typing import NamedTuple


class Constants(NamedTuple):
    """Fitted to an H100 by tools/fit_cost_model.py. Times are in us, and sizes in MB."""

    launch: float = 1.74
    setting_up: float = 0.31  # which a worker does ahead if the kernel before it leaves an SM free
    # One SM
    step: float = 0.000345
    tensor_slowdown: float = 1.01  # over the peak rate at the peak clock
    promoted_slowdown: float = 0.987
    scaling_per_mb: float = 2.97  # of the sum, if block scales differ along the right operand
    registers_per_mb: float = 0.127  # of a left operand that passes through registers
    registers_step: float = 0.142
    registers_alone: float = 2.16
    promoted_step: float = 0.113
    promoted_alone: float = 1.33  # a consumer's step, over its share of the tensor time
    by_threads_per_mb: float = 21.4  # of the operand that they load
    by_threads_shared: float = 1.35  # of the time in which others use shared memory
    by_threads_start: float = 0.471
    three_consumers: float = 1.0  # their further slowdown
    lane_start: float = 0.319  # for each further copy of the consumers' code
    left_reread: float = 38.9  # wgmma columns that take as long as reading its left operand
    shared_per_mb: float = 3.67  # of shared memory, which TMA writes and every wgmma reads
    shared_writes: float = 0.819  # the part of TMA's that holds up the reads
    load_per_mb: float = 4.8
    load_step: float = 0.0273  # of a producer's loop
    load_issue: float = 0.0704  # of each copy that the producer starts
    load_latency: float = 0.754
    miss_per_mb: float = 0.626  # for what it is the first to read from device memory
    first_per_mb: float = 0.291  # of the first step's load, which nothing hides
    # A tile's epilogue
    unit: float = 0.00832
    store_per_mb: float = 33.8
    clipped_store: float = 0.126  # if the tile ends within a chunk of its lines
    word_store: float = 1.49  # of the time that TMA takes, if lines are aligned to 4 bytes
    unaligned_store: float = 1.86  # or not even that
    last_store: float = 1.09  # of the time that the others take
    flush_per_mb: float = 0.0366  # of the last wave's results
    # The chip
    power_slowdown: float = 0.682  # over the peak rate, with every SM busy
    power_per_mb: float = 0.000415  # more, for what L2 sends
    l2_per_mb: float = 0.0802
    straddling: float = 0.401  # the extra L2 traffic of lines that do not start a cache line
    memory_slowdown: float = 1.15
    l2_in_step: float = 0.779  # the working set, in L2s, that loses half its reuse between waves
    l2_out_of_step: float = 0.545  # likewise, between workers at different places in K
    sm_corner: float = 4.25  # norms that join limits: the higher, the closer to their maximum
    chip_corner: float = 3.23
    # Workers in clusters, for each doubling
    cluster_start: float = 0.115
    cluster_slowdown: float = 0.983
    both_shared: float = 1.01  # the further slowdown if they share both operands
    shared_load: float = 0.842  # of the time that loading a block takes
    # A copy of an operand
    repack: float = 0.937
    repack_slowdown: float = 1.05
    # Reduction
    level: float = 0.525
    publish_per_mb: float = 0.906
    gather_per_mb: float = 11.1
    partials_per_mb: float = 0.355
    heap: float = 0.47
    sliced: float = 0.0462
    slice_trip: float = 0.781  # for each batch of loads


FITTED = Constants()
