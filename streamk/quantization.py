"""`quantize`: a matrix as FP8 values and FP32 scales."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import devices, dtypes, formulas, resident, routes
from .arguments import NotInMemoryError, Signature, check_tensor, signature
from .checks import checked_matrix
from .problem import Matrix
from .refusal import refused
from .schedulers.space import MAX_DIMENSION, ceil_div, whole_number

Block = tuple[int, int] | None

_HUGE = 1024


def quantize(
    x: torch.Tensor, dtype: torch.dtype = torch.float8_e4m3fn, block: Block = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """(q, scale), such that x is about q times its block's scale.

    Args:
        x: an FP16, BF16 or FP32 matrix, with any strides. It may have leading dimensions, if no
            block would span two of its matrices.
        dtype: an FP8 format.
        block: the (rows, columns) that share a scale, where -1 spans the dimension; or None, for
            one scale.

    A block's largest finite magnitude becomes the format's largest value. A block of zeros has
    scale 1. NaN and infinity become NaN, and leave the rest of their block as it would have been.
    A backward pass through the results raises.
    """
    sides = block if block is not None else (-1, -1)
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"block must be None or (rows, columns), not {block!r}")
    if not isinstance(x, torch.Tensor) or x.ndim != 2:
        return _of_stack(x, dtype, block)
    results = None
    if routes.is_direct((x,)):
        try:
            results = _quantize(x, sides[0], sides[1], dtype)
        except NotInMemoryError:
            results = None
    q, scale = results or _through_torch(x, sides[0], sides[1], dtype)
    return q, scale if block else scale.view(())


def _of_stack(
    x: torch.Tensor, dtype: torch.dtype, block: Block
) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have 2 dimensions or more, not shape {tuple(x.shape)}")
    *leading, m, k = x.shape
    rows = 1 if block is None else _checked_sides(*block)[0]
    if rows < 0 or (rows > 1 and m % rows):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, and a block of {block} would span its matrices: "
            f"the block's rows must divide {m}"
        )
    q, scale = quantize(x.reshape(math.prod(leading) * m, k), dtype, block)
    return q.view(x.shape), scale.view(*leading, m // rows, scale.shape[1]) if block else scale


class _Prepared(NamedTuple):
    q: Matrix
    scales: Matrix
    run: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def _quantize(
    x: torch.Tensor, rows: int, columns: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    tensor = signature("x", x)
    try:
        prepared = _prepare_once(tensor, dtype, rows, columns)
    except TypeError:
        prepared = None
    # What cannot be hashed is wrong, and the checks will name it.
    q, scales, run = prepared or _prepare(tensor, dtype, rows, columns)
    values, scale = _allocate(x, q, scales, dtype)
    run(x, values, scale)
    return values, scale


def _allocate(
    x: torch.Tensor, q: Matrix, scales: Matrix, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    values = x.new_empty_strided(q.shape, q.strides, dtype=dtype)
    return values, x.new_empty_strided(scales.shape, scales.strides, dtype=torch.float32)


def _checked_sides(*sides: int) -> tuple[int, ...]:
    if 0 in [whole_number("each side of block", side, -1, MAX_DIMENSION) for side in sides]:
        raise ValueError(f"each side of block must be positive or -1, not {sides}")
    return sides


def _layouts(
    shape: tuple[int, int], axis: int, dtype: torch.dtype, sides: tuple[int, ...]
) -> tuple[tuple[int, ...], Matrix, Matrix]:
    """The block as the kernel takes it, q and the scales. The shape may be symbolic."""
    element = dtypes.from_torch("dtype", dtype, dtypes.EIGHT_BIT)
    # 0 spans the dimension. So does a huge side, which would otherwise launch idle programs.
    pairs = zip(_checked_sides(*sides), shape, strict=True)
    block = tuple(
        0 if side < 0 or (side >= _HUGE and side >= n) else int(side) for side, n in pairs
    )
    down, across = (ceil_div(n, size) if size else 1 for n, size in zip(shape, block, strict=True))
    # q is laid out like x. The scales run along the shorter side of a block, which is how a GEMM
    # reads them, and what torch._scaled_mm asks for.
    is_line = 0 not in block and block[0] != block[1]
    scales = _dense(dtypes.FP32, (down, across), int(block[1] < block[0]) if is_line else axis)
    return block, _dense(element, shape, axis), scales


def _prepare(tensor: Signature, dtype: torch.dtype, *sides: int) -> _Prepared:
    x = checked_matrix("x", tensor, dtypes.WIDE)
    axis = x.inner_axis
    block, q, scales = _layouts(x.shape, axis, dtype, sides)
    if tensor[3].type == "meta":
        return _Prepared(q, scales, lambda *tensors: None)
    gpu = devices.gpu_of(tensor[3])
    if gpu is None or not x.nbytes:
        return _Prepared(q, scales, functools.partial(_in_torch, block))
    from .kernels.quantizer import Quantizer  # Triton is needed only here.

    if axis:
        quantizer = Quantizer(x, q, scales, block, gpu, tensor[3])
    else:
        quantizer = Quantizer(
            x.transposed, q.transposed, scales.transposed, block[::-1], gpu, tensor[3]
        )
    return _Prepared(q, scales, functools.partial(_launch, quantizer, tensor[3].index))


_prepare_once = functools.lru_cache(maxsize=1024, typed=True)(_prepare)


def _dense(dtype: dtypes.Dtype, shape: tuple[int, int], axis: int) -> Matrix:
    return Matrix(dtype, shape, (shape[1], 1) if axis else (1, shape[0]))


def _launch(quantizer: Callable[..., None], device: int, *tensors: torch.Tensor) -> None:
    if resident.current_device() == device:
        quantizer(*tensors, resident.current_stream(device))
    else:
        with torch.cuda.device(device):
            quantizer(*tensors, resident.current_stream(device))


@torch.no_grad()
def _in_torch(
    block: tuple[int, ...], x: torch.Tensor, q: torch.Tensor, scales: torch.Tensor
) -> None:
    """The kernel's arithmetic, to the bit."""
    values = x.float()
    values = values.where(values.isfinite(), torch.nan)
    block_row, block_column = (
        torch.arange(length, device=x.device) // (size or length or 1)
        for length, size in zip(x.shape, block, strict=True)
    )
    index = block_row[:, None] * scales.shape[1] + block_column
    peaks = scales.new_zeros(scales.numel())
    peaks.scatter_reduce_(0, index.ravel(), values.abs().nan_to_num(0).ravel(), "amax")
    scale = (peaks / torch.finfo(q.dtype).max).clamp(min=torch.finfo(torch.float32).smallest_normal)
    scale = scale.where(peaks > 0, 1)
    scales.copy_(scale.view(scales.shape))
    q.copy_(formulas.saturated(values * scale.reciprocal()[index], q.dtype))


def _through_torch(
    x: torch.Tensor, rows: int, columns: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    routes.check_transforms("quantize", (x,))
    if not routes.needs_dispatcher((x,)) and not routes.needs_gradient((x,)):
        return _quantize(x, rows, columns, dtype)
    routes.register_sharding_if_needed(x)
    return torch.ops.streamk.quantize.default(x, *_checked_sides(rows, columns), dtype)


_operator = torch.library.custom_op(
    "streamk::quantize",
    _quantize,
    mutates_args=(),
    schema="(Tensor x, int rows, int columns, ScalarType dtype) -> (Tensor, Tensor)",
)


@_operator.register_fake
def _(
    x: torch.Tensor, rows: int, columns: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    # A symbolic size is taken to be above 1. Where it is 1 after all, its stride does not matter.
    m, k = (size if isinstance(size, int) else 2 for size in x.shape)
    axis = checked_matrix("x", (x.dtype, torch.Size((m, k)), x.stride(), x.device, True)).inner_axis
    _, q, scales = _layouts((x.shape[0], x.shape[1]), axis, dtype, (rows, columns))
    return _allocate(x, q, scales, dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


def _backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    message = "streamk.quantize cannot be differentiated; detach x, or use torch.no_grad()"
    of_q, of_scale = (refused(grad, ctx.shape, ctx.dtype, message) for grad in grads)
    return of_q + of_scale, None, None, None


_operator.register_autograd(_backward, setup_context=_save)
