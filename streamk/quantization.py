"""`quantize`: a matrix as FP8 values and FP32 scales."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import devices, dtypes, formulas, resident
from .arguments import Signature, checked_matrix, signature
from .problem import Matrix
from .schedulers.space import MAX_DIMENSION, ceil_div, whole_number

Block = tuple[int, int] | None

_HUGE = 1024


def quantize(
    x: torch.Tensor, dtype: torch.dtype = torch.float8_e4m3fn, block: Block = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """(q, scale), such that x is about q times its block's scale.

    Args:
        x: an FP16, BF16 or FP32 matrix, with any strides. No gradient flows back to it.
        dtype: an FP8 format.
        block: the (rows, columns) that share a scale, where -1 spans the dimension; or None, for
            one scale.

    A block's largest finite magnitude becomes the format's largest value. A block of zeros has
    scale 1. NaN and infinity become NaN, and leave the rest of their block as it would have been.
    """
    run = torch.compiler.disable(_quantize) if torch.compiler.is_compiling() else _quantize
    return run(x, dtype, block)


class _Prepared(NamedTuple):
    q: Matrix
    scales: Matrix
    run: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def _quantize(x: torch.Tensor, dtype: torch.dtype, block: Any) -> tuple[torch.Tensor, torch.Tensor]:
    sides = block if block is not None else (-1, -1)
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"block must be None or (rows, columns), not {block!r}")
    try:
        prepared = _prepare_once(signature("x", x), dtype, *sides)
    except TypeError:
        prepared = None
    # What cannot be hashed is wrong, and the checks will name it.
    q, scales, run = prepared or _prepare(signature("x", x), dtype, *sides)
    values = x.new_empty_strided(q.shape, q.strides, dtype=dtype)
    scale = x.new_empty_strided(scales.shape, scales.strides, dtype=torch.float32)
    run(x, values, scale)
    return values, scale if block else scale.view(())


def _prepare(tensor: Signature, dtype: torch.dtype, *sides: int) -> _Prepared:
    x = checked_matrix("x", tensor, dtypes.WIDE)
    element = dtypes.from_torch("dtype", dtype, dtypes.OCP + dtypes.FNUZ)
    if 0 in [whole_number("each side of block", side, -1, MAX_DIMENSION) for side in sides]:
        raise ValueError(f"each side of block must be positive or -1, not {sides}")
    # 0 spans the dimension. So does a huge side, which would otherwise launch idle programs.
    pairs = zip(sides, x.shape, strict=True)
    block = tuple(0 if side < 0 or side >= max(n, _HUGE) else int(side) for side, n in pairs)
    down, across = (
        ceil_div(n, size) if size else 1 for n, size in zip(x.shape, block, strict=True)
    )
    # q is laid out like x. The scales run along the shorter side of a block, which is how a GEMM
    # reads them, and what torch._scaled_mm asks for.
    axis = x.inner_axis
    q = _dense(element, x.shape, axis)
    is_line = 0 not in block and block[0] != block[1]
    scales = _dense(dtypes.FP32, (down, across), int(block[1] < block[0]) if is_line else axis)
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
