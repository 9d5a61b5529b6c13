"""Scales and the epilogue in PyTorch, for the reference executor and the checks.

Given FP32 sums, they round where the kernels do. Given FP64 ones, they are the exact result.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from .activations import Activation
from .dtypes import PROMOTION_INTERVAL
from .inputs import Inputs
from .problem import Problem, Scale
from .rounding import fma

_ACTIVATIONS: dict[str | None, Callable[..., torch.Tensor]] = {
    None: lambda x: x,
    "relu": lambda x: functional.relu(x) + 0,  # a GPU's maximum is never -0
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda gate, up: functional.silu(gate) * up,
}


def scaled(
    lines: torch.Tensor, scales: torch.Tensor | None, depth: slice = slice(None)
) -> torch.Tensor:
    """Part of K in rows of A or columns of B, as (lines, K), times any block scales.

    The result is FP64, which is out of reach of autocast and of TF32.
    """
    values = lines[:, depth].double()
    if scales is None:
        return values
    k = torch.arange(*depth.indices(lines.shape[1]), device=scales.device)
    return values * scales[:, k // PROMOTION_INTERVAL]


def block_scales_a(problem: Problem, inputs: Inputs, rows: slice) -> torch.Tensor | None:
    """As (rows, blocks of K), if A has them."""
    return _block_scales(inputs.scale_a, problem.scale_a, rows, 0)


def block_scales_b(problem: Problem, inputs: Inputs, columns: slice) -> torch.Tensor | None:
    """As (columns, blocks of K), if B has them."""
    return _block_scales(inputs.scale_b, problem.scale_b, columns, 1)


def _block_scales(
    scales: torch.Tensor | None, kind: Scale | None, lines: slice, axis: int
) -> torch.Tensor | None:
    if scales is None or kind is None or not kind.blocked:
        return None
    line = torch.arange(lines.start, lines.stop, device=scales.device) // kind.lines
    return scales.movedim(axis, 0)[line]


def halves(problem: Problem, columns: slice) -> list[slice]:
    """The columns of B behind some of the output's."""
    starts = [half * problem.n for half in range(problem.halves)]
    return [slice(start + columns.start, start + columns.stop) for start in starts]


def affine(
    problem: Problem, inputs: Inputs, total: torch.Tensor, rows: slice, columns: slice
) -> torch.Tensor:
    """A sum times alpha and the scales that do not change along K, plus the bias."""
    if inputs.factor == 1 and inputs.scale_a is None and inputs.scale_b is None:
        return total if inputs.bias is None else total + inputs.bias[..., columns]
    factor = _number(inputs.factor, total)
    per_line: list[torch.Tensor | None] = []
    for scales, kind in (inputs.scale_b, problem.scale_b), (inputs.scale_a, problem.scale_a):
        if scales is not None and kind and not kind.lines:
            factor = factor * scales.reshape(())
        per_line.append(scales if kind and kind.lines and not kind.blocked else None)
    by_column, by_row = per_line
    if by_row is not None:
        factor = factor * by_row[rows].to(total.dtype)
    if by_column is not None:
        total, factor = total * factor, by_column[:, columns]
    return total * factor if inputs.bias is None else fma(total, factor, inputs.bias[..., columns])


def activate(activation: str | Activation | None, values: Sequence[torch.Tensor]) -> torch.Tensor:
    x = values[0]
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
    residual = inputs.residual[rows, columns].to(value.dtype)
    return (
        value + residual if inputs.beta == 1 else fma(residual, _number(inputs.beta, value), value)
    )


def with_scale_out(inputs: Inputs, value: torch.Tensor) -> torch.Tensor:
    scale = inputs.scale_out
    if scale is None:
        return value
    return value * (_number(scale, value) if isinstance(scale, float) else scale.reshape(()))


def _number(value: float, like: torch.Tensor) -> torch.Tensor:
    """Rounded as a kernel's argument is. A capture would forbid copying it from the host."""
    return like.new_full((), value, dtype=torch.float64).to(like.dtype)


def saturated(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Held within the range of an FP8 `dtype`, where torch's casts differ by version. NaN stays."""
    largest = torch.finfo(dtype).max
    return value.clamp(-largest, largest) if dtype.itemsize == 1 else value
