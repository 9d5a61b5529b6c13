"""Many small launches of cut tiles, in graphs and eagerly, on streams that compete for the SMs."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import streamk

STREAMS = 4
_TILE = 128, 128, 64
# The planner alone decides on clusters. These are the smallest shapes where it is likely to.
_MAY_CLUSTER = [(512, 1024, 4096), (512, 512, 8192), (512, 1024, 16384), (1024, 2048, 16384)]


class Case(NamedTuple):
    protocol: str
    shape: tuple[int, int, int]
    launches: int  # back to back, each on its own data. Slow cases have few.
    options: dict[str, Any]


def cases(executor: str) -> list[Case]:
    """They share one tile, so each executor compiles only a kernel for each reduction."""

    def case(protocol: str, shape: tuple[int, int, int], launches: int, **options: Any) -> Case:
        return Case(protocol, shape, launches, {"executor": executor, "tile": _TILE, **options})

    found = [
        case("heap", (256, 256, 512), 100, policy="stream_k", workers=7),
        case("deep heap", (128, 128, 16384), 2, policy="stream_k", workers=256),
        case("sliced", (256, 256, 1024), 100, policy="stream_k", workers=30),
        case("atomic", (256, 256, 512), 100, policy="stream_k", workers=14, reduction="atomic"),
    ]
    if executor == "hopper":
        for protocol, reduction in ("clusters", "fixup"), ("atomic clusters", "atomic"):
            tried = (case(protocol, shape, 8, reduction=reduction) for shape in _MAY_CLUSTER)
            found.append(_first_in_cut_clusters(tried))
    return found


def plan_of(case: Case) -> streamk.Plan:
    m, n, k = case.shape
    a, weight = (torch.empty(lines, k, dtype=torch.bfloat16, device="meta") for lines in (m, n))
    return streamk.plan(a, weight.T, "h100", out_dtype=torch.float32, **case.options)


def _first_in_cut_clusters(tried: Iterator[Case]) -> Case:
    for case in tried:
        plan = plan_of(case)
        if plan.cluster.size > 1 and plan.schedule.max_workers_per_tile > 1:
            return case
    raise LookupError(f"the planner runs none of {_MAY_CLUSTER} as cut tiles in clusters")


class Job:
    """A case's launches. Those that give a wrong element are counted on the device.

    Neighbouring launches have different data, and all of it changes sign at every run. So a stale
    partial is wrong, and so is a result that was not written.
    """

    def __init__(self, case: Case, device: str) -> None:
        m, n, k = case.shape
        a, weight = (
            torch.randint(-2, 3, shape, dtype=torch.bfloat16, device=device)
            for shape in [(case.launches, m, k), (n, k)]
        )
        self.case, self._a, self._b = case, a, weight.T
        self._expected = a.float() @ self._b.float()
        self._out = torch.zeros_like(self._expected)
        self.wrong = torch.zeros((), dtype=torch.int64, device=device)

    def run(self) -> None:
        self._a.neg_()
        self._expected.neg_()
        for a, out in zip(self._a, self._out, strict=True):
            streamk.matmul(a, self._b, out=out, **self.case.options)
        self.wrong += (self._out != self._expected).flatten(1).any(1).sum()


class Race:
    """Each stream has a job of every case. All their graphs are captured on one stream."""

    def __init__(self, executors: list[str]) -> None:
        chosen = [case for executor in executors for case in cases(executor)]
        self._streams = [torch.cuda.Stream() for _ in range(STREAMS)]
        self._jobs = [[Job(case, "cuda") for case in chosen] for _ in self._streams]
        self._graphs = {job: _captured(job) for job in itertools.chain(*self._jobs)}
        self._rounds = 0
        self.launches = Counter[tuple[str, str]]()
        for job in self._graphs:  # Each has run once, before its capture.
            self.launches[_label(job)] += job.case.launches
        torch.cuda.synchronize()

    def run_round(self) -> None:
        """Run every job once, and wait. One job of each stream runs eagerly, and they take turns.

        In odd rounds the streams are at different cases, and in even ones at the same.
        """
        count = len(self._jobs[0])
        eager, stagger = divmod(self._rounds, 2)
        for turn in range(count):
            for number, (stream, jobs) in enumerate(zip(self._streams, self._jobs, strict=True)):
                job = jobs[(eager + turn + number * stagger) % count]
                with torch.cuda.stream(stream):
                    # Last, so that the graphs keep the GPU busy while the host makes these calls.
                    if turn == count - 1:
                        job.run()
                    else:
                        self._graphs[job].replay()
                self.launches[_label(job)] += job.case.launches
        self._rounds += 1
        torch.cuda.synchronize()

    def wrong(self) -> Counter[tuple[str, str]]:
        counts = Counter[tuple[str, str]]()
        for job in self._graphs:
            counts[_label(job)] += int(job.wrong)
        return counts


def _captured(job: Job) -> torch.cuda.CUDAGraph:
    job.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job.run()
    return graph


def _label(job: Job) -> tuple[str, str]:
    return job.case.options["executor"], job.case.protocol
