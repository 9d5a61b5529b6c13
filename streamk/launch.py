"""A plan made ready on a GPU, so that a call does little but launch it."""

from dataclasses import replace

import torch

from . import resident
from .inputs import Inputs
from .kernels import build, hopper, portable
from .kernels.dealer import Dealer
from .kernels.fusion import FusedArguments
from .kernels.repack import Repack
from .plans import Plan
from .schedulers import encode

KERNELS = {"hopper": hopper, "portable": portable}


class Launch:
    def __init__(
        self, plan: Plan, device: torch.device, stamps: torch.Tensor | None = None
    ) -> None:
        """With `stamps`, the kernel is a tracing build that writes its times there. It runs
        the plan's own schedule, even for groups.
        """
        kernel = KERNELS[plan.executor]
        variant = replace(kernel.Variant.of(plan), traced=stamps is not None)
        loaded = build.load(variant, device)
        self._launch = loaded.launch
        self._arguments = kernel.Arguments(plan, variant, loaded)
        self._fused = FusedArguments(plan.problem)
        self._repack_a, self._repack_b = (
            None if axis is None else Repack(matrix, axis, plan.gpu, device)
            for matrix, axis in zip((plan.problem.a, plan.problem.b), plan.repacks, strict=True)
        )
        self._dealer = Dealer(plan, device) if plan.problem.is_grouped and stamps is None else None
        if self._dealer:
            self._workers, self._slots = plan.workers, max(plan.shares)
            self._table = self._dealer.shares
        else:
            rows, self._workers, self._slots = encode(plan.schedule, plan.reduction)
            self._table = resident.upload(rows, device)
        self._partials = self._slots * variant.slot_size
        self._device, self._index = device, device.index
        self._stamps = () if stamps is None else (stamps,)
        self._addresses: dict[resident.Queue, tuple[int, ...]] = {}

    def __call__(self, inputs: Inputs, out: torch.Tensor) -> None:
        if resident.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(inputs, out)
        a, b = inputs.a, inputs.b
        queue = resident.current_queue(self._index)
        stream = queue[0]
        counters_and_table = self._addresses.get(queue) or self._join(queue)
        if self._repack_a:
            a = self._repack_a(a, stream)
        if self._repack_b:
            b = self._repack_b(b, stream)
        if self._dealer:
            table = self._dealer(inputs, out, stream)
            counters_and_table = counters_and_table[0], table.data_ptr()
        partials = out.new_empty(self._partials, dtype=torch.float32) if self._partials else None
        self._launch(
            self._workers,
            stream,
            *self._arguments(a.data_ptr(), b.data_ptr(), out.data_ptr()),
            *self._fused(inputs),
            0 if partials is None else partials.data_ptr(),
            *counters_and_table,
        )
        return None

    def _join(self, queue: resident.Queue) -> tuple[int, ...]:
        resident.hold(self._table, queue)
        slots = self._slots
        counters = resident.counters(self._device, queue, slots).data_ptr() if slots else 0
        self._addresses[queue] = (
            counters,
            *(each.data_ptr() for each in (*self._stamps, self._table)),
        )
        return self._addresses[queue]
