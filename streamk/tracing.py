"""`trace`: run a call in a tracing build of its kernel, and see when each unit ran."""

from typing import Any

import numpy as np
import torch

from .calls import plan_with_inputs
from .schedulers import Trace
from .schedulers.table import gatherers, rows_of_units
from .schedulers.traces import MOMENTS
from .torch_dtypes import to_torch


@torch.no_grad()
def trace(a: torch.Tensor, b: torch.Tensor, **options: Any) -> Trace:
    """When each unit of `matmul(a, b, **options)` multiplied, gathered and finished.

    The call runs twice on an NVIDIA GPU, and the second run is recorded, with the operands out of
    L2. Its result is dropped, and `out` is not written.
    """
    plan, inputs = plan_with_inputs(a, b, **options)
    if plan.executor == "reference" or plan.gpu.is_amd or a.is_meta or "gpu" in options:
        raise ValueError("trace runs a kernel, so it needs operands on an NVIDIA GPU, and no gpu=")
    if not plan.schedule.space.steps:
        return Trace(plan.schedule, [], plan.gpu.name, plan.reduction)
    from .kernels.stamps import GATHERED, LANES, MULTIPLIED  # Triton is needed only here.
    from .launch import Launch

    rows = rows_of_units(plan.schedule)
    stamps = a.new_zeros((int(rows.max()) + 1, LANES, len(MOMENTS)), dtype=torch.int64)
    launch, like = Launch(plan, a.device, stamps), plan.problem.out
    shape, strides = (like.matrices, *like.shape), (like.problem_stride, *like.strides)
    out = a.new_empty_strided(shape, strides, dtype=to_torch(like.dtype))
    launch.run(inputs, out)
    a.new_empty(2 * plan.gpu.l2_bytes, dtype=torch.uint8).amax()
    launch.run(inputs, out)
    # A unit has passed a moment when the last of its lanes has.
    nanoseconds = stamps.amax(1).cpu().numpy()[rows]
    # The clock may tick between these two in a unit that gathers nothing, which is no wait.
    alone = ~np.isin(np.arange(len(rows)), gatherers(plan.schedule, plan.reduction))
    nanoseconds[alone, GATHERED.value] = nanoseconds[alone, MULTIPLIED.value]
    # Subtracted as integers, since the clock's readings are too large for a float to hold.
    times = (nanoseconds - np.min(nanoseconds)) / 1000
    return Trace(plan.schedule, times, plan.gpu.name, plan.reduction)
