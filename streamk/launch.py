"""A plan made ready on a GPU, so that a call does little but allocate and launch."""

import functools
import math
from collections.abc import Callable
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

_Bind = Callable[..., Callable[[], None]]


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
        variant = replace(kernel.Variant.of(plan), traced=stamps is not None)
        self._loaded = build.load(variant, device)
        self._arguments = kernel.Arguments(plan, variant, self._loaded)
        self._cluster = 1 if plan.pair_axis is None else 2
        self._fused = FusedArguments(problem)
        self._repack = repack_of(plan, device)
        self._dealer = Dealer(plan, device) if problem.is_grouped and stamps is None else None
        if self._dealer:
            self._workers, self._slots = plan.workers, plan.slots
            self._table = self._dealer.shares
        else:
            rows, self._workers, self._slots = encode(plan.schedule, plan.reduction, sliced=True)
            self._table = resident.upload(rows, device)
        self._partials = (self._slots * variant.slot_size,), (1,), torch.float32
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._result = shape, strides, getattr(torch, problem.out.dtype.torch)
        self._device, self._index, self._stamps = device, device.index, stamps
        self._binds: dict[resident.Queue, _Bind] = {}

    def run(self, inputs: Inputs, out: torch.Tensor | None) -> torch.Tensor:
        if resident.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(inputs, out)
        queue = resident.current_queue(self._index)
        bind = self._binds.get(queue) or self._join(queue)
        if out is None:
            out = resident.empty(*self._result)
        # Each name keeps its scratch from being handed out again before the launch.
        a, b = self._repack(queue[0], *inputs[:2]) if self._repack else inputs[:2]
        table = self._dealer(inputs, out, queue[0]) if self._dealer else None
        partials = resident.empty(*self._partials) if self._slots else None
        _bound(
            bind,
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            self._fused.of(inputs),
            0 if partials is None else partials.data_ptr(),
            0 if table is None else table.data_ptr(),
        )()
        return out

    def _join(self, queue: resident.Queue) -> _Bind:
        """How to launch on a queue. It holds addresses alone, so a cache of it holds no memory."""
        resident.hold(self._table, queue)
        slots, arguments, own_table = self._slots, self._arguments, self._table.data_ptr()
        counters = resident.counters(self._device, queue, slots).data_ptr() if slots else 0
        stamps = () if self._stamps is None else (self._stamps.data_ptr(),)
        on_queue = functools.partial(self._loaded.bind, self._cluster, self._workers, queue[0])

        def bind(
            a: int, b: int, out: int, fused: tuple[object, ...], partials: int, table: int
        ) -> Callable[[], None]:
            workspace = partials, counters, *stamps
            return on_queue(*arguments(a, b, out), *fused, *workspace, table or own_table)

        self._binds[queue] = bind
        return bind


def repack_of(plan: Plan, device: torch.device) -> Repack | None:
    axes = plan.repacks
    operands = plan.problem.a, plan.problem.b
    return None if axes == (None, None) else Repack(operands, axes, plan.gpu, device)


@functools.lru_cache(maxsize=16384)
def _bound(bind: _Bind, *values: object) -> Callable[[], None]:
    """A launch is only addresses and numbers, and torch's allocator repeats its addresses."""
    return bind(*values)
