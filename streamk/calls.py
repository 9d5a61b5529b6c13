"""The public calls: `matmul`, and `plan` to see what it would run."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from . import devices, gpus, reference
from .activations import Activation
from .aliasing import check_apart
from .arguments import Call, Multiplier, checked_problem, read_call
from .inputs import Inputs
from .options import Options
from .planner import make_plan
from .plans import Plan
from .schedulers import Policy, Schedule
from .schedulers.space import Tile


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
    scale_a: Multiplier = None,
    scale_b: Multiplier = None,
    bias: torch.Tensor | None = None,
    activation: str | Activation | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    residual: torch.Tensor | None = None,
    scale_out: Multiplier = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
) -> torch.Tensor:
    """(activation(alpha * scaled product + bias) + beta * residual) * scale_out, in FP32.

    Args:
        a, b: (M, K) and (K, N), with any strides. Both FP16, BF16 or FP32; or FP8 beside FP8, FP16
            or BF16. FP32 is multiplied as TF32 if torch's matmul precision allows it.
        policy: "auto", a name in `schedulers.POLICIES`, or your own function.
        reduction: "fixup" sums a tile's partials in a fixed order; "atomic" uses FP32 atomics.
        tile, workers: pin (tile_m, tile_n, tile_k) or the worker count.
        splits: the parts of each tile, for "split_k" or "hybrid_one_tile".
        schedule: a ready `Schedule`, run as it is.
        executor: "hopper", "portable" or "reference"; by default the best for the device.
        scale_a, scale_b: multipliers. A number, or an FP32 tensor whose shape says what shares a
            scale: one element, (M, 1), (M, K/128) or (M/128, K/128) for a, and likewise for b.
        bias: (N,).
        activation: "relu", "gelu", "gelu_tanh", "silu", an `Activation`, or "swiglu", which takes
            b as [gate, up] side by side and gives N/2 columns.
        residual: shaped like the result. It may be `out`, to accumulate.
        scale_out: a number, or an FP32 tensor of one element.
        out_dtype: by default the wider operand's, or BF16 if both are FP8. FP8 saturates.
        out: where to write the result. It may not overlap an input.
        fast_accum: for FP8, skip the promotion to FP32 every 128 elements of K.

    Raises:
        ValueError, TypeError: for bad input, before anything is written.
    """
    run = torch.compiler.disable(_matmul) if torch.compiler.is_compiling() else _matmul
    return run(
        (
            a,
            b,
            scale_a,
            scale_b,
            bias,
            activation,
            alpha,
            beta,
            residual,
            scale_out,
            out_dtype,
            out,
        ),
        (policy, reduction, tile, workers, splits, schedule, executor, fast_accum),
    )


def plan(a: torch.Tensor, b: torch.Tensor, gpu: str | None = None, **options: Any) -> Plan:
    """What `matmul` would run with the same arguments. Print it to see the choice, and why.

    `gpu` names a card to plan for, such as "h100", in place of the operands' device. No data is
    read, so the operands may be on the meta device.
    """
    return plan_with_inputs(a, b, gpu, **options)[0]


def plan_with_inputs(
    a: torch.Tensor, b: torch.Tensor, gpu: str | None = None, **options: Any
) -> tuple[Plan, Inputs]:
    if unknown := set(options) - set(inspect.signature(matmul).parameters):
        raise TypeError(f"matmul has no option {min(unknown)!r}")
    names = {field.name for field in dataclasses.fields(Options)} & set(options)
    planning = Options(**{name: options.pop(name) for name in names})
    call, inputs = read_call(a, b, **options)
    problem = checked_problem(Call(*call))
    card = gpus.named(gpu) if gpu is not None else None if a.is_meta else devices.gpu_of(a.device)
    return make_plan(problem, card, planning), inputs


class _Prepared(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype
    run: Callable[[Inputs, torch.Tensor], None]


def _matmul(data: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    call, inputs = read_call(*data)
    try:
        prepared = _prepare_once(call, *options)
    except TypeError:
        prepared = None
    shape, dtype, run = prepared or _prepare_unhashable(call, options)
    tracked = _needing_gradients(data) if torch.is_grad_enabled() else None
    out: torch.Tensor | None = data[-1]
    if out is None:
        out = inputs.a.new_empty(shape, dtype=dtype)
        if tracked:
            fill = functools.partial(_filled, run, inputs, out)
            return _WithoutBackward.apply(fill, *tracked)
    else:
        if tracked:
            raise ValueError("out cannot be used with tensors that require gradients")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out was made in inference mode, and cannot be written outside it")
        check_apart(out, inputs)
        torch.autograd.graph.increment_version(out)
    run(inputs, out)
    return out


def _prepare(fields: tuple[Any, ...], *options: Any) -> _Prepared:
    call = Call(*fields)
    problem, device = checked_problem(call), call.a[3]
    chosen = make_plan(problem, devices.gpu_of(device), Options(*options))
    run: Callable[[Inputs, torch.Tensor], None]
    if not chosen.schedule.space.steps:
        run = functools.partial(reference.run_empty, chosen)
    elif chosen.executor == "reference":
        run = functools.partial(reference.run, chosen)
    else:
        from .launch import Launch  # Triton is needed only here.

        run = Launch(chosen, device)
    return _Prepared(problem.out.shape, getattr(torch, problem.out.dtype.torch), run)


_prepare_once = functools.lru_cache(maxsize=1024, typed=True)(_prepare)


def _prepare_unhashable(call: tuple[Any, ...], options: tuple[Any, ...]) -> _Prepared:
    """For a tile given as a list, a policy object, or a wrong argument for the checks to name."""
    options = tuple(tuple(each) if isinstance(each, list) else each for each in options)
    try:
        hash((call, options))
    except TypeError:
        return _prepare(call, *options)
    return _prepare_once(call, *options)


def _needing_gradients(data: tuple[Any, ...]) -> list[torch.Tensor]:
    return [each for each in data if each is not None and getattr(each, "requires_grad", False)]


def _filled(run: Callable[..., None], inputs: Inputs, out: torch.Tensor) -> torch.Tensor:
    run(inputs, out)
    return out


class _WithoutBackward(torch.autograd.Function):
    """Lets a model's parameters be inputs, and refuses to drop their gradients silently."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *tracked: torch.Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError("streamk.matmul cannot be differentiated")
