"""Timelines: of one schedule, of several on one time axis, and measured beside planned."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streamk.kernel_shapes import ReferenceShape
from streamk.plans import Plan
from streamk.schedulers import Trace

from .canvas import add_legend, panels, set_title, short
from .lanes import Key, draw_measured, draw_planned
from .subjects import Subject, describe_balance, describe_space, name_of, schedule_of


def timeline(subject: Subject, ax: Axes | None = None) -> Figure:
    """A row of units for each worker: in steps for a `Schedule` or `Plan`, in us for a `Trace`."""
    return compare([subject], ax)


def compare(
    subjects: Iterable[Subject] | Mapping[str, Subject], axes: Axes | Iterable[Axes] | None = None
) -> Figure:
    """Timelines on one time axis, named by their policies or by a mapping's keys.

    Either all are traces, or none is. Schedules need one tile, so that their steps are alike.
    """
    if not isinstance(subjects, Iterable):
        raise TypeError(f"compare takes a list or a mapping, not {type(subjects).__name__}")
    named: list[tuple[str | None, Subject]] = (
        list(subjects.items())
        if isinstance(subjects, Mapping)
        else [(None, each) for each in subjects]
    )
    _check_comparable([subject for _, subject in named])
    workers = max(schedule_of(subject).workers for _, subject in named)
    figure, axes = panels(axes, len(named), _height(workers, len(named)))
    span = max(_finish(subject) for _, subject in named)
    key: Key = {}
    above = None
    for ax, (name, subject) in zip(axes, named, strict=True):
        key |= _draw(ax, subject, span)
        space = describe_space(schedule_of(subject))
        set_title(ax, *[space] * (space != above), _describe(subject, name))
        above = space
        if axes[-1].get_position().x0 == ax.get_position().x0:
            ax.xaxis.label.set_visible(ax is axes[-1])
    add_legend(axes[-1], [(handle, label) for label, handle in key.items()])
    return figure


def measured(trace: Trace, axes: Iterable[Axes] | None = None) -> Figure:
    """A trace under its plan, on two axes. A planned step is as wide as the mean measured one."""
    if not isinstance(trace, Trace):
        raise TypeError(f"measured takes a Trace, not {type(trace).__name__}")
    schedule, times = schedule_of(trace), trace.times
    step = float((times["multiplied"] - times["begin"]).sum()) / schedule.space.steps
    if not step > 0:
        raise ValueError("the trace's main loops took no time")
    figure, (upper, lower) = panels(axes, 2, _height(schedule.workers, 2) + 0.3)
    span = max(_finish(trace), _finish(schedule) * step)
    key = draw_planned(upper, schedule, trace.reduction, span / step)
    key |= draw_measured(lower, trace, span)
    pace = f"{_finish(schedule) * step:,.1f} µs at {step:.3g} µs a step"
    set_title(upper, describe_space(schedule), f"{describe_balance(schedule)}; {pace}")
    set_title(lower, _describe(trace, None))
    add_legend(lower, [(handle, label) for label, handle in key.items()])
    return figure


def _check_comparable(subjects: list[Subject]) -> None:
    tiles = {schedule_of(subject).tile for subject in subjects}
    traces = sum(isinstance(subject, Trace) for subject in subjects)
    if not subjects:
        raise ValueError("there is nothing to compare")
    if 0 < traces < len(subjects):
        raise ValueError(
            "traces are timed in us and schedules in steps; compare one kind at a time"
        )
    if not traces and len(tiles) > 1:
        raise ValueError(f"steps of different tiles share no time axis: {sorted(tiles)}")


def _height(workers: int, count: int) -> float:
    """In inches. Rows get thinner as there are more, and panels lower."""
    panel = np.interp(workers, [1, 4, 16, 132, 304], [0.7, 1.7, 3.2, 4, 5]) / count**0.55
    return 1 + count * (max(float(panel), 0.7) + 0.5)


def _finish(subject: Subject) -> float:
    if isinstance(subject, Trace):
        if not subject.duration:
            raise ValueError("the trace took no time")
        return subject.duration
    return float(schedule_of(subject).steps_per_worker.max())


def _draw(ax: Axes, subject: Subject, span: float) -> Key:
    if isinstance(subject, Trace):
        return draw_measured(ax, subject, span)
    reduction = subject.reduction if isinstance(subject, Plan) else "fixup"
    return draw_planned(ax, schedule_of(subject), reduction, span)


def _describe(subject: Subject, name: str | None) -> str:
    schedule = schedule_of(subject)
    if isinstance(subject, Trace):
        times, finish = subject.times, _finish(subject)
        multiplying = (times["multiplied"] - times["begin"]).sum() / (finish * schedule.workers)
        return (
            f"{name_of(schedule, name)} measured on {short(subject.device)}: "
            f"{finish:,.1f} µs, {multiplying:.1%} of it in main loops"
        )
    text = describe_balance(schedule, name)
    if not isinstance(subject, Plan) or isinstance(subject.kernel_shape, ReferenceShape):
        return text  # A tile that no kernel has can be drawn, but has no time to predict.
    if subject.candidates and not schedule.space.ends:  # Groups are priced at typical sizes.
        text += f"; {subject.candidates[0].estimate.total:,.1f} µs predicted on {subject.gpu.name}"
    return text
