"""A call's tensors as matrices, or as stacks of matrices: views where they can be, or copies."""

import math
from typing import Any

import torch

from . import folding
from .aliasing import may_overlap_itself, overlapping
from .arguments import Call
from .inputs import Inputs


def result_shape(call: Call) -> tuple[int, ...]:
    """Of a call as it was given."""
    return folding.result_shape(call.a[1], call.b[1], call.activation, call.offs and call.offs[1])


def folded(call: Call) -> Call:
    """The call once its tensors are reshaped."""
    tensors = call.tensors
    wanted = folding.matrix_shapes(
        {name: each[1] for name, each in tensors.items()}, call.activation
    )
    batch = () if call.offs else folding.batch_shape(call.a[1], call.b[1])
    matrices: dict[str, Any] = {}
    copied = []
    for name, (dtype, shape, strides, device, aligned) in tensors.items():
        target = _stacked(wanted[name], batch)
        if shape == target:
            continue
        layout = _broadcast(torch.empty_strided(shape, strides, device="meta"), target, batch)
        try:
            layout = layout.view(target)
        except RuntimeError:
            if name == "out" and may_overlap_itself(shape, strides):
                raise overlapping(strides) from None
            layout, aligned = layout.new_empty(target), True
            if name in ("a", "b") and len(target) == 3 and strides[-2] == 1:
                # A copy that also transposed would be slower, and might then need another.
                layout = layout.mT.contiguous().mT
            copied.append(name)
        matrices[name] = dtype, layout.shape, layout.stride(), device, aligned
    groups_rows = call.offs is not None and len(call.b[1]) == 3
    return call._replace(**matrices, batch=batch, groups_rows=groups_rows, copied=tuple(copied))


def reshaped(inputs: Inputs, call: Call) -> Inputs:
    """The inputs in the shapes and layouts of a folded call."""
    changed: dict[str, Any] = {}
    for name, (_, shape, strides, _, _) in call.tensors.items():
        if (tensor := getattr(inputs, name, None)) is None or tensor.shape == shape:
            continue
        tensor = _broadcast(tensor, shape, call.batch)
        if name in ("a", "b") and len(shape) == 3 and strides[1] == 1:
            changed[name] = tensor.mT.reshape(shape[0], shape[2], shape[1]).mT
        else:
            changed[name] = tensor.reshape(shape)
    return inputs._replace(**changed)


def _stacked(shape: folding.Shape, batch: folding.Shape) -> tuple[int, ...]:
    """A matrix for each problem, or one that all of them share."""
    if math.prod(shape[:-2]) == 1:
        return tuple(shape[-2:])
    return (math.prod(batch), *shape[-2:]) if batch else tuple(shape)


def _broadcast(tensor: torch.Tensor, target: folding.Shape, batch: folding.Shape) -> torch.Tensor:
    if tensor.numel() == math.prod(target):
        return tensor
    return tensor.expand(*[1] * (tensor.ndim - 2 - len(batch)), *batch, *target[1:])
