"""Figures of schedules, traces and benchmark results. They need no GPU and no display."""

from .accuracy import errors
from .balance import load, tile_map
from .benchmarks import intensity, speedups
from .sweeps import sweep
from .timelines import compare, measured, timeline

__all__ = [
    "compare",
    "errors",
    "intensity",
    "load",
    "measured",
    "speedups",
    "sweep",
    "tile_map",
    "timeline",
]
