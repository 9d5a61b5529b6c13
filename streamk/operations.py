"""A product as autograd and the dispatcher take it: its tensors first, then its constants."""

from typing import Any, NamedTuple

import torch

from . import direct
from .activations import Activation, check_activation
from .arguments import check_tensor, number, read_multipliers
from .schedulers import Policy, Schedule
from .schedulers.space import Tile
from .torch_dtypes import default_out_dtype

TENSORS = ("a", "b", "scale_a", "scale_b", "bias", "residual", "scale_out")

# Of an Operation, less its schedule. An integer follows the tensors because DTensor caches a
# sharding by the arguments from the first integer on. Exported programs hold calls to it, so it
# grows only at its end, by arguments that have defaults.
SCHEMA = (
    "(Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias, Tensor? residual, "
    "Tensor? scale_out, int? workers, int? splits, int[]? tile, str policy, str reduction, "
    "str? executor, bool fast_accum, str? activation, float alpha, float beta, float? out_factor, "
    "ScalarType? out_dtype, bool batch_invariant=False, Tensor? offs=None) -> Tensor"
)


class Operation(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    scale_out: torch.Tensor | None = None
    workers: int | None = None
    splits: int | None = None
    tile: Tile | None = None
    policy: Policy = "auto"
    reduction: str = "fixup"
    executor: str | None = None
    fast_accum: bool = False
    activation: str | Activation | None = None
    alpha: float = 1.0  # times the scales that were given as numbers
    beta: float = 1.0
    out_factor: float | None = None  # scale_out, if it was given as a number
    out_dtype: torch.dtype | None = None
    batch_invariant: bool = False
    offs: torch.Tensor | None = None  # with a b that is one matrix, it divides K
    schedule: Schedule | None = None


def read_operation(data: tuple[Any, ...], options: tuple[Any, ...]) -> Operation:
    """From `direct.run`'s arguments, less `out`."""
    a, b, scale_a, scale_b, bias, activation, alpha, beta, residual, scale_out, out_dtype, offs = (
        data
    )
    policy, reduction, tile, workers, splits, schedule, executor, fast_accum, invariant = options
    check_tensor("a", a)
    check_tensor("b", b)
    check_activation(activation)
    for name, tensor in ("bias", bias), ("residual", residual):
        if tensor is not None:
            check_tensor(name, tensor)
    alpha, beta, scale_a, scale_b = read_multipliers(alpha, beta, scale_a, scale_b)
    out_factor = None
    if scale_out is not None and not isinstance(scale_out, torch.Tensor):
        out_factor, scale_out = number("scale_out", scale_out, " or a tensor"), None
    tensors = a, b, scale_a, scale_b, bias, residual, scale_out
    planning = workers, splits, tile, policy, reduction, executor, fast_accum
    epilogue = activation, alpha, beta, out_factor, out_dtype
    return Operation(*tensors, *planning, *epilogue, invariant, offs, schedule)


def run(op: Operation, out: torch.Tensor | None = None) -> torch.Tensor:
    scale_out = op.out_factor if op.scale_out is None else op.scale_out
    product = op.a, op.b, op.scale_a, op.scale_b
    epilogue = op.bias, op.activation, op.alpha, op.beta, op.residual, scale_out
    planning = op.policy, op.reduction, op.tile, op.workers, op.splits, op.schedule
    data = *product, *epilogue, op.out_dtype, op.offs, out
    return direct.run(data, (*planning, op.executor, op.fast_accum, op.batch_invariant))


def tensors_of(op: Operation) -> dict[str, Any]:
    """Those that it has, by name."""
    return {name: each for name, each in zip(TENSORS, op, strict=False) if each is not None}


def within_groups(op: Operation, matrix: torch.Tensor) -> torch.Tensor:
    """A matrix like the result, with zeros in any rows past the last group."""
    if op.offs is None or matrix.ndim != 2:
        return matrix
    rows = torch.arange(matrix.shape[0], device=matrix.device)
    return matrix.where(rows[:, None] < op.offs.amax(), 0)


def out_multiplier(op: Operation) -> torch.Tensor | float | None:
    return op.out_factor if op.scale_out is None else op.scale_out.reshape(())


def result_dtype(op: Operation) -> torch.dtype:
    return op.out_dtype or default_out_dtype(op.a.dtype, op.b.dtype)
