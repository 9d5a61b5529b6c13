"""The constants of the cost model."""

from typing import NamedTuple


class Constants(NamedTuple):
    """Fitted to an H100 by tools/fit_cost_model.py. Times are in us, and sizes in MB."""

    launch: float = 1.54
    # A worker sets itself up ahead, if the kernel before it leaves an SM free
    setting_up: float = 0.185  # if over half of the SMs are busy
    crowding: float = 0.0567  # more, if over a third are
    cluster_setting_up: float = 0.354  # the power of the cluster's size by which both grow
    consumer_start: float = 0.282  # for each further one
    # One SM
    tensor_slowdown: float = 1.08  # over the peak rate at the peak clock
    promoted_slowdown: float = 1.0
    scaling_per_mb: float = 1.68  # of the sum, if block scales differ along the right operand
    left_reread: float = 76.0  # wgmma columns that take as long as reading its left operand
    shared_per_mb: float = 1.45  # of shared memory, which TMA writes and every wgmma reads
    # A consumer that waits for each wgmma
    promoted_step: float = 0.0028
    promoted_alone: float = 1.8  # its step, over its share of the tensor time
    scaled_step: float = 0.0685
    scaled_rows: float = 0.0949  # if block scales differ along the left operand
    scaled_column: float = 0.000894  # for each along the right one
    registers_step: float = 0.00142
    registers_per_mb: float = 2.37  # of a left operand that passes through registers
    registers_alone: float = 2.0
    strands_start: float = 0.669
    strands_step: float = 0.0918
    strands_alone: float = 1.0
    # TMA
    load_per_mb: float = 3.58
    load_step: float = 0.105  # the least that a producer takes
    further_box: float = 0.039  # more, for each further 128 bytes of a step's lines
    load_latency: float = 0.776
    miss_per_mb: float = 0.527  # for what it is the first to read from device memory
    first_per_mb: float = 0.0539  # of the first step's load, which nothing hides
    # Its time, against that for whole cache lines along K
    sector_lines: float = 2.08  # if lines start 32 bytes, but not 128
    vector_lines: float = 3.29  # or only 16
    strands_tma: float = 6.42
    across_k: float = 1.46
    narrow_pieces: float = 1.51  # more, if a piece is under 128 bytes wide
    # A tile's epilogue
    chunk: float = 0.0983
    store_per_mb: float = 23.3
    half_sectors: float = 1.54  # of the time, if the tile ends within 32 bytes
    word_store: float = 1.83  # of the time that TMA takes, if lines are aligned to 4 bytes
    unaligned_store: float = 2.09  # or not even that
    short_lines: float = 1.28  # of either, for each halving of the lines that leave together
    crowded_store: float = 1.19  # of either, with three consumers
    last_store: float = 0.627  # of the time that the others take
    flush_per_mb: float = 0.0817  # of the last wave's results
    # The chip
    power_slowdown: float = 0.439  # over the peak rate, with every SM busy
    power_per_mb: float = 0.000324  # more, for what L2 sends
    l2_per_mb: float = 0.0822
    straddling: float = 1.28  # of the L2 traffic, if lines do not start a cache line
    strands_l2: float = 2.84
    memory_slowdown: float = 1.17
    line_ends: float = 7.22  # the elements that a strand across K adds to each line's traffic
    lone_line_ends: float = 37.0  # more, if the next tile's worker is out of step
    l2_in_step: float = 0.7  # the working set, in L2s, that loses half its reuse between waves
    l2_out_of_step: float = 1.5  # likewise, between workers at different places in K
    sm_corner: float = 4.68  # norms that join limits: the higher, the closer to their maximum
    chip_corner: float = 3.63
    # Workers in clusters
    cluster_start: float = 0.0692
    cluster_step: float = 0.00497  # of a producer
    cluster_slowdown: float = 1.01  # for each doubling
    multicast_l2: float = 1.35  # of the traffic of other loads, which merge on their way to L2
    multicast_queue: float = 0.00248  # of a step, for each cluster that loads the same block
    shared_load: float = 0.694  # of the time that loading a block takes, for each doubling
    # A copy of an operand
    repack: float = 1.02
    repack_slowdown: float = 1.14
    # Reduction
    level: float = 0.928
    publish_per_mb: float = 1.8
    gather_per_mb: float = 10.7
    partials_per_mb: float = 0.384
    heap: float = 0.0877
    sliced: float = 0.454
    slice_trip: float = 0.307  # for each batch of loads


FITTED = Constants()
