"""The results of `streamk bench`: speed-up by class, and against arithmetic intensity."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, NullLocator

from streamk.bench.results import Source, Timing, read_results

from .canvas import BLUE, GREY, INK, SMALL, VERMILION, add_legend, panels, series, set_title, short
from .planning import linear_problem

_SPEEDUP = "speed-up (the peer's time over ours)"
_LIMIT = "speed-up at an H100's limit"
# Roundest first. Each is kept if it has room beside those before it.
_TICKS = (1, 2, 0.5, 10, 0.1, 1.5, 0.75, 5, 0.25, 100, 0.01, 1e-4, 0.001, 3, 1.25, 1.1, 0.9)


def speedups(
    results: Source, ax: Axes | None = None, *, classes: Iterable[str] | None = None
) -> Figure:
    """A row for each class: its shapes, their geometric mean, and the most that the card allows.

    `results` is the path of `streamk bench`'s JSON, or its parsed contents.
    """
    device, timings = read_results(results, classes)
    figure, (ax,) = panels(ax, 1, 1.7 + 0.27 * max(len(timings), 2))
    rows, groups = np.arange(len(timings)), list(timings.values())
    each = [timing.speedup for group in groups for timing in group]
    means = [geometric_mean(timing.speedup for timing in group) for group in groups]
    limits = [geometric_mean(timing.best_speedup for timing in group) for group in groups]
    # A class's shapes are spread down its row, so that equal ones do not hide each other.
    places = [
        row + np.linspace(-0.3, 0.3, len(group) + 2)[1:-1] for row, group in enumerate(groups)
    ]
    lines = [
        *ax.plot(each, np.concatenate(places), "o", c=BLUE, ms=4, mew=0, alpha=0.6, label="shape"),
        *ax.plot(means, rows, "D", c=INK, ms=6, mec="white", mew=0.6, label="geometric mean"),
        *ax.plot(limits, rows, "|", c=VERMILION, ms=14, mew=2, label=_LIMIT),
    ]
    _scale_speedups(ax, "x", each + limits)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_yticks(rows, [short(name) for name in timings], size=SMALL, parse_math=False)
    figures = ax.secondary_yaxis("right")
    figures.set_yticks(rows, [_figure(mean) for mean in means], size=SMALL)
    figures.set_ylabel("mean")
    ax.grid(alpha=0.3)
    set_title(ax, f"Speed-up by class on {short(device)}")
    add_legend(ax, [(line, str(line.get_label())) for line in lines])
    return figure


def intensity(
    results: Source, ax: Axes | None = None, *, classes: Iterable[str] | None = None
) -> Figure:
    """Each product's speed-up against its operations a byte, with a stem to its limit.

    `results` is as for `speedups`. The `quantize` and `model` classes are not one product,
    and are left out.
    """
    device, timings = read_results(results, classes)
    groups = {name: [each for each in group if each.n] for name, group in timings.items()}
    groups = {name: group for name, group in groups.items() if group}
    if not groups:
        raise ValueError("these results hold no products, and so no arithmetic intensity")
    figure, (ax,) = panels(ax, 1, 5.2 + 0.05 * len(groups))
    key: list[tuple[Artist, str]] = []
    for index, (name, group) in enumerate(groups.items()):
        points = [_intensity(each) for each in group], [each.speedup for each in group]
        (line,) = ax.plot(*points, ls="", ms=5, mew=0.3, mec="white", zorder=3, **series(index))
        key.append((line, short(name)))
    products = [each for group in groups.values() for each in group]
    x, got, best = np.array([(_intensity(p), p.speedup, p.best_speedup) for p in products]).T
    ax.vlines(x, got, best, colors=GREY, lw=0.5, alpha=0.3)
    (limits,) = ax.plot(x, best, "_", c=GREY, ms=6, mew=1.2, label=_LIMIT)
    key.append((limits, "at an H100's limit"))
    ax.set(xscale="log", xlabel="arithmetic intensity (operations a byte)")
    margin = max(1.5, np.sqrt(20 * x.min() / x.max()))  # so that a power of ten is in sight
    ax.set_xlim(x.min() / margin, x.max() * margin)
    if x.max() < 100 * x.min():
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.xaxis.set_minor_formatter("")
    _scale_speedups(ax, "y", [*got, *best])
    ax.grid(alpha=0.3)
    set_title(ax, f"Speed-up against arithmetic intensity on {short(device)}")
    add_legend(ax, key)
    return figure


def _figure(speedup: float) -> str:
    return f"{speedup:.2f}" if speedup >= 0.1 else f"{speedup:.2g}"


def _intensity(timing: Timing) -> float:
    """Operations over the bytes of both operands and the result.

    A batch, or a pair of gradients, has the intensity of one of its products.
    """
    problem = linear_problem(timing.m, timing.n, timing.k, timing.a, timing.b)
    moved = problem.a.nbytes + timing.active_experts * problem.b.nbytes + problem.out.nbytes
    return 2 * problem.m * problem.n * problem.k / moved


def _scale_speedups(ax: Axes, name: str, values: list[float]) -> None:
    """Logarithmic near 1 and tighter far from it, so that 0.95 shows beside 0.001."""

    def forward(speedup: Any) -> Any:
        return np.arcsinh(np.log2(np.maximum(speedup, 1e-30)))

    def inverse(place: Any) -> Any:
        return np.exp2(np.sinh(np.clip(place, -6, 6)))

    ends = forward([min(*values, 0.75), max(*values, 1.25)])
    limits = inverse(ends + np.array([-0.04, 0.04]) * np.ptp(ends))
    getattr(ax, f"set_{name}scale")("function", functions=(forward, inverse))
    ax.set(**{f"{name}lim": limits, f"{name}label": _SPEEDUP})
    axis = ax.xaxis if name == "x" else ax.yaxis
    ticks: list[float] = []
    for tick in _TICKS:
        if all(abs(forward(tick) - forward(kept)) > 0.07 * np.ptp(ends) for kept in ticks):
            ticks.append(tick)
    axis.set_major_locator(FixedLocator(sorted(ticks)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")
    (ax.axvline if name == "x" else ax.axhline)(1, color=INK, lw=0.8, zorder=1)
