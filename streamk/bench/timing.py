"""Timing calls on a GPU, so that neither the host, L2 nor the card's temperature decides."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from ..schedulers.space import ceil_div

Operands = tuple[torch.Tensor, ...]
Contender = Callable[..., object]

ROTATED_BYTES = 130_000_000
ROUNDS = 5
REST_SECONDS = 0.015
_MOST_SETS = 2048
_EAGER_MICROSECONDS = 100_000
_FEWEST_CALLS = 6


def operand_sets(first: Operands, make: Callable[[], Operands]) -> list[Operands]:
    """Enough sets that one has left L2 before its turn comes again."""
    count = ceil_div(ROTATED_BYTES, sum(tensor.nbytes for tensor in first))
    return [first, *(make() for _ in range(min(max(count, 2), _MOST_SETS) - 1))]


class Eager:
    """A contender called from Python, in wall time."""

    def __init__(self, contender: Contender, operands: Operands) -> None:
        self._contender, self._operands, self._calls = contender, operands, 1
        contender(*operands)
        self._calls = max(1, round(_EAGER_MICROSECONDS / self.microseconds()))

    def microseconds(self) -> float:
        contender, operands = self._contender, self._operands
        device = torch.get_device_module(operands[0].device)
        device.synchronize()
        start = time.perf_counter()
        for _ in range(self._calls):
            contender(*operands)
        device.synchronize()
        return (time.perf_counter() - start) * 1e6 / self._calls


class Replay:
    """A contender's calls on each set in turn, captured in a CUDA graph."""

    def __init__(self, contender: Contender, sets: Sequence[Operands]) -> None:
        self._calls = len(sets) * ceil_div(_FEWEST_CALLS, len(sets))
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            contender(*sets[0])
            stream.synchronize()
            self._graph.capture_begin()
            for call in range(self._calls):
                contender(*sets[call % len(sets)])
            self._graph.capture_end()

    def microseconds(self) -> float:
        """One call's time. An untimed replay goes first, to hide the timed one's launch."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / self._calls


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()


def interleave(timers: Sequence[Callable[[], float]]) -> list[float]:
    """Each timer's median. They take turns, each after a rest."""
    rounds = []
    for _ in range(ROUNDS):
        times = []
        for timer in timers:
            time.sleep(REST_SECONDS)
            times.append(timer())
        rounds.append(times)
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
