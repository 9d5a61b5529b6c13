"""One product, checked and then timed beside stock PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..calls import matmul, plan
from ..dtypes import Dtype
from ..plans import Plan
from ..testing import assert_close
from . import timing
from .classes import Shape

# An H100's measured ceilings: a launch in us, then 16-bit operations and bytes a microsecond.
_LAUNCH, _OPERATIONS, _BYTES = 2.0, {2: 800e6, 1: 1550e6}, 3.0e6
_SCALED_MM_MULTIPLE = 16


class Result(NamedTuple):
    plan: Plan
    peer: str
    ours_us: float
    peer_us: float

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us

    @property
    def operations(self) -> int:
        problem = self.plan.problem
        return 2 * problem.m * problem.n * problem.k

    @property
    def h100_limit_us(self) -> float:
        problem = self.plan.problem
        moved = problem.a.nbytes + problem.b.nbytes + problem.out.nbytes
        return _LAUNCH + max(
            self.operations / _OPERATIONS[problem.a.dtype.itemsize], moved / _BYTES
        )


class Duel:
    """Random operands, and both contenders. The product is a @ w.T unless `b_row_major`."""

    def __init__(
        self, shape: Shape, dtype: Dtype, device: torch.device, b_row_major: bool, **options: Any
    ) -> None:
        self._shape, self._device, self._b_row_major = shape, device, b_row_major
        self._dtype = getattr(torch, dtype.torch)
        self._one = torch.ones((), device=device)
        scales = {"scale_a": self._one, "scale_b": self._one} if dtype.itemsize == 1 else {}
        self._options = {**scales, **options}
        self._first = self._operands()
        self.plan = plan(self._first[0], self._first[1], **self._options)

    def check(self) -> None:
        assert_close(matmul(*self._first, **self._options), *self._first, **self._options)

    def time(self, eager: bool = False) -> Result:
        name, peer = self._peer()
        contenders = functools.partial(matmul, **self._options), peer
        timers: list[Callable[[], float]]
        if eager or self._device.type != "cuda":
            timers = [timing.Eager(each, self._first).microseconds for each in contenders]
        else:
            sets = self.operand_sets()
            timers = [timing.Replay(each, sets).microseconds for each in contenders]
        return Result(self.plan, name, *timing.interleave(timers))

    def operand_sets(self) -> list[timing.Operands]:
        return timing.operand_sets(self._first, self._operands)

    def _operands(self) -> timing.Operands:
        m, n, k = self._shape
        a, b = (
            torch.randn(size, dtype=torch.bfloat16, device=self._device).to(self._dtype)
            for size in ((m, k), (k, n) if self._b_row_major else (n, k))
        )
        return a, b if self._b_row_major else b.T

    def _peer(self) -> tuple[str, timing.Contender]:
        """The stock call at equal accuracy, or the nearest one that takes these operands."""
        if self._dtype.itemsize == 2:
            return "torch.mm", torch.mm
        _, n, k = self._shape
        aligned = n % _SCALED_MM_MULTIPLE == k % _SCALED_MM_MULTIPLE == 0
        if self._device.type != "cuda" or self._dtype == torch.float8_e5m2 or not aligned:
            return "cast + torch.mm", lambda a, b: torch.mm(a.bfloat16(), b.bfloat16())
        one = self._one
        fast = self.plan.fast_accum

        def scaled_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            b = b.T.contiguous().T
            return torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast)

        return ("copy + " if self._b_row_major else "") + "torch._scaled_mm", scaled_mm
