"""From the flags of `streamk plot` to a call of `streamk.plots`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import streamk

from ..plans import Plan
from ..schedulers import POLICIES, Trace
from ..schedulers.policies import TAKE_SPLITS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PRODUCT = {"m", "n", "k", "dtype", "policy", "tile", "workers", "gpu"}
_OF_SCHEDULES = ("compare", "timeline", "tile-map", "load")
# The flags that each figure takes. One drawn from traces takes none.
FIGURES: dict[str, set[str]] = {
    **{name: _PRODUCT | {"splits"} for name in _OF_SCHEDULES},
    "sweep": _PRODUCT | {"along", "metric"},
    "measured": set(),
    "speedups": {"classes"},
    "intensity": {"classes"},
    "errors": {"k", "dtype", "workers", "model", "fast_accum"},
}
# Its planned tiles make a wave and a fifth on an H100, so the policies differ.
_DEFAULT_SHAPE = {"m": 1600, "n": 4096, "k": 14336}
_SWEEP_END, _SWEEP_POINTS = 8192, 128
# Sizes between these would be copied to align them, which buries the policies' lines in spikes.
_SWEEP_STRIDE = 16


def draw(figure: str, files: list[Path], given: dict[str, Any]) -> "Figure":
    """`given` holds the flags that the user set."""
    _check(figure, files, given)
    function = getattr(streamk.plots, figure.replace("-", "_"))
    if figure == "errors":
        return function(**given)
    if figure in ("speedups", "intensity"):
        return function(*files, **given)
    if files:
        traces = [Trace.load(file) for file in files]
        if figure != "compare":
            return function(traces[0])
        by_file = dict(zip(map(str, files), traces, strict=True))
        policies_repeat = len({trace.schedule.policy for trace in traces}) < len(traces)
        return function(by_file if policies_repeat and len(by_file) == len(traces) else traces)
    call: dict[str, Any] = _DEFAULT_SHAPE | given
    policies = call.pop("policy", None)
    if figure == "sweep":
        along = call.pop("along", "m").lower()
        if along not in ("m", "n", "k"):
            raise ValueError(f"--along must be m, n or k, not {along!r}")
        return function(
            **call | {along: _sizes_up_to(given.get(along, _SWEEP_END))}, policies=policies
        )
    if figure == "compare":
        return function(_plans_at_one_tile(policies or list(POLICIES), call))
    if policies and len(policies) > 1:
        raise ValueError(f"{figure} draws one policy; compare and sweep draw several")
    return function(_plan(policies[0] if policies else "auto", call))


def _check(figure: str, files: list[Path], given: dict[str, Any]) -> None:
    if figure in ("sweep", "errors") and files:
        raise ValueError(f"{figure} reads no file, but was given {files[0]}")
    if figure in ("measured", "speedups", "intensity") and not files:
        wanted = "a saved trace" if figure == "measured" else "the JSON of streamk bench"
        raise ValueError(f"{figure} needs a file: {wanted}")
    if len(files) > 1 and figure != "compare":
        raise ValueError(f"{figure} reads one file, but was given {len(files)}")
    from_traces = bool(files) and figure in _OF_SCHEDULES
    if extra := [name for name in given if from_traces or name not in FIGURES[figure]]:
        name = "class" if extra[0] == "classes" else extra[0].replace("_", "-")
        subject = "a trace, which holds its own schedule" if from_traces else figure
        raise ValueError(f"{'-' * min(len(name), 2)}{name} does not apply to {subject}")


def _plan(policy: str, call: dict[str, Any]) -> Plan:
    from ..plots.planning import plan_for

    return plan_for(policy=policy, **call)


def _plans_at_one_tile(policies: list[str], call: dict[str, Any]) -> dict[str, Plan]:
    """At the tile that `auto` would choose, unless one is pinned."""
    splits = call.pop("splits", None)
    if splits and not set(policies) & set(TAKE_SPLITS):
        raise ValueError(f"--splits goes with {' or '.join(TAKE_SPLITS)}")
    call["tile"] = _plan("auto", call).tile
    plans = {}
    for policy in policies:
        plan = _plan(policy, call | {"splits": splits if policy in TAKE_SPLITS else None})
        plans[f"auto ({plan.policy})" if policy == "auto" else policy] = plan
    return plans


def _sizes_up_to(last: int) -> list[int]:
    """A power of two apart, so that they meet the tiles' edges.

    The stride grows with the size. A wide one throughout would step over the first waves, where the
    policies differ most.
    """
    if last <= 2 * _SWEEP_STRIDE:
        return list(range(1, last + 1))
    sizes, size = [], 0
    while size < last:
        reach = min(max(size + 1, _SWEEP_END), last)
        size += max(1 << ((reach - 1) // _SWEEP_POINTS).bit_length(), _SWEEP_STRIDE)
        sizes.append(min(size, last))
    return sizes
