"""A plan made ready on a GPU, so that a call does little but allocate and launch."""

import itertools
import math
from dataclasses import replace

import torch

from . import resident
from .inputs import Addresses, Inputs, pack, unpack
from .kernels import build, hopper, portable
from .kernels.dealer import Dealer
from .kernels.fusion import FusedArguments
from .kernels.repack import Repack
from .plans import Plan
from .schedulers import encode
from .schedulers.space import ceil_div
from .torch_dtypes import to_torch

KERNELS = {"hopper": hopper, "portable": portable}

# Each part of a call's scratch is aligned like a block of torch's allocator.
_SCRATCH_ALIGNMENT = 512
_MOST_BOUND = 16384

# A call's launches are only addresses and numbers, and torch's allocator repeats its addresses.
# They hold no memory, so they may outlive their `Launch`.
_bound: dict[tuple[object, ...], list[build.Bound]] = {}
_serials = itertools.count()


class Launch:
    """`shape` is that of a result that the launch makes itself.

    With `stamps`, the kernel is a tracing build that writes its times there. It then runs the
    plan's own schedule, even for groups.
    """

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        stamps: torch.Tensor | None = None,
        shape: tuple[int, ...] = (),
    ) -> None:
        kernel, problem = KERNELS[plan.executor], plan.problem
        variant = kernel.Variant.of(plan)
        variant = variant if stamps is None else replace(variant, traced=True)
        self._loaded = build.load(variant, device)
        self._arguments = kernel.Arguments(plan, variant, self._loaded)
        self._cluster = plan.cluster.size
        self._fused = FusedArguments(problem)
        self._repack = repack_of(plan, device)
        self._dealer = Dealer(plan, device) if problem.is_grouped and stamps is None else None
        if self._dealer:
            self._workers, self._slots = plan.workers, plan.slots
            self._table = self._dealer.shares
        else:
            rows, self._workers, self._slots = encode(plan.schedule, plan.reduction, sliced=True)
            self._table = resident.upload(rows, device)
        sizes = (
            self._slots * variant.slot_size * torch.float32.itemsize,
            self._dealer.table_bytes if self._dealer else 0,
            *(self._repack.copy_bytes if self._repack else (0, 0)),
        )
        padded = (ceil_div(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for size in sizes)
        *self._offsets, total = itertools.accumulate(padded, initial=0)
        self._scratch = ((total,), (1,), torch.uint8) if total else None
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._result = shape, strides, to_torch(problem.out.dtype)
        self._device, self._index, self._stamps = device, device.index, stamps
        self._counters: dict[resident.Queue, int] = {}
        self._serial = next(_serials)

    def run(self, inputs: Inputs, out: torch.Tensor | None) -> torch.Tensor:
        return self.start(pack(inputs), out)

    def start(self, packed: bytes, out: torch.Tensor | None) -> torch.Tensor:
        """`run`, for inputs that have been packed."""
        if resident.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.start(packed, out)
        queue = resident.current_queue(self._index)
        if out is None:
            out = resident.empty(*self._result)
        start = 0
        if self._scratch:
            # The name keeps it from being handed out again before the launch.
            scratch = resident.empty(*self._scratch)
            start = scratch.data_ptr()
        key = self._serial, packed, queue, out.data_ptr(), start
        launches = _bound.get(key)
        if launches is None:
            if len(_bound) >= _MOST_BOUND:
                _bound.clear()
            launches = _bound[key] = self._bind(unpack(packed), *key[2:])
        for launch in launches:
            launch()
        return out

    def _bind(
        self, given: Addresses, queue: resident.Queue, out: int, scratch: int
    ) -> list[build.Bound]:
        resident.ensure_context()
        partials, table, *copies = (scratch + offset for offset in self._offsets)
        stream, a, b = queue[0], given.a, given.b
        launches = []
        if repack := self._repack:
            launches.append(repack.bind(stream, (a, b), copies))
            a = copies[0] if repack.copy_bytes[0] else a
            b = copies[1] if repack.copy_bytes[1] else b
        if self._dealer:
            launches.append(self._dealer.bind(stream, given.offs, out, table))
        else:
            table = self._table.data_ptr()
        stamps = () if self._stamps is None else (self._stamps.data_ptr(),)
        workspace = partials, self._join(queue), *stamps
        arguments = *self._arguments(a, b, out), *self._fused.of(given), *workspace, table
        return [*launches, self._loaded.bind(self._cluster, self._workers, stream, *arguments)]

    def _join(self, queue: resident.Queue) -> int:
        """Let a queue use the table, and give the address of its counters."""
        if queue not in self._counters:
            resident.hold(self._table, queue)
            slots = self._slots
            address = resident.counters(self._device, queue, slots).data_ptr() if slots else 0
            self._counters[queue] = address
        return self._counters[queue]


def repack_of(plan: Plan, device: torch.device) -> Repack | None:
    axes = plan.repacks
    operands = plan.problem.a, plan.problem.b
    return None if axes == (None, None) else Repack(operands, axes, plan.gpu, device)
