"""Read a call's arguments: into what its plan depends on, and the data that changes."""

import numbers
from typing import Any, NamedTuple

import torch

from .activations import Activation
from .inputs import Inputs
from .problem import ALIGNMENT

# All that a plan depends on in a tensor: dtype, shape, strides, device, and whether it is aligned.
Signature = tuple[torch.dtype, torch.Size, tuple[int, ...], torch.device, bool]
Multiplier = float | torch.Tensor | None
# Of torch's: TF32, deterministic mode, and the SMs that it keeps free of matmuls.
Settings = tuple[bool, bool, int | None]

ORDINARY = frozenset((torch.Tensor, torch.nn.Parameter))
_FP32 = torch.float32
_carveout = torch._C._get_sm_carveout_experimental
_precision = torch._C._get_fp32_precision_getter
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
    offs: Signature | None
    scale_out: Signature | type | None
    activation: str | Activation | None
    out_dtype: torch.dtype | None
    ignores_residual: bool
    settings: Settings
    batch: tuple[int, ...] = ()  # once folded: the leading dimensions that became one
    groups_rows: bool = False  # once folded: whether offs divides the rows, and not K
    copied: tuple[str, ...] = ()  # once folded: the tensors that cannot be viewed so

    @property
    def tensors(self) -> dict[str, Signature]:
        named: Any = zip(self._fields[: self._fields.index("activation")], self, strict=False)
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
    offs: torch.Tensor | None = None,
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
        None if offs is None else signature("offs", offs),
        out_scale,
        activation,
        out_dtype,
        beta == 0,
        read_settings(left[0]),
    )
    # As in BLAS, beta = 0 hides even a NaN in the residual.
    kept = residual if beta else None
    # A named tuple's own constructor takes twice as long.
    fields = a, b, alpha, scale_a, scale_b, bias, beta, kept, scale_out, offs
    return call, tuple.__new__(Inputs, fields)


def read_settings(dtype: torch.dtype) -> Settings:
    """Those that bear on a call whose a has this dtype."""
    tf32 = dtype is _FP32 and _precision("cuda", "matmul") == "tf32"
    return tf32, _is_deterministic(), _carveout()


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
    if type(tensor) in ORDINARY or not isinstance(tensor, torch.Tensor):
        return False
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def signature(name: str, tensor: torch.Tensor) -> Signature:
    if type(tensor) not in ORDINARY:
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


def _holds_nothing(name: str, tensor: torch.Tensor) -> NotInMemoryError:
    kind = type(tensor).__name__
    return NotInMemoryError(f"{name}, a {kind}, does not hold its values in memory")
