"""The public calls: `matmul`, and `plan` to see what it would run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from . import gpus, reference
from .arguments import Signature, check_apart, checked_problem, checked_scale, signature
from .options import Options
from .planner import make_plan
from .plans import Plan
from .schedulers import Policy, Schedule
from .schedulers.space import Tile

Scale = float | torch.Tensor | None


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    policy: Policy = "auto",
    reduction: str = "fixup",
    tile: Tile | None = None,
    workers: int | None = None,
    splits: int | None = None,
    schedule: Schedule | None = None,
    executor: str | None = None,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
) -> torch.Tensor:
    """(a @ b) * scale_a * scale_b, summed in FP32, for matrices of any strides and alignment.

    Args:
        a, b: (M, K) and (K, N). Both FP16, both BF16, or any pair of e4m3 and e5m2.
        policy: "auto", a name in `schedulers.POLICIES`, or your own function.
        reduction: "fixup" sums a tile's partials in a fixed order; "atomic" uses FP32 atomics.
        tile, workers: pin (tile_m, tile_n, tile_k) or the worker count.
        splits: the parts of each tile, for "split_k" or "hybrid_one_tile".
        schedule: a ready `Schedule`, run as it is.
        executor: "hopper", "portable" or "reference"; by default the best for the device.
        scale_a, scale_b: a number, or an FP32 tensor of one element.
        out_dtype: FP16, BF16 or FP32; by default the operands' dtype, or BF16 for FP8.
        out: where to write the result. It may not overlap an input.
        fast_accum: for FP8, skip the promotion to FP32 every 128 elements of K.

    Raises:
        ValueError, TypeError: for bad input, before anything is written.
    """
    key = (
        signature("a", a),
        signature("b", b),
        None if out is None else signature("out", out),
        out_dtype,
        policy,
        reduction,
        tuple(tile) if isinstance(tile, list) else tile,
        workers,
        splits,
        schedule,
        executor,
        fast_accum,
    )
    try:
        prepared = _prepare_once(*key)
    except TypeError:
        prepared = None
    # An option that cannot be hashed is a policy object, or is wrong and will be named.
    device, shape, dtype, run = prepared or _prepare(*key)
    scales = checked_scale("scale_a", scale_a, device), checked_scale("scale_b", scale_b, device)
    tracked = torch.is_grad_enabled() and _needing_gradients(a, b, out, *scales)
    if out is None:
        out = a.new_empty(shape, dtype=dtype)
        if tracked:
            return _WithoutBackward.apply(run, a, b, [out], *scales)
    else:
        if tracked:
            raise ValueError("out cannot be used with tensors that require gradients")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out was made in inference mode, and cannot be written outside it")
        check_apart(out, a=a, b=b, scale_a=scales[0], scale_b=scales[1])
        torch.autograd.graph.increment_version(out)
    run(a, b, out, *scales)
    return out


def plan(
    a: torch.Tensor,
    b: torch.Tensor,
    gpu: str | None = None,
    *,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    **options: Any,
) -> Plan:
    """What `matmul` would run with the same arguments. Print it to see the choice, and why.

    `gpu` names a card to plan for, such as "h100", in place of the operands' device. No data is
    read, so the operands may be on the meta device.
    """
    signatures = (
        signature("a", a),
        signature("b", b),
        None if out is None else signature("out", out),
    )
    problem = checked_problem(*signatures, out_dtype)
    checked_scale("scale_a", scale_a, a.device)
    checked_scale("scale_b", scale_b, a.device)
    card = gpus.named(gpu) if gpu is not None else None if a.is_meta else _gpu(a.device)
    return make_plan(problem, card, Options(**options))


class _Prepared(NamedTuple):
    device: torch.device
    shape: tuple[int, int]
    dtype: torch.dtype
    run: Callable[..., None]  # (a, b, out, scale_a, scale_b)


def _prepare(
    a: Signature, b: Signature, out: Signature | None, out_dtype: torch.dtype | None, *options: Any
) -> _Prepared:
    problem, device = checked_problem(a, b, out, out_dtype), a[3]
    chosen = make_plan(problem, _gpu(device), Options(*options))
    run: Callable[..., None]
    if not chosen.schedule.space.steps:
        run = _empty_sum
    elif chosen.executor == "reference":
        run = functools.partial(reference.run, chosen.schedule)
    else:
        from .launch import Launch  # Triton is needed only here.

        run = Launch(chosen, device)
    return _Prepared(device, problem.out.shape, getattr(torch, problem.out.dtype.torch), run)


_prepare_once = functools.lru_cache(maxsize=1024, typed=True)(_prepare)


@functools.cache
def _gpu(device: torch.device) -> gpus.Gpu | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"streamk runs on the CPU and on NVIDIA GPUs, not on this {device} device")
    return gpus.Gpu.from_properties(torch.cuda.get_device_properties(device))


def _empty_sum(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, *scales: Scale) -> None:
    out.zero_()


def _needing_gradients(*values: Scale) -> bool:
    for value in values:  # noqa: SIM110 (a generator would double the cost)
        if isinstance(value, torch.Tensor) and value.requires_grad:
            return True
    return False


class _WithoutBackward(torch.autograd.Function):
    """Lets a model's parameters be operands, and refuses to drop their gradients silently."""

    @staticmethod
    def forward(ctx: Any, run: Any, a: Any, b: Any, hidden_out: Any, *scales: Any) -> Any:
        run(a, b, hidden_out[0], *scales)
        return hidden_out[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError("streamk.matmul cannot be differentiated")
