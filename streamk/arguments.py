"""The checks on a call's tensors, which all come before any launch."""

import numbers
from typing import Any, NamedTuple

import torch

from . import dtypes, folding
from .activations import Activation, check_activation
from .aliasing import may_overlap_itself, overlaps_itself
from .dtypes import PROMOTION_INTERVAL, Dtype
from .inputs import Inputs
from .problem import ALIGNMENT, Matrix, Problem, Scale
from .schedulers.space import MAX_DIMENSION, ceil_div

# All that a plan depends on in a tensor: dtype, shape, strides, device, and whether it is aligned.
Signature = tuple[torch.dtype, torch.Size, tuple[int, ...], torch.device, bool]
Multiplier = float | torch.Tensor | None

_ORDINARY = frozenset((torch.Tensor, torch.nn.Parameter))
_carveout = torch._C._get_sm_carveout_experimental
_is_deterministic = torch._C._get_deterministic_algorithms


class NotInMemoryError(TypeError):
    """A kernel cannot read the tensor, though torch's dispatcher may find one in it that it can."""


class Call(NamedTuple):
    """All that a plan depends on in the data of a call. It is quick to make and to hash."""

    a: Signature
    b: Signature
    out: Signature | None
    scale_a: Signature | None
    scale_b: Signature | None
    bias: Signature | None
    residual: Signature | None
    scale_out: Signature | type | None
    activation: str | Activation | None
    out_dtype: torch.dtype | None
    ignores_residual: bool
    tf32: bool
    deterministic: bool
    carveout: int | None  # the SMs that torch keeps free of matmuls

    @property
    def tensors(self) -> dict[str, Signature]:
        named = zip(self._fields[: self._fields.index("activation")], self, strict=False)
        return {name: each for name, each in named if isinstance(each, tuple)}


def read_call(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: Multiplier = None,
    scale_b: Multiplier = None,
    bias: torch.Tensor | None = None,
    activation: str | Activation | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    residual: torch.Tensor | None = None,
    scale_out: Multiplier = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> tuple[tuple[Any, ...], Inputs]:
    """The fields of a `Call`, and the data that changes from one such call to the next."""
    if not (scale_a is scale_b is None and type(alpha) is type(beta) is float):
        alpha, beta, scale_a, scale_b = read_multipliers(alpha, beta, scale_a, scale_b)
    out_scale: Signature | type | None = None
    if scale_out is not None and isinstance(scale_out, torch.Tensor):
        out_scale = signature("scale_out", scale_out)
    elif scale_out is not None:
        out_scale, scale_out = float, number("scale_out", scale_out, " or a tensor")
    left = signature("a", a)
    call = (
        left,
        signature("b", b),
        None if out is None else signature("out", out),
        None if scale_a is None else signature("scale_a", scale_a),
        None if scale_b is None else signature("scale_b", scale_b),
        None if bias is None else signature("bias", bias),
        None if residual is None else signature("residual", residual),
        out_scale,
        activation,
        out_dtype,
        beta == 0,
        left[0] is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        _is_deterministic(),
        _carveout(),
    )
    # As in BLAS, beta = 0 hides even a NaN in the residual.
    kept = residual if beta else None
    # A named tuple's own constructor takes twice as long.
    fields = a, b, alpha, scale_a, scale_b, bias, beta, kept, scale_out
    return call, tuple.__new__(Inputs, fields)


def read_multipliers(
    alpha: float, beta: float, scale_a: Multiplier, scale_b: Multiplier
) -> tuple[float, float, torch.Tensor | None, torch.Tensor | None]:
    """The same four, with the scales that are numbers moved into alpha."""
    alpha = alpha if type(alpha) is float else number("alpha", alpha)
    beta = beta if type(beta) is float else number("beta", beta)
    if scale_a is not None and not isinstance(scale_a, torch.Tensor):
        alpha, scale_a = alpha * number("scale_a", scale_a, " or a tensor"), None
    if scale_b is not None and not isinstance(scale_b, torch.Tensor):
        alpha, scale_b = alpha * number("scale_b", scale_b, " or a tensor"), None
    return alpha, beta, scale_a, scale_b


def number(name: str, value: object, alternative: str = "") -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number{alternative}, not {type(value).__name__}")
    return float(value)


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")


def is_wrapper(tensor: object) -> bool:
    """Whether it is a tensor that runs operators in its own way, as DTensor and FakeTensor do."""
    if type(tensor) in _ORDINARY or not isinstance(tensor, torch.Tensor):
        return False
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def signature(name: str, tensor: torch.Tensor) -> Signature:
    if type(tensor) not in _ORDINARY:
        check_tensor(name, tensor)
        if is_wrapper(tensor):
            raise _holds_nothing(name, tensor)
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError as error:
        message = f"{name} must be a dense tensor, with storage and strides"
        raise NotInMemoryError(message) from error
    if tensor.is_neg() or not (address or tensor.is_meta or tensor.numel() == 0):
        raise _holds_nothing(name, tensor)
    return tensor.dtype, tensor.shape, strides, tensor.device, address % ALIGNMENT == 0


def folded(call: Call) -> tuple[Call, set[str]]:
    """The call once its tensors are reshaped to matrices, and those of them that this copies."""
    tensors = call.tensors
    shapes = {name: each[1] for name, each in tensors.items()}
    wanted = folding.matrix_shapes(shapes, call.activation)
    matrices: dict[str, Any] = {}
    copied = set()
    for name, (dtype, shape, strides, device, aligned) in tensors.items():
        if shape == wanted[name]:
            continue
        layout = torch.empty_strided(shape, strides, device="meta")
        try:
            layout = layout.view(wanted[name])
        except RuntimeError:
            if name == "out" and may_overlap_itself(shape, strides):
                raise _overlapping(strides) from None
            layout, aligned = layout.new_empty(wanted[name]), True
            copied.add(name)
        matrices[name] = dtype, layout.shape, layout.stride(), device, aligned
    return call._replace(**matrices), copied


def reshaped(inputs: Inputs, call: Call) -> Inputs:
    """The inputs in the shapes of a folded call."""
    changed: dict[str, Any] = {
        name: tensor.reshape(each[1])
        for name, each in call.tensors.items()
        if (tensor := getattr(inputs, name, None)) is not None and tensor.shape != each[1]
    }
    return inputs._replace(**changed)


def default_out_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a.itemsize > 1 else b if b.itemsize > 1 else torch.bfloat16


def checked_problem(call: Call) -> Problem:
    """Of a folded call."""
    a, b = checked_matrix("a", call.a), checked_matrix("b", call.b)
    (m, k), n = a.shape, b.shape[1]
    shape = m, folding.result_shape(a.shape, b.shape, call.activation)[1]
    wide = {each.dtype for each in (a, b) if not each.dtype.is_fp8}
    if len(wide) > 1 or (dtypes.FP32 in wide and a.dtype != b.dtype):
        raise TypeError(
            f"a and b must have one dtype, or be FP8 beside FP8, FP16 or BF16, "
            f"not {call.a[0]} and {call.b[0]}"
        )
    for name, tensor in call.tensors.items():
        _check_device(name, tensor, call.a[3])
    check_activation(call.activation)
    residual = call.residual and _shaped("residual", call.residual, shape, dtypes.WIDE)
    if isinstance(call.scale_out, tuple):
        _scale("scale_out", call.scale_out, {})
    return Problem(
        a,
        b,
        _out(call, shape),
        call.scale_a and _operand_scale("scale_a", call.scale_a, m, k),
        call.scale_b and _operand_scale("scale_b", call.scale_b, n, k),
        call.bias and _bias(call.bias, n),
        call.activation,
        None if call.ignores_residual else residual,
        Scale if isinstance(call.scale_out, tuple) else call.scale_out,
        call.tf32,
    )


def checked_matrix(name: str, tensor: Signature, allowed: tuple[Dtype, ...] = dtypes.ALL) -> Matrix:
    dtype, shape, strides, _, aligned = tensor
    if len(shape) != 2:
        raise ValueError(f"{name} must have 2 dimensions, not shape {tuple(shape)}")
    if max(shape) > MAX_DIMENSION:
        raise ValueError(f"{name}'s shape {tuple(shape)} is past the limit of {MAX_DIMENSION:,}")
    element = dtypes.from_torch(f"{name}'s dtype", dtype, allowed)
    return Matrix(element, (shape[0], shape[1]), (strides[0], strides[1]), aligned)


def _holds_nothing(name: str, tensor: torch.Tensor) -> NotInMemoryError:
    kind = type(tensor).__name__
    return NotInMemoryError(f"{name}, a {kind}, does not hold its values in memory")


def _overlapping(strides: tuple[int, ...]) -> ValueError:
    return ValueError(f"out's elements overlap each other: its strides are {strides}")


def _check_device(name: str, tensor: Signature, device: torch.device) -> None:
    if tensor[3] != device:
        raise ValueError(f"tensors must be on one device: a is on {device}, {name} on {tensor[3]}")


def _shaped(
    name: str, tensor: Signature, shape: tuple[int, int], allowed: tuple[Dtype, ...]
) -> Matrix:
    folding.check_shape(name, tensor[1], shape)
    return checked_matrix(name, tensor, allowed)


def _out(call: Call, shape: tuple[int, int]) -> Matrix:
    dtype = dtypes.from_torch("the result's dtype", default_out_dtype(call.a[0], call.b[0]))
    if call.out_dtype is not None:
        dtype = dtypes.from_torch("out_dtype", call.out_dtype)
    if call.out is None:
        return Matrix(dtype, shape, (shape[1], 1))
    if call.out_dtype not in (None, call.out[0]):
        raise TypeError(f"out is {call.out[0]}, but out_dtype is {call.out_dtype}")
    out = _shaped("out", call.out, shape, dtypes.ALL)
    if overlaps_itself(out):
        raise _overlapping(out.strides)
    return out


def _bias(bias: Signature, n: int) -> Matrix:
    dtype, shape, strides, _, _ = bias
    if shape not in ((n,), (1, n)):
        raise ValueError(f"bias must have shape ({n},) or (1, {n}), not {tuple(shape)}")
    return Matrix(dtypes.from_torch("bias's dtype", dtype, dtypes.WIDE), (1, n), (0, strides[-1]))


def _operand_scale(name: str, tensor: Signature, lines: int, k: int) -> Scale:
    """Scales are laid out like their operand, so B's are read back to front."""
    order = 1 if name == "scale_a" else -1
    line = "row" if name == "scale_a" else "column"
    groups, blocks = ceil_div(lines, PROMOTION_INTERVAL), ceil_div(k, PROMOTION_INTERVAL)
    kinds = {
        f"for each {line}": ((lines, 1)[::order], 1, False),
        f"for each 128 of K in a {line}": ((lines, blocks)[::order], 1, True),
        "for each block of 128 x 128": ((groups, blocks)[::order], PROMOTION_INTERVAL, True),
    }
    kind = _scale(name, tensor, {label: shape for label, (shape, _, _) in kinds.items()})
    if kind is None:
        return Scale(0, False, (0, 0))
    across, along = tensor[2][::order]
    return Scale(*kinds[kind][1:], (across, along))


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
