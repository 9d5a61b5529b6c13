"""The emulated error of a product, under its tolerance. The only figure that needs torch."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from streamk.dtypes import PROMOTION_INTERVAL, Dtype, dtype_named
from streamk.schedulers.space import ceil_div, whole_number

from .canvas import GREY, add_legend, panels, series, set_title, short

if TYPE_CHECKING:
    from streamk.emulation.models import Model

_DATA = ("normal", "all-positive")
_SIDE, _STEP = 16, PROMOTION_INTERVAL
_LONGEST_K = 2**18


def errors(
    k: int = 8192,
    *,
    dtype: str = "bf16",
    workers: int = 32,
    model: "Model" = "hopper",
    fast_accum: bool = False,
    axes: Iterable[Axes] | None = None,
) -> Figure:
    """The error of one tile's FP32 result, on two axes: against K, and against workers per tile.

    K doubles up to `k` with one worker. Then the workers double up to `workers`, or as many as
    there are steps. Operands are seeded, and `model` is as for `emulate`.
    """
    k, element = whole_number("k", k, 2 * _STEP, _LONGEST_K), dtype_named(dtype)
    workers = min(whole_number("workers", workers, 2, _LONGEST_K), ceil_div(k, _STEP))
    depths, shares = _doubling(_STEP, k), _doubling(1, workers)
    figure, (left, right) = panels(axes, 2, 4.4, across=True)
    cases = [(depth, 1) for depth in depths] + [(k, share) for share in shares[1:]]
    found = np.array([_worst(*case, element, model, fast_accum) for case in cases])

    for ax, xs, points in (
        (left, depths, found[: len(depths)]),
        (right, shares, found[-len(shares) :]),
    ):
        key: list[tuple[Artist, str]] = []
        for index, data in enumerate(_DATA):
            (error, allowed), style = points[:, index].T, series(index)
            ax.plot(xs, allowed, "--", c=style["color"], label=f"{data}: tolerance")
            key.append((ax.plot(xs, error, ms=5, label=data, **style)[0], data))
        ax.set_xscale("log", base=2)
        ax.set_yscale("log", nonpositive="mask")
        ax.set_ylim(found[found > 0].min() / 2, found.max() * 2)
        ax.xaxis.set_major_locator(LogLocator(2, numticks=7))
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.set_ylabel("error (fraction of |A| @ |B|)")
        ax.grid(alpha=0.3)
        add_legend(ax, [*key, (Line2D([], [], c=GREY, ls="--"), "tolerance")])
    left.set_xlabel("K (elements)")
    right.set_xlabel("workers per tile")
    summed = f"{element.name}{' with fast_accum' * fast_accum}, emulating {short(model)}"
    set_title(left, summed, "1 worker per tile")
    set_title(right, f"K = {k:,}")
    return figure


def _doubling(first: int, last: int) -> list[int]:
    return [*(first << power for power in range(((last - 1) // first).bit_length())), last]


def _worst(
    k: int, workers: int, dtype: Dtype, model: "Model", fast_accum: bool
) -> list[tuple[float, float]]:
    """For each of `_DATA`: (error, tolerance) over |A| @ |B|, where the two come closest."""
    import torch

    from streamk import emulate, plan, testing
    from streamk.torch_dtypes import to_torch

    # One product serves both kinds of data, each in a block on its diagonal.
    values = torch.randn(2, _SIDE, k, generator=torch.Generator().manual_seed(0))
    a, w = torch.cat([values, values.abs()], 1).to(to_torch(dtype))
    options: dict[str, Any] = {"tile": (len(a), len(w), _STEP), "policy": "stream_k"}
    options |= {"workers": workers, "fast_accum": fast_accum, "out_dtype": torch.float32}
    c, chosen = emulate(a, w.T, model, **options), plan(a, w.T, **options)
    exact, magnitude = a.double() @ w.double().T, a.double().abs() @ w.double().abs().T
    rtol, atol = testing.tolerance(
        k,
        a.dtype,
        c.dtype,
        magnitude=magnitude,
        workers_per_tile=workers,
        fast_accum=fast_accum,
        longest_unit=min(int(chosen.schedule.steps_per_worker.max()) * _STEP, k),
        tf32=chosen.problem.tf32,
    )
    both = torch.stack([(c - exact).abs(), rtol * exact.abs() + atol]) / magnitude
    blocks = both[:, :_SIDE, :_SIDE].flatten(1), both[:, _SIDE:, _SIDE:].flatten(1)
    return [tuple(block[:, (block[0] / block[1]).argmax()].tolist()) for block in blocks]
