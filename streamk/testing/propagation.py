"""The exact result of a call, and the error of its sums carried through the epilogue."""

import itertools

import torch

from .. import formulas
from ..inputs import Inputs
from ..problem import Problem
from ..torch_dtypes import to_torch
from .bounds import FP32_ROUNDOFF, Bound, rounding_error
from .sizes import aligned_size, measure

# What a fast exponential, division or polynomial may lose, of its argument or its result.
_ACTIVATION_ERROR = 2.0**-20


def expected(
    problem: Problem, inputs: Inputs, rows: slice, columns: slice, bound: Bound, by_chain: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Part of the output in FP64, and how far each right element may lie from it.

    The third tensor marks sums so near the edge of the activation's domain that anything is right.
    """
    left, left_size = _with_size(inputs.a[rows], formulas.block_scales_a(problem, inputs, rows))
    arguments, errors = [], []
    for half in formulas.halves(problem, columns):
        right, right_size = (
            each.T
            for each in _with_size(inputs.b.T[half], formulas.block_scales_b(problem, inputs, half))
        )
        total = left @ right
        size = measure(left, right, left_size, right_size, by_chain)
        error = bound.exact * total.abs() + bound.atol(size)
        arguments.append(formulas.affine(problem, inputs, total, rows, half))
        error = formulas.affine(problem, inputs._replace(bias=None), error, rows, half).abs()
        errors.append(error + FP32_ROUNDOFF * arguments[-1].abs())

    exact, allowed = formulas.activate(problem.activation, arguments), errors[0]
    undecided = torch.zeros_like(exact, dtype=torch.bool)
    if problem.activation is not None:
        ends = [(each - error, each + error) for each, error in zip(arguments, errors, strict=True)]
        corners = torch.stack(
            [formulas.activate(problem.activation, each) for each in itertools.product(*ends)]
        )
        undecided = corners.isnan().any(0) & ~corners.isnan().all(0) & arguments[0].isfinite()
        allowed = (corners - exact).abs().amax(0)
        allowed += _ACTIVATION_ERROR * (exact.abs() + torch.stack(arguments).prod(0).abs())
    if inputs.residual is not None:
        before, exact = exact, formulas.with_residual(inputs, exact, rows, columns)
        allowed = allowed + 2 * FP32_ROUNDOFF * (exact.abs() + (exact - before).abs())

    dtype = to_torch(problem.out.dtype)
    exact = formulas.saturated(formulas.with_scale_out(inputs, exact), dtype)
    allowed = formulas.with_scale_out(inputs, allowed).abs()
    relative, underflow = rounding_error(dtype)
    allowed += (relative + 2 * FP32_ROUNDOFF) * (exact.abs() + allowed) + underflow
    return exact, allowed, undecided


def _with_size(lines: torch.Tensor, scales: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    return formulas.scaled(lines, scales), formulas.scaled(aligned_size(lines), scales).abs_()
