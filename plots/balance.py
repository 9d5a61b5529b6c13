"""How a schedule spreads its work: over the workers, and over the tiles."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from streamk.schedulers.space import ceil_div

from .canvas import (
    BLUE,
    IDLE,
    INK,
    ORANGE,
    SMALL,
    add_boxes,
    add_legend,
    counted,
    panels,
    set_title,
    short,
    size_in_points,
    whole_ticks,
)
from .subjects import Subject, describe_balance, describe_space, schedule_of

_PALE_TO_DARK = ["#E3EEF7", "#5B9BD5", "#0B3C73"]


def load(subject: Subject, ax: Axes | None = None) -> Figure:
    """The steps of each worker, and the efficiency that follows from them."""
    schedule = schedule_of(subject)
    figure, (ax,) = panels(ax, 1, 3.8)
    units, totals, workers = schedule.units, schedule.steps_per_worker, schedule.workers
    depth, busiest = schedule.space.steps_per_tile, int(totals.max())
    is_whole = units["k_end"] - units["k_begin"] == depth
    whole = np.bincount(units["worker"][is_whole], minlength=workers) * depth
    worker = np.arange(workers)
    edge = 0.8 if size_in_points(ax)[0] / workers > 6 else 0
    key: list[tuple[Artist, str]] = []
    for label, low, high, colour in (
        ("in whole tiles", 0, whole, BLUE),
        ("in cut tiles", whole, totals, ORANGE),
    ):
        style = {"facecolors": colour, "edgecolors": "white", "lw": edge, "label": label}
        key.append((add_boxes(ax, worker - 0.5, worker + 0.5, low, high, **style), label))
    key.append((ax.add_patch(Rectangle((-0.5, 0), workers, busiest, zorder=0, **IDLE)), "idle"))
    mean = totals.mean()
    key.append((ax.axhline(mean, color=INK, ls="--", lw=1.2), f"even share: {mean:,.1f} steps"))
    ax.set(xlim=(-0.5, workers - 0.5), ylim=(0, busiest * 1.05))
    ax.set(xlabel="worker", ylabel="load (steps)")
    ax.spines[["top", "right"]].set_visible(False)
    whole_ticks(ax.xaxis)
    whole_ticks(ax.yaxis)
    set_title(ax, describe_space(schedule), describe_balance(schedule))
    add_legend(ax, key)
    return figure


def tile_map(subject: Subject, ax: Axes | None = None) -> Figure:
    """The output's grid of tiles, coloured by how many workers share each."""
    schedule = schedule_of(subject)
    space, counts = schedule.space, schedule.workers_per_tile
    figure, (ax,) = panels(ax, 1, float(np.clip(1.2 + 7 * space.batch * space.m / space.n, 3, 6.5)))
    width, height = size_in_points(ax)
    # Tiles smaller than a point are merged by their maximum, so that a cut one stays in sight.
    merged = ceil_div(space.tiles_m, int(height) or 1), ceil_div(space.tiles_n, int(width) or 1)
    cells = counts
    for axis, size in enumerate(merged):
        cells = np.maximum.reduceat(cells, np.arange(0, cells.shape[axis], size), axis)
    rows, columns = np.multiply(cells.shape, merged)
    most = max(int(counts.max()), 2)
    image = ax.imshow(
        cells,
        cmap=LinearSegmentedColormap.from_list("sharing", _PALE_TO_DARK, min(most, 256)),
        norm=Normalize(0.5, most + 0.5),
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    ax.set(xlim=(-0.5, space.tiles_n - 0.5), ylim=(space.tiles_m - 0.5, -0.5))
    ax.set(xlabel="N (tiles)", ylabel="M (tiles)")
    label = "workers per tile" + " (most in a cell)" * (merged != (1, 1))
    bar = ax.figure.colorbar(image, ax=ax, label=label)
    for each in (ax.xaxis, ax.yaxis, bar.ax.yaxis):
        whole_ticks(each)

    side = min(width / space.tiles_n, height / space.tiles_m)
    if side > 5:
        ax.hlines(np.arange(1, space.tiles_m) - 0.5, -0.5, columns - 0.5, colors="white", lw=0.6)
        ax.vlines(np.arange(1, space.tiles_n) - 0.5, -0.5, rows - 0.5, colors="white", lw=0.6)
    if side > SMALL * (1 + 0.7 * len(str(most))):
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if count - 1 > 0.6 * (most - 1) else INK
            ax.text(column, row, str(count), size=SMALL, c=colour, ha="center", va="center")
    set_title(
        ax,
        describe_space(schedule),
        f"{short(schedule.policy)} on {counted(schedule.workers, 'worker')}: "
        f"{counted(int((counts > 1).sum()), 'tile')} shared",
    )
    return figure
