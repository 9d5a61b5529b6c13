"""The constants of the cost model."""

from typing import NamedTuple


class Constants(NamedTuple):
    """Fitted to an H100 by tools/fit_cost_model.py. Times are in us, and sizes in MB."""

    launch: float = 1.67
    setting_up: float = 0.21  # which a worker does ahead if the kernel before it leaves an SM free
    # One SM
    step: float = 0.00036
    tensor_slowdown: float = 1.03  # over the peak rate at the peak clock
    promoted_slowdown: float = 1.06
    scaling_per_mb: float = 1.92  # of the sum, if block scales differ along the right operand
    registers_per_mb: float = 0.129  # of a left operand that passes through registers
    registers_step: float = 0.248
    registers_alone: float = 0.127
    promoted_step: float = 0.0647
    promoted_alone: float = 1.26  # a consumer's step, over its share of the tensor time
    by_threads_per_mb: float = 33.2  # of the operand that they load
    by_threads_shared: float = 0.0956  # of the time in which others use shared memory
    by_threads_start: float = 1.38
    lane_start: float = 0.0362  # for each further copy of the consumers' code
    left_reread: float = 75.7  # wgmma columns that take as long as reading its left operand
    shared_per_mb: float = 2.11  # of shared memory, which TMA writes and every wgmma reads
    shared_writes: float = 0.885  # the part of TMA's that holds up the reads
    load_per_mb: float = 4.29
    load_step: float = 0.0763  # of a producer's loop
    load_issue: float = 0.0214  # of each copy that the producer starts
    load_latency: float = 0.506
    miss_per_mb: float = 0.545  # for what it is the first to read from device memory
    first_per_mb: float = 0.266  # of the first step's load, which nothing hides
    # A tile's epilogue
    unit: float = 0.0165
    restart: float = 0.2  # for each further one, in which the chip's limits rest too
    store_per_mb: float = 29.6
    clipped_store: float = 0.135  # if the tile ends within a chunk of its lines
    word_store: float = 2.01  # of the time that TMA takes, if lines are aligned to 4 bytes
    unaligned_store: float = 2.29  # or not even that
    last_store: float = 0.664  # of the time that the others take
    flush_per_mb: float = 0.155  # of the last wave's results
    # The chip
    power_slowdown: float = 0.837  # over the peak rate, with every SM busy
    power_per_mb: float = 0.000377  # more, for what L2 sends
    l2_per_mb: float = 0.0784
    straddling: float = 0.35  # the extra L2 traffic of lines that do not start a cache line
    memory_slowdown: float = 1.18
    l2_in_step: float = 0.7  # the working set, in L2s, that loses half its reuse between waves
    l2_out_of_step: float = 0.633  # likewise, between workers at different places in K
    sm_corner: float = 3.07  # norms that join limits: the higher, the closer to their maximum
    chip_corner: float = 3.4
    # Workers in clusters, for each doubling
    cluster_start: float = 0.135
    cluster_slowdown: float = 0.986
    both_shared: float = 1.04  # the further slowdown if they share both operands
    shared_load: float = 0.77  # of the time that loading a block takes
    # A copy of an operand
    repack: float = 1.09
    repack_slowdown: float = 0.865
    # Reduction
    level: float = 0.885
    publish_per_mb: float = 1.15
    gather_per_mb: float = 10.9
    partials_per_mb: float = 0.365
    heap: float = 0.126
    sliced: float = 0.0624
    slice_trip: float = 0.738  # for each batch of loads


FITTED = Constants()
