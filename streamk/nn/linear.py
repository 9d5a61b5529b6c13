"""`Linear`: torch's layer on streamk's kernels, as it is or with an FP8 weight."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import dtypes, routes
from ..calls import matmul
from ..folding import check_shape
from ..options import Options
from ..quantization import Block, quantize
from . import weights
from .weights import ROWS, STRIPS, Quantized


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with its parameters and `state_dict`, multiplied by `streamk.matmul`.

    With an FP8 `dtype` the layer is for inference. `weight` then holds FP8 values, which the buffer
    `weight_scale` multiplies, and casting the module changes neither.

    Args:
        block: the (rows, columns) of an FP8 weight that share a scale: (1, -1), (1, 128),
            (128, 128), or None for one scale.
        activations: quantise the input too, at every call, and multiply in FP8.
        options: those of `matmul` that shape its plan, such as `policy` and `fast_accum`.
    """

    weight_scale: torch.Tensor | None
    block: Block
    activations: bool
    options: dict[str, Any]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        block: Block = ROWS,
        activations: bool = False,
        **options: Any,
    ) -> None:
        fp8 = dtype if isinstance(dtype, torch.dtype) and dtype.itemsize == 1 else None
        block = checked_settings(fp8, block, activations, options)
        super().__init__(in_features, out_features, bias, device, None if fp8 else dtype)
        quantized = weights.from_wide(self.weight, fp8, block) if fp8 else None
        self._adopt(quantized, activations, options)

    @classmethod
    def from_quantized(
        cls,
        weight: torch.Tensor,
        scale: torch.Tensor | float,
        bias: torch.Tensor | None = None,
        *,
        activations: bool = False,
        **options: Any,
    ) -> "Linear":
        """A layer around an FP8 checkpoint's tensors, which are not quantised again.

        Args:
            weight: (N, K), in FP8. It is copied only if its rows are not aligned and contiguous.
            scale: multiplies the weight, as DeepSeek's `weight_scale_inv` does. A number, one
                element, (N,), (N, 1), (N, K/128) or (N/128, K/128).
            bias: (N,).
        """
        quantized = weights.from_stored(weight, scale)
        checked_settings(weight.dtype, quantized.block, activations, options)
        n, k = weight.shape
        layer = cls(k, n, bias=False, device="meta")
        if bias is not None:
            weights.check_beside("bias", bias, weight)
            check_shape("bias", bias.shape, (n,))
            dtypes.from_torch("bias's dtype", bias.dtype, dtypes.WIDE)
            layer.bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        layer._adopt(quantized, activations, options)
        return layer

    def _adopt(
        self, quantized: Quantized | None, activations: bool, options: dict[str, Any]
    ) -> None:
        """Add what torch's layer lacks. Everything has been checked, so this cannot fail."""
        self.register_buffer("weight_scale", quantized.scale if quantized else None)
        self.block = quantized.block if quantized else None
        self.activations = activations and quantized is not None
        self.options = dict(options)
        if quantized:
            self.weight = quantized.weight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias, scale = self._tensors()
        if scale is None and not self.options and weight.dtype.itemsize > 1:
            return matmul(input, weight.t(), bias=bias)  # the common call, spared a dict
        a, b, options = self._arguments(input, weight, bias, scale)
        return matmul(a, b, **options)

    def matmul_arguments(
        self, x: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        """The a, b and options that the layer gives `matmul` for an input, or that `plan` takes."""
        return self._arguments(x, *self._tensors())

    def _tensors(self) -> tuple[Any, Any, Any]:
        """The weight, bias and scale, without the microsecond that `__getattr__` takes for each.

        Parametrisations, pruning and FSDP move a tensor out of these tables, to an attribute.
        """
        parameters, buffers = self._parameters, self._buffers
        if "weight" in parameters and "bias" in parameters and "weight_scale" in buffers:
            return parameters["weight"], parameters["bias"], buffers["weight_scale"]
        return self.weight, self.bias, self.weight_scale

    def _arguments(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        scale: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        options = {**self.options, "bias": bias}
        if (scale is not None) != (weight.dtype.itemsize == 1):
            raise TypeError(
                f"the layer's weight has been replaced by one in {weight.dtype}, "
                "but only an FP8 weight has a weight_scale, and it must have one"
            )
        if scale is None:
            return x, weight.t(), options
        if x.dtype not in routes.WIDE_DTYPES:
            raise TypeError(f"an FP8 layer takes FP16, BF16 or FP32 input, not {x.dtype}")
        dtype = routes.autocast_dtype(x) or x.dtype
        options["scale_b"], options["out_dtype"] = scale.t(), dtype
        if self.activations:
            block = ROWS if self.block in (None, ROWS) else STRIPS
            q, scale_a = quantize(x if x.ndim > 1 else x[None], weight.dtype, block)
            x, options["scale_a"] = (q, scale_a) if x.ndim > 1 else (q[0], scale_a[0])
        elif dtype == torch.float32:
            x = x.bfloat16()  # Tensor cores take nothing wider beside FP8.
        return x, weight.t(), options

    def reset_parameters(self) -> None:
        scale = getattr(self, "weight_scale", None)  # torch's constructor calls this first
        if scale is None:
            super().reset_parameters()
            return
        fresh = torch.nn.Linear(self.in_features, self.out_features, device=scale.device)
        quantized = weights.from_wide(fresh.weight, self.weight.dtype, self.block)
        with torch.no_grad():
            self.weight.copy_(quantized.weight)
            scale.copy_(quantized.scale)
            if self.bias is not None:
                self.bias.copy_(fresh.bias)

    def extra_repr(self) -> str:
        settings = self.options
        if self.weight_scale is not None:
            fp8 = {"dtype": self.weight.dtype, "block": self.block, "activations": self.activations}
            settings = fp8 | settings
        return super().extra_repr() + "".join(f", {k}={v!r}" for k, v in settings.items())

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Linear":
        """`to`, `half` and their kin move an FP8 weight and its scales, but never cast them."""
        if self.weight_scale is None:
            return super()._apply(fn, recurse)
        weight, scale = self.weight, self.weight_scale

        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            if tensor is not weight and tensor is not scale:
                return fn(tensor)
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        super()._apply(keeping_dtype, recurse)
        self._lay_out()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """torch would cast a weight into or out of FP8 with no regard for its scales."""
        stored, own = state_dict.get(f"{prefix}weight"), self.weight.dtype
        scale, errors = state_dict.get(f"{prefix}weight_scale"), rest[-1]
        dtype = stored.dtype if isinstance(stored, torch.Tensor) else own
        if dtype != own and 1 in (dtype.itemsize, own.itemsize):
            errors.append(
                f"{prefix}weight is {dtype} in the checkpoint and {own} in the model. Load an "
                "unquantised checkpoint before converting, and an FP8 one after converting alike."
            )
            return
        if self.weight_scale is not None and (stored is None) != (scale is None):
            errors.append(f"the checkpoint has only one of {prefix}weight and {prefix}weight_scale")
            return
        if isinstance(scale, torch.Tensor):
            state_dict[f"{prefix}weight_scale"] = scale.float()
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._lay_out()  # With assign=True, the weight is now the checkpoint's own tensor.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lay_out()  # A deep copy drops the padding.

    def _lay_out(self) -> None:
        if self.weight_scale is not None:
            weight = weights.laid_out(self.weight)
            if weight is not self.weight:
                self.weight.data = weight


def checked_settings(
    fp8: torch.dtype | None, block: Block, activations: bool, options: dict[str, Any]
) -> Block:
    """The block, once a layer's settings are known to be right."""
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := set(options) - set(known):
        raise TypeError(f"a layer has no option {min(unknown)!r}; it has {', '.join(known)}")
    Options(**options)
    if not isinstance(activations, bool):
        raise TypeError(f"activations must be True or False, not {activations!r}")
    if fp8 is not None:
        return weights.checked_block(fp8, block)
    if activations or block != ROWS:
        raise ValueError("block and activations need an FP8 dtype")
    return None
