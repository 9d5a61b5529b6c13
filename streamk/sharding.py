"""How DTensor may shard the operators. Importing this registers the rules.

A rule lists the ways in which one dimension of the mesh can divide the work. DTensor picks the one
that moves least, so what no rule allows costs a gather and is still right.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from . import folding, operators, quantization  # noqa: F401 (they define the operators)
from .dtypes import PROMOTION_INTERVAL
from .operations import Operation, result_dtype, tensors_of

# The placements of the results, and of the tensors that are given.
_Rule = tuple[list[Placement], list[Placement]]
# By name, "out" among them. A tensor left out is replicated, and None rules the division out.
_Division = dict[str, Placement | None]


@register_sharding(torch.ops.streamk.matmul.default)
def _matmul(*inputs: Any) -> list[_Rule]:
    op = Operation(*inputs)
    names = "out", *tensors_of(op)
    rules = []
    divisions = list(_divisions(op))
    for division in _keeping_b(op, divisions) if op.batch_invariant else divisions:
        placements: list[Any] = [division.get(name, Replicate()) for name in names]
        if None not in placements:
            rules.append((placements[:1], placements[1:]))
    return rules


def _keeping_b(op: Any, divisions: list[_Division]) -> list[_Division]:
    """Which division moves least depends on M, and a rank's cuts follow its share of N and K."""
    if len(set(op.b.placements)) > 1:
        raise ValueError("batch_invariant=True needs one placement of b on all of the mesh")
    usable = [each for each in divisions if None not in each.values()]
    return [each for each in usable if each.get("b", Replicate()) == op.b.placements[0]] or [{}]


def _divisions(op: Any) -> Iterator[_Division]:
    a, b = op.a, op.b
    rank = len(folding.result_shape(a.shape, b.shape, op.activation))
    yield {}
    if folding.batch_shape(a.shape, b.shape):
        yield from _of_batch(op, rank - 1 - (a.ndim > 1))
        axes = range(max(a.ndim - 2, 0), a.ndim - 1)
    else:
        axes = range(a.ndim - 1)
    first = rank - (a.ndim - 1) - (b.ndim > 1)  # the result's dimension that is a's first
    for axis in axes:
        rows = Shard(first + axis)
        yield {"out": rows, "residual": rows, **_cut("a", a, op.scale_a, axis)}
    # With SwiGLU a column of the result needs two distant ones of b.
    if b.ndim > 1 and op.activation != "swiglu":
        columns, bias = Shard(rank - 1), Shard(op.bias.ndim - 1 if op.bias else 0)
        yield {"out": columns, "residual": columns, "bias": bias} | _cut(
            "b", b, op.scale_b, b.ndim - 1
        )
    # The ranks' results add up only if the epilogue is linear and does not saturate.
    dtype = result_dtype(op._replace(a=a.tensor_meta, b=b.tensor_meta))
    if op.activation is None and dtype.itemsize > 1:
        yield {
            **dict.fromkeys(("out", "bias", "residual"), Partial()),
            **_cut("a", a, op.scale_a, a.ndim - 1),
            **_cut("b", b, op.scale_b, max(b.ndim - 2, 0)),
        }


def _of_batch(op: Any, rank: int) -> Iterator[_Division]:
    """Along each of the batch's dimensions. What is broadcast along it stays whole."""
    for axis in range(rank):
        division: _Division = {}
        for name, tensor in tensors_of(op).items():
            own = axis - rank + tensor.ndim - 2
            if name != "residual" and own >= 0 and tensor.shape[own] != 1:
                division[name] = Shard(own)
        if division:
            yield division | dict.fromkeys(("out", "residual"), Shard(axis))


def _cut(name: str, operand: Any, scales: Any, axis: int) -> _Division:
    """An operand sharded along `axis`, and its scales to match."""
    placement: Placement | None
    if scales is None or scales.shape.numel() == 1:
        placement = Replicate()
    elif scales.ndim != operand.ndim:
        placement = None
    elif scales.shape[axis] == 1:
        # The matrices of a stack must keep their 128-row blocks whole.
        placement = Replicate() if operand.ndim <= 2 or axis == operand.ndim - 1 else None
    elif scales.shape[axis] == operand.shape[axis] or _divides(operand, axis, PROMOTION_INTERVAL):
        placement = Shard(axis)
    else:
        placement = None
    return {name: Shard(axis), f"scale_{name}": placement}


def _divides(tensor: Any, axis: int, side: int) -> bool:
    """Whether every shard along `axis` would hold whole blocks."""
    return side == 1 or (side > 0 and tensor.shape[axis] % (side * tensor.mesh.size()) == 0)


@register_sharding(torch.ops.streamk.quantize.default)
def _quantize(x: Any, rows: int, columns: int, dtype: torch.dtype) -> list[_Rule]:
    shards = [Shard(axis) for axis, side in enumerate((rows, columns)) if _divides(x, axis, side)]
    return [([each, each], [each]) for each in (Replicate(), *shards)]


@register_sharding(torch.ops.streamk.refuse.default)
def _refuse(grad: Any, message: str) -> list[_Rule]:
    return [([Replicate()], [each]) for each in (Replicate(), *map(Shard, range(grad.ndim)))]
