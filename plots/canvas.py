"""What every figure shares: its axes, colours, titles and legend."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
)
INK, GREY = "#1A1A1A", "#8C8C8C"
IDLE: dict[str, Any] = {"facecolor": "#F7F7F7", "edgecolor": "#BDBDBD", "hatch": "////", "lw": 0}
WIDTH = 9.0  # inches
SMALL = 9.0  # points
# More shapes than this make an SVG or PDF slow to write and to open, so they go in as an image.
MOST_VECTORS = 5000

_SERIES = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, INK)
_MARKERS = "os^DvPX"
_LONGEST_NAME = 40
_CHARACTER = 0.56  # a typical width, in font sizes


class _Figure(Figure):
    """Made without pyplot, which would keep it alive and look for a display."""

    def _repr_png_(self) -> bytes:
        """Lets a notebook show it."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(
    axes: Axes | Iterable[Axes] | None, count: int, height: float, across: bool = False
) -> tuple[Figure, list[Axes]]:
    """The caller's `count` axes, or those of a new figure that is `height` inches high."""
    if axes is None:
        figure = _Figure(
            figsize=(WIDTH, height), dpi=130, layout=ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.1)
        )
        grid = (1, count) if across else (count, 1)
        return figure, list(figure.subplots(*grid, squeeze=False).flat)
    given = list(np.array(axes, object).flat)
    if not all(isinstance(each, Axes) for each in given):
        raise TypeError(f"axes must be matplotlib Axes, not {axes!r}")
    if len(given) != count:
        raise ValueError(f"this figure needs {count} axes, and was given {len(given)}")
    return cast(Figure, given[0].figure.figure), given


def size_in_points(ax: Axes) -> tuple[float, float]:
    """Roughly, since the layout is settled only when the figure is drawn."""
    scale = 72 / ax.figure.dpi
    return ax.bbox.width * scale, ax.bbox.height * scale


def series(index: int) -> dict[str, Any]:
    """A colour and a marker. Neighbours differ in both, and no pair repeats among 49."""
    turn, place = divmod(index, len(_SERIES))
    return {"color": _SERIES[place], "marker": _MARKERS[(place + turn) % len(_MARKERS)]}


def short(name: object) -> str:
    """A name of the user's, on one line and of a length that leaves room for the figure."""
    text = " ".join(str(name).split())
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[1 - half :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def set_title(ax: Axes, *lines: str) -> None:
    columns = max(int(size_in_points(ax)[0] / (SMALL * _CHARACTER)), 20)
    text = "\n".join(textwrap.fill(line, columns) for line in lines)
    ax.set_title(text, loc="left", fontsize=SMALL + 1, parse_math=False)


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """Under the axes, where it hides nothing, in as many columns as fit."""
    handles, labels = zip(*entries, strict=True)
    room = size_in_points(ax)[0]
    widths = [SMALL * (_CHARACTER * len(label) + 3) for label in labels]
    legend = ax.legend(
        handles,
        [""] * len(labels),  # Matplotlib may drop a label that begins with an underscore.
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4.2,
        ncols=len(labels) if sum(widths) < room else max(int(room / max(widths)), 1),
        columnspacing=1.2,
        handlelength=1.6,
        handletextpad=0.5,
        frameon=False,
        fontsize=SMALL,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axis.set_major_formatter("{x:,.0f}")


def add_boxes(
    ax: Axes, left: ArrayLike, right: ArrayLike, low: ArrayLike, high: ArrayLike, **style: Any
) -> PolyCollection:
    """Rectangles as one artist, which draws 100,000 of them in well under a second."""
    x0, x1, y0, y1 = np.broadcast_arrays(left, right, low, high)
    corners: Any = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float).transpose(2, 0, 1)
    boxes = PolyCollection(corners, **{"lw": 0, "snap": True, **style})
    boxes.set_rasterized(len(corners) > MOST_VECTORS)
    ax.add_collection(boxes, autolim=False)
    return boxes
