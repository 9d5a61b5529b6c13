"""One timeline on one axes: a row for each worker, planned in steps or measured in microseconds."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray

from streamk.schedulers import Schedule, Trace
from streamk.schedulers.table import gatherers

from .canvas import (
    IDLE,
    INK,
    MOST_VECTORS,
    VERMILION,
    add_boxes,
    size_in_points,
    whole_ticks,
)

Key = dict[str, Artist]  # a legend's entries

# Cool and of middling lightness, so that the warm, the dark and the idle all stand out from them.
# Any two stay apart under protanopia, deuteranopia and tritanopia.
_TILE_COLOURS = to_rgba_array(
    [
        "#4C7DCE",
        "#9CA3B7",
        "#64AF70",
        "#C3D4F3",
        "#8873A8",
        "#90E19D",
        "#C9A2F3",
        "#64866E",
        "#53DEBA",
    ]
)
_EPILOGUE = "#FFD23F"
_LABEL_SIZE = 8
_LABEL: dict[str, Any] = {"size": _LABEL_SIZE, "color": INK, "ha": "center", "va": "center"}
_MOST_LINKS = 24
_MOST_LABELS = 200


def draw_planned(ax: Axes, schedule: Schedule, reduction: str, span: float) -> Key:
    """Each worker's units end to end, on an axis of `span` steps."""
    units, totals = schedule.units, schedule.steps_per_worker
    worker, steps = units["worker"], units["k_end"] - units["k_begin"]
    parent = gatherers(schedule, reduction)
    end = np.cumsum(steps) - (np.cumsum(totals) - totals)[worker]
    key = _draw_units(ax, schedule, end - steps, end, span, end.max())
    ax.set_xlabel("time (steps)")
    whole_ticks(ax.xaxis)

    partials = np.flatnonzero(parent >= 0)
    if not len(partials):
        return key
    points = np.column_stack([end, worker])
    width, height = size_in_points(ax)
    row = height / schedule.workers
    if len(partials) <= _MOST_LINKS and row > _LABEL_SIZE:
        links = list(np.stack([points[partials], points[parent[partials]]], axis=1))
        ax.add_collection(LineCollection(links, colors=INK, lw=0.7, ls=":", label="links"))
    # Marks shrink as they crowd, to a size that can still be seen.
    room = 0.5 * width / np.bincount(worker[partials]).max()
    size = min(np.clip(row, 4, 10), max(room, 1.8))
    # Each takes one side of the unit's end, so that neither hides the other.
    for label, marked, marker, side, colour in (
        ("cut", partials, "o", "left", VERMILION),
        ("reduction", np.unique(parent[partials]), "D", "right", INK),
    ):
        style: dict[str, Any] = {
            "marker": marker,
            "fillstyle": side,
            "c": colour,
            "ls": "",
            "mew": 0,
        }
        (marks,) = ax.plot(*points[marked].T, ms=size, label=label, clip_on=False, **style)
        marks.set(rasterized=len(marked) > MOST_VECTORS, in_layout=False)
        key[label] = Line2D([], [], ms=9, **style)
    return key


def draw_measured(ax: Axes, trace: Trace, span: float) -> Key:
    """Each unit's main loop, and what follows it, on an axis of `span` microseconds."""
    times, units = trace.times, trace.schedule.units
    key = _draw_units(ax, trace.schedule, times["begin"], times["multiplied"], span, trace.duration)
    ax.set_xlabel("time (µs)")
    publishes = units["parent"] >= 0
    gathers = times["gathered"] > times["multiplied"]
    for label, chosen, start, stop, colour in (
        ("epilogue", ~publishes, "gathered", "end", _EPILOGUE),
        ("publishing a partial", publishes, "gathered", "end", VERMILION),
        ("waiting and gathering", gathers, "multiplied", "gathered", INK),
    ):
        if chosen.any():
            left, right, row = times[start][chosen], times[stop][chosen], units["worker"][chosen]
            add_boxes(ax, left, right, row - 0.5, row + 0.5, facecolors=colour, label=label)
            key[label] = Patch(facecolor=colour)
    return key


def _draw_units(
    ax: Axes, schedule: Schedule, begin: NDArray[Any], end: NDArray[Any], span: float, finish: float
) -> Key:
    """The main loops, over a ground that shows as idle wherever nothing covers it."""
    units, workers = schedule.units, schedule.workers
    ax.set(xlim=(0, span * 1.015), ylim=(workers - 0.5, -0.5), ylabel="worker")
    whole_ticks(ax.yaxis)
    ax.spines[["top", "right"]].set_visible(False)
    ax.add_patch(Rectangle((0, -0.5), finish, workers, zorder=0, label="idle", **IDLE))
    ax.axvline(finish, color=INK, lw=0.8, label="finish")

    width, height = size_in_points(ax)
    lengths, row = (end - begin) * width / span, height / workers
    colours = _colours(schedule)
    is_roomy = row > 4 and np.median(lengths) > 4
    add_boxes(
        ax,
        begin,
        end,
        units["worker"] - 0.5,
        units["worker"] + 0.5,
        facecolors=colours,
        edgecolors="white",
        lw=0.8 if is_roomy else 0,
        label="units",
    )
    if row > 1.5 * _LABEL_SIZE and len(units) <= _MOST_LABELS:
        ax.set_yticks(range(workers))
        for index, unit in enumerate(units):
            text, middle = f"{unit['tile_m']},{unit['tile_n']}", (begin[index] + end[index]) / 2
            if lengths[index] > _LABEL_SIZE * (0.65 * len(text) + 1.5):
                ground = {"facecolor": colours[index], "lw": 0, "pad": 1}  # hides a link behind it
                ax.text(middle, unit["worker"], text, bbox=ground, **_LABEL)
    return {
        f"unit, coloured by {_colour_of(schedule)}": Patch(facecolor=_TILE_COLOURS[0]),
        "idle": Patch(**IDLE),
    }


def _colour_of(schedule: Schedule) -> str:
    return "expert" if schedule.space.ends else "tile"


def _colours(schedule: Schedule) -> NDArray[Any]:
    """By the order in which tiles are dealt, so that a tile has one colour under every policy."""
    space, workers, count = schedule.space, schedule.workers, len(_TILE_COLOURS)
    if space.ends:  # Neighbours differ even with empty experts between them.
        return _TILE_COLOURS[
            (np.cumsum(space.tiles_down > 0) - 1)[schedule.units["problem"]] % count
        ]
    order = np.empty((space.tiles_m, space.tiles_n), np.int64)
    order[space.tile_order(space.band(workers))] = np.arange(space.tiles)
    if workers % count == 0:
        order += order // workers  # or a worker would meet one colour in every wave
    return _TILE_COLOURS[order[schedule.units["tile_m"], schedule.units["tile_n"]] % count]
