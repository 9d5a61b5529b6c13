"""The constants of the cost model."""

from typing import NamedTuple


class Constants(NamedTuple):
    """Fitted to an H100 by tools/fit_cost_model.py. Times are in us, and sizes in MB."""

    launch: float = 1.68
    setting_up: float = 0.178  # which a worker does ahead if the kernel before it leaves an SM free
    # One SM
    step: float = 0.000343
    tensor_slowdown: float = 1.09  # over the peak rate at the peak clock
    promoted_slowdown: float = 1.06
    scaling_per_mb: float = 1.84  # of the sum, if block scales differ along the right operand
    registers_per_mb: float = 0.142  # of a left operand that passes through registers
    registers_step: float = 0.0568
    registers_alone: float = 2.0
    promoted_step: float = 0.0664
    promoted_alone: float = 1.43  # a consumer's step, over its share of the tensor time
    consumer_start: float = 0.18  # for each further one
    left_reread: float = 77.3  # wgmma columns that take as long as reading its left operand
    shared_per_mb: float = 1.77  # of shared memory, which TMA writes and every wgmma reads
    load_per_mb: float = 5.4
    load_step: float = 0.103  # the least that a producer takes
    load_latency: float = 0.671
    miss_per_mb: float = 0.518  # for what it is the first to read from device memory
    first_per_mb: float = 0.165  # of the first step's load, which nothing hides
    # A tile's epilogue
    unit: float = 0.0642
    store_per_mb: float = 26.5
    clipped_store: float = 0.0496  # if the tile ends within a chunk of its lines
    half_sectors: float = 1.49  # of the time, if the tile ends within 32 bytes
    word_store: float = 2.19  # of the time that TMA takes, if lines are aligned to 4 bytes
    unaligned_store: float = 2.47  # or not even that
    short_lines: float = 1.9  # of either, if they leave 32 columns at a time
    last_store: float = 0.626  # of the time that the others take
    flush_per_mb: float = 0.144  # of the last wave's results
    # The chip
    power_slowdown: float = 0.654  # over the peak rate, with every SM busy
    power_per_mb: float = 0.000334  # more, for what L2 sends
    l2_per_mb: float = 0.0827
    straddling: float = 0.237  # the extra L2 traffic of lines that do not start a cache line
    memory_slowdown: float = 1.19
    l2_in_step: float = 0.7  # the working set, in L2s, that loses half its reuse between waves
    l2_out_of_step: float = 0.63  # likewise, between workers at different places in K
    sm_corner: float = 4.59  # norms that join limits: the higher, the closer to their maximum
    chip_corner: float = 3.57
    # Workers in clusters, for each doubling
    cluster_start: float = 0.116
    cluster_slowdown: float = 1.01
    multicast_l2: float = 1.4  # of the traffic of other loads, which merge on their way to L2
    multicast_queue: float = 0.00261  # of a step, for each cluster that loads the same block
    shared_load: float = 0.713  # of the time that loading a block takes
    # A copy of an operand
    repack: float = 1.07
    repack_slowdown: float = 0.87
    # Reduction
    level: float = 0.934
    publish_per_mb: float = 1.29
    gather_per_mb: float = 10.1
    partials_per_mb: float = 0.369
    heap: float = 0.0774
    sliced: float = 0.109
    slice_trip: float = 0.671  # for each batch of loads


FITTED = Constants()
