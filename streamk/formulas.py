"""Scales and the epilogue in PyTorch, for the reference executor and the checks."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from .activations import Activation
from .dtypes import PROMOTION_INTERVAL
from .inputs import Inputs
from .problem import Problem, Scale

_ACTIVATIONS: dict[str | None, Callable[..., torch.Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda gate, up: functional.silu(gate) * up,
}


def scaled_a(problem: Problem, inputs: Inputs, rows: slice, depth: slice) -> torch.Tensor:
    """Part of A times its scales, in FP64: out of reach of autocast and of torch's TF32 setting."""
    return _scaled(inputs.a, inputs.scale_a, problem.scale_a, rows, depth)


def scaled_b(problem: Problem, inputs: Inputs, depth: slice, columns: slice) -> torch.Tensor:
    scales = inputs.scale_b
    transposed = scales.T if scales is not None and scales.ndim == 2 else scales
    return _scaled(inputs.b.T, transposed, problem.scale_b, columns, depth).T


def _scaled(
    operand: torch.Tensor,
    scales: torch.Tensor | None,
    kind: Scale | None,
    lines: slice,
    depth: slice,
) -> torch.Tensor:
    values = operand[lines, depth].double()
    if scales is None or kind is None:
        return values
    if not kind.lines:
        return values * scales.reshape(())
    line = torch.arange(lines.start, lines.stop, device=scales.device) // kind.lines
    if not kind.blocked:
        return values * scales[line]
    block = torch.arange(depth.start, depth.stop, device=scales.device) // PROMOTION_INTERVAL
    return values * scales[line[:, None], block]


def halves(problem: Problem, columns: slice) -> list[slice]:
    """The columns of B behind some of the output's."""
    starts = [half * problem.n for half in range(problem.halves)]
    return [slice(start + columns.start, start + columns.stop) for start in starts]


def with_bias(inputs: Inputs, total: torch.Tensor, columns: slice) -> torch.Tensor:
    total = total * inputs.factor
    return total if inputs.bias is None else total + inputs.bias[..., columns].to(total.dtype)


def activate(problem: Problem, values: Sequence[torch.Tensor]) -> torch.Tensor:
    activation, x = problem.activation, values[0]
    if not isinstance(activation, Activation):
        return _ACTIVATIONS[activation](*values)
    # A copy, because the function may work in place.
    result = activation.torch_fn(x.to(torch.float32, copy=True))
    if not isinstance(result, torch.Tensor) or result.shape != x.shape:
        raise TypeError("an Activation's torch_fn must return a tensor shaped like its argument")
    return result.to(x.dtype)


def with_residual(inputs: Inputs, value: torch.Tensor, rows: slice, columns: slice) -> torch.Tensor:
    if inputs.residual is None:
        return value
    return value + inputs.beta * inputs.residual[rows, columns].to(value.dtype)


def with_scale_out(inputs: Inputs, value: torch.Tensor) -> torch.Tensor:
    scale = inputs.scale_out
    if scale is None:
        return value
    return value * (scale if isinstance(scale, float) else scale.reshape(()))


def saturated(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Held within the range of an FP8 `dtype`, where torch's casts differ by version. NaN stays."""
    largest = torch.finfo(dtype).max
    return value.clamp(-largest, largest) if dtype.itemsize == 1 else value
