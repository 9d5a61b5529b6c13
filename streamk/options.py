"""The options of a call that shape its plan, and their checks."""

from dataclasses import dataclass

from .schedulers import POLICIES, Policy, Schedule
from .schedulers.schedules import check_policy
from .schedulers.space import MAX_WORKERS, Tile, checked_tile, whole_number
from .schedulers.table import check_reduction

EXECUTORS = ("hopper", "portable", "reference")


@dataclass
class Options:
    """Checked when made. What `splits` or a `schedule` implies is filled in."""

    policy: Policy = "auto"
    reduction: str = "fixup"
    tile: Tile | None = None
    workers: int | None = None
    splits: int | None = None
    schedule: Schedule | None = None
    executor: str | None = None
    fast_accum: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        check_reduction(self.reduction)
        if self.executor not in (None, *EXECUTORS):
            raise ValueError(f"unknown executor {self.executor!r}; choose {', '.join(EXECUTORS)}")
        for name in ("fast_accum", "batch_invariant"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if self.batch_invariant:
            self.check_uncut("batch_invariant=True")
            if self.reduction == "atomic":
                raise ValueError("batch_invariant=True conflicts with reduction='atomic'")
        if self.tile is not None:
            self.tile = checked_tile(self.tile)
        if self.workers is not None:
            self.workers = whole_number("workers", self.workers, 1, MAX_WORKERS)
        if self.schedule is not None:
            self._adopt(self.schedule)
        elif self.splits is not None and self.policy == "auto":
            self.policy = "split_k"
        self.splits = check_policy(self.policy, self.splits, ("auto", *POLICIES))

    def check_uncut(self, what: str) -> None:
        """`what` makes its own cuts, so the options may ask for none."""
        for name in ("schedule", "splits"):
            if getattr(self, name) is not None:
                raise ValueError(f"{what} makes its own cuts, and conflicts with {name}")
        if self.policy not in ("auto", "data_parallel"):
            raise ValueError(
                f"{what} makes its own cuts, and conflicts with policy={self.policy!r}; "
                "choose auto or data_parallel"
            )

    def _adopt(self, schedule: Schedule) -> None:
        if not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must be a Schedule, not {type(schedule).__name__}")
        for name, agreeing in (
            ("policy", ("auto", schedule.policy)),
            ("tile", (None, schedule.tile)),
            ("workers", (None, schedule.workers)),
            ("splits", (None,)),
        ):
            if getattr(self, name) not in agreeing:
                raise ValueError(f"{name}={getattr(self, name)!r} conflicts with {schedule!r}")
        self.tile, self.workers = schedule.tile, schedule.workers
