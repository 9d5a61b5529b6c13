"""A case's result, and the JSON of `streamk bench` read back. No torch."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..dtypes import Dtype, dtype_named
from ..schedulers.space import MAX_DIMENSION, whole_number

FORMAT = 1

Source = str | os.PathLike[str] | Mapping[str, Any]


class Result(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str
    layout: str
    tile: tuple[int, ...] | None
    policy: str | None
    h100_limit_us: float
    peer: str
    ours_us: float
    peer_us: float
    details: Mapping[str, object] | None = None  # the keys that only some classes have

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us


class Timing(NamedTuple):
    m: int
    n: int  # 0 for what is not one product: quantize, or a model
    k: int
    a: Dtype
    b: Dtype
    speedup: float
    best_speedup: float  # had ours run at an H100's limit
    active_experts: int = 1  # the matrices of b that the M rows read between them


def read_results(
    source: Source, classes: Iterable[str] | None = None
) -> tuple[str, dict[str, list[Timing]]]:
    """The device's name, and the timings of `classes` or of all, from a path or parsed JSON."""
    place = "the results" if isinstance(source, Mapping) else os.fspath(source)
    try:
        saved = source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
    except ValueError as error:
        raise ValueError(f"{place} is not JSON: {error}") from error
    if not isinstance(saved, Mapping) or not isinstance(saved.get("classes"), Mapping):
        raise ValueError(f"{place}: not written by streamk bench, whose JSON has 'classes'")
    if saved.get("format") != FORMAT:
        raise ValueError(f"{place}: format {saved.get('format')!r}, but only {FORMAT} can be read")
    found = saved["classes"]
    names = [classes] if isinstance(classes, str) else list(found if classes is None else classes)
    if not names:
        raise ValueError(f"{place}: there is no class to draw")
    if unknown := [name for name in names if name not in found]:
        raise ValueError(f"{place}: no class {unknown[0]!r}; choose from {', '.join(found)}")
    timings = {name: _timings(found[name], f"{place}, class {name!r}") for name in names}
    return str(saved.get("device", "an unnamed device")), timings


def _timings(saved: Any, place: str) -> list[Timing]:
    rows = saved.get("shapes") if isinstance(saved, Mapping) else None
    if not isinstance(rows, list) or not rows:
        raise ValueError(f"{place} has no shapes")
    timings = []
    for number, row in enumerate(rows, 1):
        try:
            timings.append(_timing(row))
        except KeyError as error:
            raise ValueError(f"{place}, shape {number} has no {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"{place}, shape {number}: {error}") from error
    return timings


def _timing(row: Mapping[str, Any]) -> Timing:
    m, n, k = (whole_number(name, row[name], int(name != "n"), MAX_DIMENSION) for name in "mnk")
    a, _, b = str(row["dtype"]).partition(" x ")
    ours, peer, limit = (_time(name, row[name]) for name in ("ours_us", "peer_us", "h100_limit_us"))
    active = whole_number("active_experts", row.get("active_experts", 1), 1, MAX_DIMENSION)
    return Timing(m, n, k, dtype_named(a), dtype_named(b or a), peer / ours, peer / limit, active)


def _time(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return value
