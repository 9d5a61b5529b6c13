"""A benchmark's results, as JSON and as a table."""

import statistics
from typing import Any

import torch
from rich.table import Table

from ..explanation import sides
from .results import FORMAT, Result

_COUNTS = {"batch": "B", "experts": "G"}


def to_json(results: dict[str, list[Result]], seed: int, device: torch.device) -> dict[str, Any]:
    versions = {"torch": torch.__version__}
    if device.type == "cuda":
        import triton

        versions["triton"] = triton.__version__
    return {
        "format": FORMAT,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "versions": versions,
        "seed": seed,
        "classes": {
            name: {
                "speedup": _mean(members),
                "shapes": [_saved(each) for each in members],
            }
            for name, members in results.items()
        },
    }


def to_table(results: dict[str, list[Result]]) -> Table:
    table = _table(("class", "peer"), ("shapes", "speed-up", "worst", "at MxNxK"))
    table.caption = "speed-up: the peer's time over ours"
    for name, members in results.items():
        worst = min(members, key=lambda result: result.speedup)
        figures = str(len(members)), f"{_mean(members):.2f}", f"{worst.speedup:.2f}"
        peers = ", ".join(dict.fromkeys(each.peer for each in members))
        table.add_row(name, peers, *figures, _sizes(worst))
    return table


def to_rows(results: list[Result]) -> Table:
    """A row for each shape."""
    table = _table(("MxNxK", "dtype", "layout", "policy"), ("our us", "peer us", "speed-up"))
    for each in results:
        figures = f"{each.ours_us:,.1f}", f"{each.peer_us:,.1f}", f"{each.speedup:.2f}"
        table.add_row(_sizes(each), each.dtype, each.layout, each.policy, *figures)
    return table


def _table(left: tuple[str, ...], right: tuple[str, ...]) -> Table:
    """In a narrow terminal, cells fold and lose nothing. The shape stays on one line."""
    table = Table(box=None, collapse_padding=True, pad_edge=False)
    for heading in left + right:
        table.add_column(
            heading,
            justify="left" if heading in left else "right",
            overflow="fold",
            no_wrap="MxNxK" in heading,
        )
    return table


def _saved(result: Result) -> dict[str, Any]:
    fields = result._asdict()
    details = fields.pop("details") or {}
    return {**fields, **details, "speedup": result.speedup}


def _sizes(result: Result) -> str:
    details = result.details or {}
    counts = [f"{letter}={details[key]}" for key, letter in _COUNTS.items() if key in details]
    return " ".join([sides(size for size in result[:3] if size), *counts])


def _mean(results: list[Result]) -> float:
    return statistics.geometric_mean(result.speedup for result in results)
