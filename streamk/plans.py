"""A plan: what a call will run, and why."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from . import fitting, grouping
from .cost import Estimate
from .explanation import describe
from .gpus import Gpu
from .kernel_shapes import HopperShape, KernelShape
from .problem import Problem
from .schedulers import Schedule, encode
from .schedulers.clusters import ALONE, Cluster
from .schedulers.policies import Deal
from .schedulers.space import Tile


class Candidate(NamedTuple):
    """A kernel shape and a built-in policy, as the cost model priced them."""

    estimate: Estimate
    kernel_shape: KernelShape
    policy: str
    splits: int | None
    deal: Deal
    cluster: Cluster = ALONE


@dataclass(frozen=True, repr=False)
class Plan:
    problem: Problem
    gpu: Gpu
    executor: str
    kernel_shape: KernelShape
    schedule: Schedule
    reduction: str
    fast_accum: bool
    candidates: tuple[Candidate, ...] = ()  # best first; empty if the caller made the units
    shares: tuple[int, ...] = ()  # with groups: those of the last wave, by its count of tiles
    cluster: Cluster = ALONE
    copied: tuple[str, ...] = ()  # the tensors that are reshaped by a copy

    @property
    def tile(self) -> Tile:
        return self.schedule.tile

    @property
    def policy(self) -> str:
        return self.schedule.policy

    @property
    def workers(self) -> int:
        return self.schedule.workers

    @property
    def promotes(self) -> bool:
        return self.problem.promotes(self.fast_accum)

    @property
    def uses_tf32(self) -> bool:
        return self.problem.tf32 and self.executor != "reference" and not self.gpu.is_amd

    @functools.cached_property
    def repacks(self) -> tuple[int | None, int | None]:
        """For a and b: the inner axis of the copy that is made first, or None."""
        if self.executor != "hopper" or not self.schedule.space.steps:
            return None, None
        return fitting.repacks(self.problem, self.kernel_shape)

    @property
    def repacked(self) -> Problem:
        """The problem as the kernel meets it."""
        if self.repacks == (None, None):
            return self.problem
        a, b = (
            matrix if axis is None else matrix.repacked(axis)
            for matrix, axis in zip((self.problem.a, self.problem.b), self.repacks, strict=True)
        )
        return replace(self.problem, a=a, b=b)

    @property
    def workspace_bytes(self) -> int:
        """The FP32 partials of one call."""
        return self.slots * slot_bytes(self.problem, self.kernel_shape)

    @property
    def slots(self) -> int:
        if self.shares:
            return max(shares and shares + tiles for tiles, shares in enumerate(self.shares))
        return encode(self.schedule, self.reduction, sliced=True).slots

    def with_ends(self, ends: tuple[int, ...]) -> "Plan":
        """The plan of groups of rows, once it is known where they end."""
        space = replace(self.schedule.space, ends=ends)
        return replace(self, schedule=grouping.GroupSchedule(space, self.workers, self.shares))

    def __repr__(self) -> str:
        return describe(self)


def slot_bytes(problem: Problem, shape: KernelShape) -> int:
    sides = (shape.height, sum(shape.widths)) if isinstance(shape, HopperShape) else shape.tile
    return sides[0] * sides[1] * problem.halves * 4
