"""`matmul` inside PyTorch: under autocast, autograd, torch.compile and tensor subclasses."""

import functools
from typing import Any

import torch

from . import folding, formulas, gradients, operations, routes
from .activations import Activation
from .arguments import check_tensor
from .operations import SCHEMA, TENSORS, Operation


def matmul(data: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    """With `direct.run`'s arguments."""
    out = data[-1]
    routes.check_transforms("matmul", data)
    op = operations.read_operation((*routes.autocast(data[0], data[1], out), *data[2:-1]), options)
    if out is None:
        return multiply(op)
    check_tensor("out", out)
    if routes.needs_gradient(data):
        raise ValueError("out cannot be used with tensors that require gradients")
    if not routes.needs_dispatcher(data):
        return operations.run(op, out)
    if op.out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}, but out_dtype is {op.out_dtype}")
    folding.check_shape("out", out.shape, _shape(op))
    return out.copy_(multiply(op._replace(out_dtype=out.dtype)))


def multiply(op: Operation) -> torch.Tensor:
    """By the cheapest route that serves."""
    tensors = *op[: len(TENSORS)], op.offs
    if not routes.needs_dispatcher(tensors):
        return _Eager.apply(*op) if routes.needs_gradient(tensors) else operations.run(op)
    if op.schedule is not None or callable(op.policy):
        if torch.compiler.is_dynamo_compiling():
            return _outside_the_graph(op)
        raise TypeError(
            "a traced call, or one on a tensor subclass, takes a policy's name, "
            "and not a function or a schedule"
        )
    if isinstance(op.activation, Activation):
        return _with_torch_fn(op)
    if op.offs is not None and any(map(routes.is_dtensor, tensors)):
        raise TypeError("grouped_matmul takes no DTensor; give it the local shards")
    routes.register_sharding_if_needed(op.a, op.b)
    return torch.ops.streamk.matmul.default(*op[:-1])


@torch._disable_dynamo
def _outside_the_graph(op: Operation) -> torch.Tensor:
    """A graph cannot hold a policy function or a schedule."""
    return multiply(op)


def _with_torch_fn(op: Operation) -> torch.Tensor:
    """Nor can it hold an Activation, so its torch_fn and the rest of the epilogue are traced."""
    bare = op._replace(activation=None, residual=None, scale_out=None, out_factor=None)
    value = gradients.activated(op, multiply(bare._replace(out_dtype=torch.float32)))
    if op.residual is not None:
        folding.check_shape("residual", op.residual.shape, value.shape)
        value = value + op.beta * op.residual.float() if op.beta else value
    if (scale_out := operations.out_multiplier(op)) is not None:
        value = value * scale_out
    dtype = operations.result_dtype(op)
    return formulas.saturated(operations.within_groups(op, value), dtype).to(dtype)


def _shape(op: Operation) -> tuple[int, ...]:
    offs = None if op.offs is None else op.offs.shape
    return folding.result_shape(op.a.shape, op.b.shape, op.activation, offs)


class _Eager(torch.autograd.Function):
    """Spares eager training the dispatcher, and takes the options that an operator cannot."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        result = operations.run(Operation(*inputs))
        gradients.save(ctx, inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return gradients.backward(multiply, ctx, *grads)


@torch.library.custom_op("streamk::matmul", mutates_args=(), schema=SCHEMA)
def _operator(*inputs: Any) -> torch.Tensor:
    return operations.run(Operation(*inputs))


@_operator.register_fake
def _(*inputs: Any) -> torch.Tensor:
    """Plans are made when the operator runs, so a graph holds for every M."""
    op = Operation(*inputs)
    return op.a.new_empty(_shape(op), dtype=operations.result_dtype(op))


_operator.register_autograd(
    functools.partial(gradients.backward, multiply), setup_context=gradients.save
)
