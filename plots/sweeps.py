"""Efficiency or predicted time as one size of the product grows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streamk.plans import Plan
from streamk.schedulers import Policy
from streamk.schedulers.space import Tile

from .canvas import add_legend, counted, panels, series, set_title, short, whole_ticks
from .planning import plan_for
from .subjects import sides

Sizes = int | Iterable[int]

_LABELS = {"efficiency": "efficiency (%)", "time": "predicted time (µs)"}
_POLICIES = {
    "efficiency": ("data_parallel", "stream_k"),
    "time": ("data_parallel", "stream_k", "hybrid", "auto"),
}
_MARKS = 8
_DASHES = ("-", "-", "--", ":", "-.")


def sweep(
    m: Sizes,
    n: Sizes,
    k: Sizes,
    *,
    metric: str = "efficiency",
    policies: Iterable[Policy] | None = None,
    tile: Tile | None = None,
    workers: int | None = None,
    dtype: str = "bf16",
    gpu: str = "h100",
    ax: Axes | None = None,
) -> Figure:
    """A line for each policy, against whichever of `m`, `n` and `k` is a sequence of sizes.

    `metric` is "efficiency", or "time" for the cost model's prediction. With no `tile`, efficiency
    keeps the one planned for the largest size, and time plans one for each size, as `matmul` does.
    """
    if metric not in _LABELS:
        raise ValueError(f"unknown metric {metric!r}; choose {' or '.join(_LABELS)}")
    shape: dict[str, Any] = {"m": m, "n": n, "k": k}
    swept = [name for name, size in shape.items() if isinstance(size, Iterable)]
    if len(swept) != 1:
        raise ValueError("exactly one of m, n and k must be a sequence of sizes to sweep")
    (along,) = swept
    sizes = sorted(set(shape[along]))
    if policies is None:
        policies = _POLICIES[metric]
    chosen = [policies] if isinstance(policies, str) or callable(policies) else list(policies)
    if not sizes or not chosen:
        raise ValueError("a sweep needs at least one size and one policy")
    if metric == "time" and any(map(callable, chosen)):
        raise ValueError("the cost model prices only the built-in policies; sweep the efficiency")

    def plan(size: int, policy: Policy) -> Plan:
        call: dict[str, Any] = shape | {
            along: size,
            "policy": policy,
            "tile": tile,
            "workers": workers,
        }
        return plan_for(dtype=dtype, gpu=gpu, any_tile=metric != "time", **call)

    largest = plan(sizes[-1], "auto")
    if metric == "efficiency":
        tile = largest.tile
    lines = [[_value(plan(size, policy), metric) for size in sizes] for policy in chosen]

    figure, (ax,) = panels(ax, 1, 4.4)
    key: list[tuple[Artist, str]] = []
    for index, (policy, values) in enumerate(zip(chosen, lines, strict=True)):
        # Policies often agree, so each line has its own dashes, and its marks at other sizes.
        places = (np.arange(_MARKS) + index / len(chosen)) / _MARKS
        marked = np.searchsorted(sizes, sizes[0] + places * (sizes[-1] - sizes[0]))
        marks: dict[str, Any] = {"ms": 4.5, "markevery": np.unique(marked)}
        (line,) = ax.plot(sizes, values, ls=_DASHES[index % len(_DASHES)], **series(index), **marks)
        name = policy if isinstance(policy, str) else plan(sizes[0], policy).policy
        key.append((line, short(name)))
    ax.set(xlabel=f"{along.upper()} (elements)", ylabel=_LABELS[metric])
    ax.set_ylim(0, 104 if metric == "efficiency" else None)
    ax.grid(alpha=0.3)
    whole_ticks(ax.xaxis)
    set_title(
        ax,
        f"{sides(*(shape | {along: along.upper()}).values())} in {dtype}, "
        f"{f'tile {sides(*tile)}' if tile else 'each size at its planned tile'}, "
        f"{counted(largest.workers, 'worker')} of {largest.gpu.name}",
    )
    add_legend(ax, key)
    return figure


def _value(plan: Plan, metric: str) -> float:
    return plan.candidates[0].estimate.total if metric == "time" else 100 * plan.schedule.efficiency
