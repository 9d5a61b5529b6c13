"""Cut a GEMM into units and deal them to workers. NumPy only."""

from .policies import POLICIES
from .schedules import Policy, Schedule, schedule
from .space import IterationSpace
from .table import Row, Table, encode
from .traces import Trace

__all__ = [
    "POLICIES",
    "IterationSpace",
    "Policy",
    "Row",
    "Schedule",
    "Table",
    "Trace",
    "encode",
    "schedule",
]
