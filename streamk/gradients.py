"""The backward pass of `matmul`, whose products are streamk's own.

The forward pass stays fused and keeps only its inputs. So the backward pass of an activation first
multiplies again, to find what the activation was given.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import folding, formulas
from .activations import Activation
from .dtypes import PROMOTION_INTERVAL
from .folding import Shape
from .operations import TENSORS, Operation, out_multiplier, tensors_of, within_groups
from .refusal import refused

Multiply = Callable[[Operation], torch.Tensor]


def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    op = Operation(*inputs)
    tensors = tensors_of(op)
    ctx.shapes = {name: each.shape for name, each in tensors.items()}
    if op.offs is not None:
        ctx.shapes["offs"] = op.offs.shape
    ctx.dtypes = {name: each.dtype for name, each in tensors.items()}
    # A gradient is laid out like its operand, so that a parameter can adopt it without a copy.
    ctx.is_column_major = [_is_column_major(each) for each in (op.a, op.b)]
    ctx.constants = op._replace(offs=None)[len(TENSORS) : len(inputs)]
    for_a, for_b = ctx.needs_input_grad[:2]
    again = op.activation is not None
    unread = {"a": not (for_b or again), "b": not (for_a or again), "bias": not again}
    kept = {
        name: each for name, each in tensors.items() if not unread.get(name, name == "residual")
    }
    ctx.save_for_backward(*map(kept.get, TENSORS), op.offs)


def backward(multiply: Multiply, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """One gradient, or None, for each input that `save` was given."""
    wanted = [name for name, needs in zip(TENSORS, ctx.needs_input_grad, strict=False) if needs]
    found = {}
    for name in wanted:
        if message := _obstacle(name, ctx.dtypes[name], grad.dtype):
            found[name] = refused(grad, ctx.shapes[name], ctx.dtypes[name], message)
    if possible := {name for name in wanted if name not in found}:
        for name, matrix in _of_matrices(multiply, ctx, grad, possible).items():
            found[name] = matrix.to(ctx.dtypes[name]).reshape(ctx.shapes[name])
    return (*map(found.get, TENSORS), *[None] * len(ctx.constants))


def activated(op: Operation, total: torch.Tensor) -> torch.Tensor:
    halves = total.chunk(2, -1) if op.activation == "swiglu" else [total]
    return formulas.activate(op.activation, halves)


def _is_column_major(operand: torch.Tensor) -> bool:
    return operand.ndim > 1 and operand.stride(-1) != 1 and operand.stride(-2) == 1


def _obstacle(name: str, dtype: torch.dtype, result: torch.dtype) -> str | None:
    if result.itemsize == 1:
        return "streamk.matmul cannot be differentiated when its result is FP8"
    if dtype.itemsize == 1:
        return f"streamk.matmul cannot be differentiated with respect to {name}, which is FP8"
    if name.startswith("scale"):
        return f"streamk.matmul cannot be differentiated with respect to {name}; detach it"
    return None


def _of_matrices(
    multiply: Multiply, ctx: Any, grad: torch.Tensor, wanted: set[str]
) -> dict[str, torch.Tensor]:
    *tensors, offs = ctx.saved_tensors
    op = Operation(*tensors, *ctx.constants)._replace(offs=offs)
    shapes = folding.matrix_shapes(ctx.shapes, op.activation)
    op = op._replace(**{name: each.reshape(shapes[name]) for name, each in tensors_of(op).items()})
    # The tile, the policy and the schedule were chosen for the forward shape.
    op = op._replace(tile=None, policy="auto", splits=None, schedule=None)
    found = {}

    grad = grad.reshape(shapes["out"])
    if "residual" in wanted or ("bias" in wanted and op.activation is None):
        grad = within_groups(op, grad)
    if (scale_out := out_multiplier(op)) is not None:
        grad = grad.float() * scale_out
    if "residual" in wanted:
        found["residual"] = _times(grad, op.beta, ctx.dtypes["residual"])
    op = op._replace(scale_out=None, out_factor=None)
    if op.activation is not None and wanted != {"residual"}:
        grad = _before_activation(multiply, op, grad)
        grad = within_groups(op, grad) if "bias" in wanted else grad
    if "bias" in wanted:
        found["bias"] = _of_bias(multiply, op, grad, shapes["bias"], ctx.dtypes["bias"])

    op = op._replace(bias=None, activation=None)
    if operands := sorted(wanted & {"a", "b"}):
        dtype = ctx.dtypes[operands[0]]
        if dtype == torch.float16 and grad.dtype != dtype and op.alpha != 1:
            # It may lie within FP16's range only once alpha has scaled it.
            grad, op = grad * op.alpha, op._replace(alpha=1.0)
        grad = grad.to(dtype)
    if "a" in operands:
        found["a"] = _of_left(multiply, op, grad, shapes["a"], ctx.is_column_major[0])
    if "b" in operands:
        # It sums over the rows, so it cannot be the same in any batch.
        op = _transposed(op)._replace(batch_invariant=False)
        shape = *shapes["b"][:-2], shapes["b"][-1], shapes["b"][-2]
        found["b"] = _of_left(multiply, op, grad.mT, shape, not ctx.is_column_major[1]).mT
    return found


def _of_bias(
    multiply: Multiply, op: Operation, grad: torch.Tensor, shape: Shape, dtype: torch.dtype
) -> torch.Tensor:
    dtype = torch.promote_types(grad.dtype, dtype)
    if op.offs is None or len(shape) < 3:
        return grad.sum(-2, keepdim=True, dtype=dtype).sum_to_size(shape[-grad.ndim :])
    ones = grad.new_ones(1, len(grad))
    by_group = Operation(ones, grad, executor=_dividing_k(op), out_dtype=dtype, offs=op.offs)
    return multiply(by_group).sum_to_size(shape)


def _times(grad: torch.Tensor, beta: float, dtype: torch.dtype) -> torch.Tensor:
    if beta == 0:
        return torch.zeros_like(grad)
    return grad if beta == 1 else grad.to(torch.promote_types(grad.dtype, dtype)) * beta


def _before_activation(multiply: Multiply, op: Operation, grad: torch.Tensor) -> torch.Tensor:
    higher_order = torch.is_grad_enabled()
    total = multiply(op._replace(activation=None, out_dtype=torch.float32))
    with torch.enable_grad():
        total = total if total.requires_grad else total.detach().requires_grad_()
        value = activated(op, total)
        if (
            isinstance(op.activation, Activation)
            and activated(op, total.detach()[:1]).requires_grad
        ):
            raise NotImplementedError(
                "streamk.matmul cannot be differentiated with respect to a tensor that an "
                "Activation's torch_fn holds; detach it"
            )
    if not value.requires_grad:
        raise NotImplementedError(
            "streamk.matmul cannot be differentiated through this Activation: "
            "autograd does not follow its torch_fn"
        )
    return torch.autograd.grad(value, total, grad.float(), create_graph=higher_order)[0]


def _of_left(
    multiply: Multiply, op: Operation, grad: torch.Tensor, shape: Shape, column_major: bool
) -> torch.Tensor:
    """The gradient of a: grad @ (b x scale_b).T, times a's own scales. It does not read a."""
    b, scale_b = op.b, op.scale_b
    if scale_b is not None and scale_b.numel() != 1:
        # This product sums along N, where the kernels cannot follow every kind of scale.
        b, scale_b = _dequantized(op, scale_b, grad.dtype), None
    is_shared = op.offs is None and tuple(shape[:-2]) != tuple(grad.shape[:-2])
    dtype = grad.dtype if op.scale_a is None and not is_shared else torch.float32
    product = op._replace(a=grad, b=b.mT, scale_a=None, scale_b=scale_b, out_dtype=dtype)
    if op.offs is not None and grad.ndim != b.ndim:
        column_major = grad.ndim == 3  # The groups' matrices must be the right operand.
    elif op.offs is not None:
        product = product._replace(executor=_dividing_k(op))
    elif op.batch_invariant:
        column_major = False  # Transposed, its cuts would follow M.
    result = multiply(_transposed(product)).mT if column_major else multiply(product)
    if op.scale_a is not None:
        result = _scaled(result, op.scale_a)
        result = within_groups(op, result) if b.ndim == 3 else result
    return result.sum_to_size(shape)


def _dividing_k(op: Operation) -> str | None:
    """The executor of a product whose groups divide K, not all of which Hopper's kernel takes."""
    return None if op.executor == "hopper" else op.executor


def _dequantized(op: Operation, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """b times its scales. Experts go one by one, since all of them in FP32 may not fit."""
    if op.offs is None or op.b.ndim == 2:
        return _scaled(op.b, scales).to(dtype)
    pairs = zip(op.b, scales.expand(len(op.b), *scales.shape[-2:]), strict=True)
    return torch.stack([_scaled(*pair).to(dtype) for pair in pairs])


def _transposed(op: Operation) -> Operation:
    a, b, scale_a, scale_b = (
        each.mT if each is not None and each.ndim > 1 else each for each in op[:4]
    )
    return op._replace(a=b, b=a, scale_a=scale_b, scale_b=scale_a)  # type: ignore[arg-type]


def _scaled(matrix: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if scales.numel() == 1:
        return matrix.float() * scales.reshape(())
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, length := matrix.shape[axis]):
            scales = scales.repeat_interleave(PROMOTION_INTERVAL, axis).narrow(axis, 0, length)
    return matrix.float() * scales
