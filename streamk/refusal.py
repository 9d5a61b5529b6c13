"""A gradient that cannot be computed, and raises when it is asked for.

torch.compile traces a backward pass along with the forward one, whether or not it will run. As an
operator, the refusal waits for the backward pass itself.
"""

from collections.abc import Sequence

import torch


@torch.library.custom_op("streamk::refuse", mutates_args=())
def _refuse(grad: torch.Tensor, message: str) -> torch.Tensor:
    raise NotImplementedError(message)


@_refuse.register_fake
def _(grad: torch.Tensor, message: str) -> torch.Tensor:
    return grad.new_empty((), dtype=torch.float32)


def refused(
    grad: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, message: str
) -> torch.Tensor:
    """Stands for an input's gradient. It depends on `grad`, so no compiler can run it sooner."""
    return _refuse(grad.detach(), message).to(dtype).expand(shape)
