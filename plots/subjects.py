"""What a figure of a schedule can be given, and the words for it."""

from streamk.plans import Plan
from streamk.schedulers import Schedule, Trace

from .canvas import counted, short

Subject = Schedule | Plan | Trace


def schedule_of(subject: Subject) -> Schedule:
    if not isinstance(subject, Subject):
        raise TypeError(f"expected a Schedule, a Plan or a Trace, not {type(subject).__name__}")
    schedule = subject if isinstance(subject, Schedule) else subject.schedule
    if not schedule.space.steps:
        raise ValueError(f"{schedule!r} has no steps to draw")
    return schedule


def sides(*sizes: object) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes))


def describe_space(schedule: Schedule) -> str:
    space = schedule.space
    sizes = sides(space.m, space.n, space.k)
    if space.ends:
        sizes += f" over {counted(len(space.ends), 'expert')}"
    elif space.is_stack:
        sizes = f"{space.batch:,} of {sizes}"
    return (
        f"{sizes}: {counted(space.tiles, 'tile')} of "
        f"{sides(*space.tile)}, {counted(space.steps_per_tile, 'step')} each"
    )


def name_of(schedule: Schedule, name: str | None) -> str:
    return short(schedule.policy if name is None else name)


def describe_balance(schedule: Schedule, name: str | None = None) -> str:
    return (
        f"{name_of(schedule, name)} on {counted(schedule.workers, 'worker')}: "
        f"{counted(int(schedule.steps_per_worker.max()), 'step')}, "
        f"{schedule.efficiency:.1%} efficient"
    )
