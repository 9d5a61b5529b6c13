"""The checks on a folded call's tensors, which make it a `Problem`. All come before any launch."""

import math
from dataclasses import replace

import torch

from . import dtypes
from .activations import check_activation
from .aliasing import may_overlap_itself, overlapping, overlaps_itself
from .arguments import Call, Signature
from .dtypes import PROMOTION_INTERVAL, Dtype
from .problem import ALIGNMENT, MAX_GROUPED_ROWS, MAX_GROUPS, Matrix, Problem, Scale
from .schedulers.space import MAX_DIMENSION, MAX_UNITS, ceil_div, whole_number
from .torch_dtypes import default_out_dtype


def checked_problem(call: Call) -> Problem:
    a, b = _stack("a", call.a), _stack("b", call.b)
    (m, k), n = a.shape, b.shape[1]
    wide = {each.dtype for each in (a, b) if not each.dtype.is_fp8}
    if len(wide) > 1 or (dtypes.FP32 in wide and a.dtype != b.dtype):
        raise TypeError(
            f"a and b must have one dtype, or be FP8 beside FP8, FP16 or BF16, "
            f"not {call.a[0]} and {call.b[0]}"
        )
    for name, tensor in call.tensors.items():
        _check_device(name, tensor, call.a[3])
    check_activation(call.activation)
    residual = call.residual and _stack("residual", call.residual, dtypes.WIDE)
    if isinstance(call.scale_out, tuple):
        _scale("scale_out", call.scale_out, {})
    count = call.offs[1][0] if call.offs else math.prod(call.batch)
    shape = m, n // 2 if call.activation == "swiglu" else n
    tf32, _, _ = call.settings
    problem = Problem(
        a,
        b,
        _out(call, shape, 1 if call.groups_rows else count),
        call.scale_a and _operand_scale("scale_a", call.scale_a, m, k),
        call.scale_b and _operand_scale("scale_b", call.scale_b, n, k),
        call.bias and _bias(call.bias, n),
        call.activation,
        None if call.ignores_residual else residual,
        Scale if isinstance(call.scale_out, tuple) else call.scale_out,
        tf32,
        whole_number("the size of the batch", count, 0, MAX_UNITS),
    )
    return _grouped(problem, call.offs, call.groups_rows) if call.offs else problem


def checked_matrix(name: str, tensor: Signature, allowed: tuple[Dtype, ...] = dtypes.ALL) -> Matrix:
    dtype, shape, strides, _, aligned = tensor
    if len(shape) != 2:
        raise ValueError(f"{name} must have 2 dimensions, not shape {tuple(shape)}")
    if max(shape) > MAX_DIMENSION:
        raise ValueError(f"{name}'s shape {tuple(shape)} is past the limit of {MAX_DIMENSION:,}")
    element = dtypes.from_torch(f"{name}'s dtype", dtype, allowed)
    return Matrix(element, (shape[0], shape[1]), (strides[0], strides[1]), aligned)


def _unstacked(tensor: Signature) -> tuple[Signature, int]:
    """One matrix of a stack, and the stride to the next: 0 if all problems share it."""
    dtype, shape, strides, device, aligned = tensor
    if len(shape) != 3:
        return tensor, 0
    aligned = aligned and strides[0] * dtype.itemsize % ALIGNMENT == 0
    return (dtype, torch.Size(shape[1:]), strides[1:], device, aligned), strides[0]


def _stack(name: str, tensor: Signature, allowed: tuple[Dtype, ...] = dtypes.ALL) -> Matrix:
    one, stride = _unstacked(tensor)
    matrix = checked_matrix(name, one, allowed)
    return matrix._replace(matrices=tensor[1][0], problem_stride=stride) if stride else matrix


def _grouped(problem: Problem, offs: Signature, by_rows: bool) -> Problem:
    if offs[0] != torch.int32:
        raise TypeError(f"offs must be torch.int32, not {offs[0]}")
    whole_number("the number of groups", problem.count, 1, MAX_GROUPS)
    whole_number("T", problem.m if by_rows else problem.k, 0, MAX_GROUPED_ROWS)
    if problem.scale_a and problem.scale_a.lines > 1:
        raise ValueError("scale_a may not be for blocks of 128 rows, which would span groups")
    if by_rows:
        axes = {"a": 0, "out": 0, "residual": 0}
    elif problem.has_block_scales:
        raise ValueError("groups that divide K cannot have block scales")
    else:
        axes = {"a": 1, "b": 0}
    matrices = {name: getattr(problem, name) for name in axes}
    ragged = {
        name: each and each._replace(ragged_axis=axes[name]) for name, each in matrices.items()
    }
    return replace(problem, **ragged, offs_stride=offs[2][0])


def _check_device(name: str, tensor: Signature, device: torch.device) -> None:
    if tensor[3] != device:
        raise ValueError(f"tensors must be on one device: a is on {device}, {name} on {tensor[3]}")


def _out(call: Call, shape: tuple[int, int], count: int) -> Matrix:
    dtype = dtypes.from_torch("the result's dtype", default_out_dtype(call.a[0], call.b[0]))
    if call.out_dtype is not None:
        dtype = dtypes.from_torch("out_dtype", call.out_dtype)
    if call.out is None:
        apart = math.prod(shape) if count > 1 else 0
        return Matrix(
            dtype, shape, (shape[1], 1), apart * dtype.itemsize % ALIGNMENT == 0, count, apart
        )
    if call.out_dtype not in (None, call.out[0]):
        raise TypeError(f"out is {call.out[0]}, but out_dtype is {call.out_dtype}")
    out, (_, sizes, strides, _, _) = _stack("out", call.out), call.out
    if overlaps_itself(out) or (count > 1 and sizes.numel() and may_overlap_itself(sizes, strides)):
        raise overlapping(strides)
    return out


def _bias(bias: Signature, n: int) -> Matrix:
    (dtype, shape, strides, _, _), stride = _unstacked(bias)
    if shape not in ((n,), (1, n)):
        raise ValueError(f"bias must have shape ({n},) or (1, {n}), not {tuple(shape)}")
    element = dtypes.from_torch("bias's dtype", dtype, dtypes.WIDE)
    return Matrix(element, (1, n), (0, strides[-1]), problem_stride=stride)


def _operand_scale(name: str, scales: Signature, lines: int, k: int) -> Scale:
    """Scales are laid out like their operand, so B's are read back to front."""
    order = 1 if name == "scale_a" else -1
    line = "row" if name == "scale_a" else "column"
    groups, blocks = ceil_div(lines, PROMOTION_INTERVAL), ceil_div(k, PROMOTION_INTERVAL)
    kinds = {
        f"for each {line}": ((lines, 1)[::order], 1, False),
        f"for each 128 of K in a {line}": ((lines, blocks)[::order], 1, True),
        "for each block of 128 x 128": ((groups, blocks)[::order], PROMOTION_INTERVAL, True),
    }
    tensor, stride = _unstacked(scales)
    kind = _scale(name, tensor, {label: shape for label, (shape, _, _) in kinds.items()})
    if kind is None:
        return Scale(0, False, (0, 0), stride)
    across, along = tensor[2][::order]
    return Scale(*kinds[kind][1:], (across, along), stride)


def _scale(name: str, tensor: Signature, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """The first of `shapes` that the tensor has, or None if it has one element."""
    dtype, shape, _, _, _ = tensor
    if dtype != torch.float32:
        raise TypeError(f"{name} must be torch.float32, not {dtype}")
    if shape.numel() == 1:
        return None
    for label, fitting in shapes.items():
        if shape == fitting:
            return label
    choices = "".join(f"; or {fitting}, {label}" for label, fitting in shapes.items())
    raise ValueError(f"{name} has shape {tuple(shape)}. It must have one element{choices}")
