"""Activations: the named ones, and the user's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

NAMES = ("relu", "gelu", "gelu_tanh", "silu", "swiglu")


@dataclass(frozen=True, eq=False)
class Activation:
    """An elementwise function of FP32 values, given twice.

    `triton_fn` is a `@triton.jit` function of one tensor, for the kernels. It may not create
    tensors (`tl.zeros`, `tl.full`, `tl.arange`); numbers do instead. `torch_fn` serves the CPU and
    the checks. Plans are cached by the object, so make it once.
    """

    triton_fn: Any
    torch_fn: Callable[[Any], Any]

    def __post_init__(self) -> None:
        # Without Triton there is nothing to give, and the CPU needs none.
        if self.triton_fn is not None and len(getattr(self.triton_fn, "arg_names", ())) != 1:
            raise TypeError(
                f"triton_fn must be a @triton.jit function of one tensor, not {self.triton_fn!r}"
            )
        if not callable(self.torch_fn):
            raise TypeError(f"torch_fn must be a function, not {self.torch_fn!r}")


def check_activation(activation: object) -> None:
    if (
        activation is not None
        and not isinstance(activation, Activation)
        and activation not in NAMES
    ):
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(
            f"unknown activation {activation!r}; give an Activation or one of {', '.join(NAMES)}"
        )
