"""The emulator's sums on the CPU. Many chains advance together, an instruction at a time."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

import numpy as np
import torch

from ..blocks import Block
from ..dtypes import PROMOTION_INTERVAL
from ..inputs import Inputs
from ..problem import Problem
from ..rounding import add_to_odd, exponents, fma, power_of_two, to_integers
from .arithmetic import Arithmetic
from .panels import NO_EXPONENT, Panel, panels
from .threads import serial_threads

# Enough to hide the cost of calling torch, and few enough to stay in the cache.
_PRODUCTS_AT_ONCE = 2**19
_SUMS_AT_ONCE = 2**17


def multiply(
    arithmetic: Arithmetic,
    advance: Callable[[float], None],
    problem: Problem,
    inputs: Inputs,
    block: Block,
) -> torch.Tensor:
    """A `reference.Multiply`, once the first two are given. `advance` is told of products made."""
    sides = panels(arithmetic, arithmetic.working_dtype, problem, inputs, block)
    at_once = min(_PRODUCTS_AT_ONCE // arithmetic.products, _SUMS_AT_ONCE)
    chains = max(at_once // (block.piece[0] * block.piece[1]), 1)
    sums = torch.empty(len(block.units), *block.piece, dtype=torch.float32, device="cpu")
    batches = torch.from_numpy(np.argsort(block.depth_end - block.depth_begin)).split(chains)
    stopped = threading.Event()

    def report(products: float) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(products)

    def run(units: torch.Tensor) -> torch.Tensor:
        return _Batch(arithmetic, sides, block, units.numpy(), report).sums(chains // len(units))

    with serial_threads() as pool:
        try:
            for units, result in zip(batches, pool.map(run, batches), strict=True):
                sums[units] = result
        finally:
            stopped.set()
    return sums


class _Batch:
    """Units of about one length. Tensors are (products, chains, units, rows, columns)."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        sides: list[Panel],
        block: Block,
        units: np.ndarray,
        advance: Callable[[float], None],
    ) -> None:
        self._arithmetic, self._sides, self._piece = arithmetic, sides, block.piece
        self._begin, self._end, *self._pieces = (
            torch.from_numpy(each[units])
            for each in (block.depth_begin, block.depth_end, block.down, block.across)
        )
        self._advance = advance
        self._area = block.shape[0] * block.shape[1] / (block.grid[0] * block.grid[1])

    def sums(self, chains_at_once: int) -> torch.Tensor:
        interval, (left, right) = self._arithmetic.interval, self._sides
        first = self._begin // interval
        count = int(((self._end - 1) // interval - first).max()) + 1
        total = torch.zeros(len(first), *self._piece, dtype=torch.float32, device="cpu")
        for numbers in torch.arange(count, device="cpu").split(chains_at_once):
            start = (first + numbers[:, None]) * interval
            begins, ends = start.maximum(self._begin), (start + interval).minimum(self._end)
            for chain, begin, end in zip(self._chains(begins, ends), begins, ends, strict=True):
                if left.scales is None or right.scales is None:
                    total += chain
                else:
                    at = begin.minimum(end - 1) // PROMOTION_INTERVAL
                    scale = torch.mul(*self._outer(left.scales, right.scales, at))
                    total = fma(chain, scale, total).where((begin < end)[:, None, None], total)
        return total

    def _chains(self, begins: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        arithmetic, (left, right) = self._arithmetic, self._sides
        running = left.values.new_zeros(*begins.shape, *self._piece)
        offsets = torch.arange(arithmetic.products, device="cpu")[:, None, None]
        for done in range(0, int((ends - begins).max()), arithmetic.products):
            depth = begins + done + offsets
            inside = depth < ends
            depth.masked_fill_(~inside, -1)  # where a panel holds zeros
            terms = torch.mul(*self._outer(left.values, right.values, depth))
            if left.exponents is None or right.exponents is None:
                running = _accumulate(arithmetic, running, terms[0])
            else:
                largest = torch.add(*self._outer(left.exponents, right.exponents, depth)).amax(0)
                running = _instruction(arithmetic, running, terms, largest).where(
                    inside[0, ..., None, None], running
                )
            self._advance(int(inside.sum()) * self._area)
        return running.float()

    def _outer(
        self, left: torch.Tensor, right: torch.Tensor, depth: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each unit's lines at `depth`, laid out to broadcast against each other."""
        down, across = self._pieces
        return left[depth, down].unsqueeze(-1), right[depth, across].unsqueeze(-2)


def _instruction(
    arithmetic: Arithmetic, running: torch.Tensor, terms: torch.Tensor, largest: torch.Tensor
) -> torch.Tensor:
    assert arithmetic.aligned_bits is not None
    rounding = arithmetic.rounding
    own = exponents(running).clamp_(rounding.lowest_exponent, 127)
    largest = own.masked_fill_(running == 0, NO_EXPONENT).maximum(largest)
    last_place = largest.clamp_(min=arithmetic.lowest_alignment).sub_(arithmetic.aligned_bits)
    scale = power_of_two(-last_place, running.dtype)
    total = to_integers(terms.mul_(scale), rounding.nearest).sum(0)
    total += to_integers(running * scale, rounding.nearest)
    return rounding(total.div_(scale))


def _accumulate(
    arithmetic: Arithmetic, running: torch.Tensor, product: torch.Tensor
) -> torch.Tensor:
    term = product if arithmetic.fused else arithmetic.rounding(product)
    total = add_to_odd(running, term) if arithmetic.adds_to_odd else running + term
    return total.float().double() if arithmetic.is_plain_fp32 else arithmetic.rounding(total)
