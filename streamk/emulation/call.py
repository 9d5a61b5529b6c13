"""`emulate`: the reference executor, with a model of the hardware in place of its FP64 sums."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from .. import devices, direct, dtypes, gpus, reference
from ..calls import read_keywords
from ..gpus import Gpu
from ..torch_dtypes import to_torch
from ..views import reshaped
from . import chains
from .arithmetic import Arithmetic
from .models import GENERATIONS, Accumulator, Model, check_model

_QUIET_SECONDS = 2


@torch.no_grad()
def emulate(
    a: torch.Tensor,
    b: torch.Tensor,
    model: Model = "hopper",
    *,
    gpu: str | None = None,
    partial_dtype: torch.dtype = torch.float32,
    promotion_interval: int | None = None,
    progress: bool = True,
    **options: Any,
) -> torch.Tensor:
    """What `matmul(a, b, **options)` gives on hardware that sums as `model` does.

    Args:
        model: "hopper", "ada", "ampere", "fp32", a `TensorCore` or an `Accumulator`.
        gpu: the card whose plan is followed. By default one of the model's, or else an H100.
        partial_dtype: what each unit's sum is rounded to, and what partials are added in.
        promotion_interval: move the sum to FP32 at each multiple of this along K. By default that
            is done where `matmul` does it, and for an `Accumulator` only to apply block scales.
        progress: whether a long run shows a progress bar.
        options: those of `matmul`, with any tile. With an `Accumulator`, "auto" cuts no tile.

    It runs where the operands are, and gives the same bits there as on the CPU, transcendental
    activations aside. No gradient flows through it.
    """
    check_model(model)
    dtypes.from_torch("partial_dtype", partial_dtype, dtypes.WIDE)
    call, planning, inputs, shape = read_keywords(a, b, options)
    if a.device.type not in ("cpu", "cuda"):
        raise ValueError(f"emulate runs on the CPU and on GPUs, not on {a.device}")
    if isinstance(model, Accumulator) and planning.policy == "auto":
        planning.policy = "data_parallel"
    card = _card(model, a.device) if gpu is None else gpus.named(gpu)
    plan = direct.planned(call, card, planning, emulated=True)
    problem, arithmetic = plan.problem, Arithmetic.of(model, plan, promotion_interval)
    if (out := options.get("out")) is not None:
        if out.requires_grad:
            raise ValueError("out cannot be a tensor that requires gradients")
        direct.claim(out, inputs)

    inputs = reshaped(inputs, call)
    result = a.new_empty(problem.out_shape, dtype=to_torch(problem.out.dtype))
    with _progress(result.numel() * problem.halves * problem.k, progress) as advance:
        multiply = functools.partial(multiplier(a.device), arithmetic, advance)
        reference.run(plan, inputs, result, multiply, partial_dtype)
    result = result.view(shape)
    return result if out is None else out.copy_(result)


def multiplier(device: torch.device) -> Callable[..., torch.Tensor]:
    if device.type == "cpu":
        return chains.multiply
    from ..kernels import emulator  # Triton is needed only here.

    return emulator.multiply


def _card(model: Model, device: torch.device) -> Gpu:
    """Cards of one generation differ in their SMs, so the operands' own goes first."""
    if not isinstance(model, str) or model not in GENERATIONS:
        return gpus.H100
    if device.type == "cuda" and (own := devices.described(device)).arch == GENERATIONS[model].arch:
        return own
    return gpus.named(GENERATIONS[model].card)


@contextlib.contextmanager
def _progress(products: int, wanted: bool) -> Iterator[Callable[[float], None]]:
    bar = Progress(console=Console(stderr=True), transient=True)
    task, started = bar.add_task("Emulating", total=products), time.monotonic()

    def advance(made: float) -> None:
        bar.advance(task, made)
        if wanted and not bar.live.is_started and time.monotonic() - started > _QUIET_SECONDS:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
