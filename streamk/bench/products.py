"""A product on random operands: our call, its check, its peer, and their times."""

from typing import Any

import torch

from ..calls import matmul, plan
from ..dtypes import BF16, PROMOTION_INTERVAL
from ..explanation import sides
from ..options import Options
from ..planner import kernel_shapes
from ..quantization import quantize
from ..schedulers import Trace
from ..schedulers.space import ceil_div
from ..testing import assert_close
from ..tracing import trace
from . import timing
from .classes import Setup
from .draws import VECTOR, Shape
from .limits import TENSOR_RATES, limit_us
from .operands import random_matrices, random_scales
from .results import Result
from .timing import Contender, Operands

_SCALED_MM_MULTIPLE = 16
_FIXED_SIDES = 128, 128


class Product:
    """Operands are (a, b, scale_a, scale_b, bias), with None for those the setup lacks."""

    def __init__(self, shape: Shape, setup: Setup, device: torch.device, **options: Any) -> None:
        self.shape, self.setup, self._device, self._options = shape, setup, device, options
        if setup.batch_invariant:
            self._options["batch_invariant"] = True
        self._first = self._operands()
        a, b, call = self.arguments(*self._first)
        self.plan = plan(a, b, **call)
        # Wall time counts this file's Python too, so there each side is one bare call.
        bare = _bare_scaled_matmul if setup.a.is_fp8 else _bare_matmul
        multiply = bare if setup.eager else self._multiply
        self.ours = Contender("streamk", multiply, self._first, self._operands)

    def arguments(self, a: Any, b: Any, *others: Any) -> tuple[Any, Any, dict[str, Any]]:
        """What `matmul` is given for one set of operands."""
        options = dict(zip(("scale_a", "scale_b", "bias"), others, strict=True))
        if self.setup.quantizes:
            a, options["scale_a"] = quantize(a, b.dtype, (1, PROMOTION_INTERVAL))
        return a, b, {**options, "activation": self.setup.activation, **self._options}

    def check(self) -> None:
        a, b, options = self.arguments(*self._first)
        assert_close(matmul(a, b, **options), a, b, **options)

    def trace(self) -> Trace:
        a, b, options = self.arguments(*self._first)
        return trace(a, b, **options)

    def peer(self) -> Contender:
        """The stock call at equal accuracy, or the nearest one that takes these operands."""
        setup, (_, n, k) = self.setup, self.shape
        if setup.peer == "plain":
            plain = setup._replace(scales="tensor", activation=None)
            return Product(self.shape, plain, self._device).ours._replace(name="our plain call")
        if setup.peer == "default":
            return self.ours._replace(name="our default call", call=_bare_matmul)
        if setup.peer == "fixed":
            return self._at_fixed_tile()
        if setup.peer == "padded":
            return self.ours._replace(name="pad + torch.mm", call=_padded_mm)
        if setup.peer == "bf16":
            return Product(self.shape, Setup(), self._device).peer()._replace(name="BF16 torch.mm")
        if not setup.a.is_fp8:
            return self.ours._replace(name="torch.mm", call=lambda a, b, *_: torch.mm(a, b))
        aligned = n % _SCALED_MM_MULTIPLE == k % _SCALED_MM_MULTIPLE == 0
        takes_fp8 = (
            self._device.type == "cuda" and setup.a in self.plan.gpu.native_fp8[:1] and aligned
        )
        if takes_fp8:
            name = "copy + " * (setup.layout != "RC") + "torch._scaled_mm"
            return self.ours._replace(
                name=name, call=_bare_scaled_mm if setup.eager else _scaled_mm
            )
        return self.ours._replace(name="cast + torch.mm", call=_cast_and_mm)

    def _at_fixed_tile(self) -> Contender:
        shapes = kernel_shapes(self.plan.problem, self.plan.gpu, self.plan.executor, Options())
        tile = max(shape.tile for shape in shapes if shape.tile[:2] == _FIXED_SIDES)
        return self.ours._replace(
            name=f"our data_parallel at {sides(_FIXED_SIDES)}",
            call=lambda a, b, *_: matmul(a, b, policy="data_parallel", tile=tile),
        )

    def _multiply(self, a: Any, b: Any, *others: Any) -> torch.Tensor:
        a, b, options = self.arguments(a, b, *others)
        return matmul(a, b, **options)

    def _operands(self) -> Operands:
        (m, n, k), setup, device = self.shape, self.setup, self._device
        a = random_matrices((m, k), device, BF16 if setup.quantizes else setup.a, setup.layout[0])
        b = random_matrices((k, n), device, setup.b, setup.layout[1])
        # Shaped as torch._scaled_mm asks.
        groups, blocks = ceil_div(n, PROMOTION_INTERVAL), ceil_div(k, PROMOTION_INTERVAL)
        shapes = {
            "tensor": [(1, 1)] * 2,
            "row": [(m, 1), (1, n)],
            "block": [(m, blocks), (blocks, groups)],
        }
        scales = [
            random_scales(shape, device) if dtype.is_fp8 else None
            for shape, dtype in zip(shapes[setup.scales], (setup.a, setup.b), strict=True)
        ]
        bias = random_matrices((1, n), device)[0] if setup.activation else None
        return a, b, *scales, bias


def time_product(product: Product) -> Result:
    peer, plan, setup = product.peer(), product.plan, product.setup
    problem = plan.problem
    moved = problem.a.nbytes + problem.b.nbytes + problem.out.nbytes
    limit = limit_us(2 * problem.m * problem.n * problem.k, moved, TENSOR_RATES[problem.itemsize])
    dtype = setup.a.name if setup.a == setup.b else f"{setup.a.name} x {setup.b.name}"
    described = *product.shape, dtype, setup.layout, plan.tile, plan.policy
    ours_us, peer_us = timing.compare([product.ours, peer], setup.eager)
    return Result(*described, limit, peer.name, ours_us, peer_us)


def _bare_matmul(a: Any, b: Any, *_: Any) -> torch.Tensor:
    return matmul(a, b)


def _bare_scaled_matmul(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: None) -> torch.Tensor:
    return matmul(a, b, scale_a=scale_a, scale_b=scale_b)


def _bare_scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: None) -> torch.Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)


def _scaled_mm(a: Any, b: Any, *others: Any) -> torch.Tensor:
    return _bare_scaled_mm(a.contiguous(), b.T.contiguous().T, *others)


def _padded_mm(a: Any, b: Any, *_: Any) -> torch.Tensor:
    """For `a @ w.T`. An operand that needs no padding is not copied, and the slice is a view."""
    k, n = b.shape
    more_k, more_n = -k % VECTOR, -n % VECTOR
    if more_k:
        a = torch.nn.functional.pad(a, (0, more_k))
    if more_k or more_n:
        b = torch.nn.functional.pad(b.T, (0, more_k, 0, more_n)).T
    return torch.mm(a, b)[:, :n]


def _cast_and_mm(a: Any, b: Any, *_: Any) -> torch.Tensor:
    return torch.mm(a.bfloat16(), b.bfloat16())
