"""The constants of the cost model."""

from typing import NamedTuple


class Constants(NamedTuple):
    """Fitted to an H100 by tools/fit_cost_model.py. Times are in us, and sizes in MB."""

    launch: float = 1.68
    setting_up: float = 0.186  # which a worker does ahead if the kernel before it leaves an SM free
    # One SM
    step: float = 0.000374
    tensor_slowdown: float = 1.04  # over the peak rate at the peak clock
    promoted_slowdown: float = 1.05
    scaling_per_mb: float = 1.86  # of the sum, if block scales differ along the right operand
    registers_per_mb: float = 0.134  # of a left operand that passes through registers
    registers_step: float = 0.049
    registers_alone: float = 2.0
    promoted_step: float = 0.0709
    promoted_alone: float = 1.26  # a consumer's step, over its share of the tensor time
    by_threads_per_mb: float = 33.1  # of the operand that they load
    by_threads_shared: float = 0.104  # of the time in which others use shared memory
    by_threads_start: float = 1.46
    left_reread: float = 79.6  # wgmma columns that take as long as reading its left operand
    shared_per_mb: float = 2.22  # of shared memory, which TMA writes and every wgmma reads
    load_per_mb: float = 4.54
    load_step: float = 0.0825  # of a producer's loop
    load_issue: float = 0.0169  # of each copy that the producer starts
    load_latency: float = 0.588
    miss_per_mb: float = 0.518  # for what it is the first to read from device memory
    first_per_mb: float = 0.212  # of the first step's load, which nothing hides
    # A tile's epilogue
    unit: float = 0.07
    store_per_mb: float = 28.1
    clipped_store: float = 0.138  # if the tile ends within a chunk of its lines
    word_store: float = 2.08  # of the time that TMA takes, if lines are aligned to 4 bytes
    unaligned_store: float = 2.37  # or not even that
    last_store: float = 0.648  # of the time that the others take
    flush_per_mb: float = 0.181  # of the last wave's results
    # The chip
    power_slowdown: float = 0.828  # over the peak rate, with every SM busy
    power_per_mb: float = 0.000357  # more, for what L2 sends
    l2_per_mb: float = 0.0785
    straddling: float = 0.351  # the extra L2 traffic of lines that do not start a cache line
    memory_slowdown: float = 1.19
    l2_in_step: float = 0.7  # the working set, in L2s, that loses half its reuse between waves
    l2_out_of_step: float = 0.633  # likewise, between workers at different places in K
    sm_corner: float = 3.57  # norms that join limits: the higher, the closer to their maximum
    chip_corner: float = 3.41
    # Workers in clusters, for each doubling
    cluster_start: float = 0.13
    cluster_slowdown: float = 0.99
    both_shared: float = 1.03  # the further slowdown if they share both operands
    shared_load: float = 0.778  # of the time that loading a block takes
    # A copy of an operand
    repack: float = 1.09
    repack_slowdown: float = 0.865
    # Reduction
    level: float = 0.947
    publish_per_mb: float = 1.21
    gather_per_mb: float = 10.2
    partials_per_mb: float = 0.366
    heap: float = 0.0874
    sliced: float = 0.0919
    slice_trip: float = 0.704  # for each batch of loads


FITTED = Constants()
