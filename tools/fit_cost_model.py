"""Fit the cost model's constants to a Hopper GPU. Needs SciPy.

python tools/fit_cost_model.py sweep sweep.jsonl --seed 1    # times candidates, on the GPU
python tools/fit_cost_model.py fit sweep.jsonl               # prints the constants for constants.py
python tools/fit_cost_model.py judge --seed 0                # times the choice, on the GPU
"""

import functools
import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from rich.progress import track
from scipy.optimize import least_squares

from streamk import cost, fitting, gpus, planner, ranking, screening
from streamk.arguments import read_call
from streamk.bench import timing
from streamk.bench.classes import CLASSES, Setup
from streamk.bench.duel import allowing_tf32
from streamk.bench.products import Product
from streamk.constants import FITTED, Constants
from streamk.explanation import sides
from streamk.inputs import Inputs
from streamk.kernel_shapes import HopperShape
from streamk.launch import Launch
from streamk.options import Options
from streamk.plans import Candidate, Plan
from streamk.problem import Problem
from streamk.schedulers import policies
from streamk.schedulers.clusters import Cluster

app = typer.Typer(help=__doc__, add_completion=False)
SWEPT = [
    name
    for name, each in CLASSES.items()
    if isinstance(each.setup, Setup)
    and not name.startswith(("host", "ragged-padded", "corpus-fixed", "cost", "invariant"))
]
# Left free, these drift past what the hardware allows, and the model extrapolates badly.
BOUNDS = {
    "tensor_slowdown": (1, 2),
    "memory_slowdown": (1, 2),
    "promoted_slowdown": (1, 1.5),
    "l2_in_step": (0.7, 1.5),
    "promoted_alone": (1.8, 3),
    "registers_alone": (2, 3),
    "strands_alone": (1, 3),
    "l2_out_of_step": (0.3, 1.5),
    "load_per_mb": (3, 20),
    "load_latency": (0.2, 2),
    "cluster_slowdown": (0.9, 1.2),
    "shared_load": (0.5, 1.1),
    "sm_corner": (2, 16),
    "chip_corner": (3, 16),
}
Record = dict[str, Any]


@app.command()
def sweep(output: Path, seed: int = 1, count: int = 24, candidates: int = 40) -> None:
    """Time the candidates that the model ranks best, on shapes of the benchmark's classes."""
    cases = [(name, shape) for name in SWEPT for shape in CLASSES[name].shapes(name, seed, count)]
    with output.open("a") as lines:
        for name, shape in track(cases, "Sweeping"):
            print(json.dumps(measure(name, shape, candidates)), file=lines, flush=True)
            torch.cuda.empty_cache()


@app.command()
def judge(name: str = "corpus", seed: int = 0, count: int = 24, candidates: int = 100) -> None:
    """The planner's choice against the fastest of a sweep. Give a seed it was not fitted to."""
    shares = []
    for shape in CLASSES[name].shapes(name, seed, count):
        product = _product(name, shape, "cuda")
        calls = _calls(product)
        best = min(_timed(product.plan, calls, candidates), key=lambda pair: pair[0])[1]
        # The fastest of many single timings is lucky, so both are timed afresh.
        pair = [_replay(product.plan, each, calls) for each in (best, product.plan.candidates[0])]
        best_us, chosen_us = timing.interleave([each.microseconds for each in pair])
        shares.append(min(best_us / chosen_us, 1))
        print(f"{sides(shape)}: {chosen_us:.1f} us, and the fastest {best_us:.1f}", flush=True)
        torch.cuda.empty_cache()
    print(
        f"The choice has {geometric_mean(shares):.3f} of its speed, and {min(shares):.2f} at worst"
    )


def measure(name: str, shape: tuple[int, int, int], candidates: int) -> Record:
    product = _product(name, shape, "cuda")
    runs = [
        (us, astuple(each.kernel_shape), each.policy, each.splits, each.cluster)
        for us, each in _timed(product.plan, _calls(product), candidates)
    ]
    return {"class": name, "shape": shape, "gpu": product.plan.gpu, "runs": runs}


def _calls(product: Product) -> list[tuple[Inputs]]:
    arguments = (product.arguments(*operands) for operands in product.ours.operand_sets())
    return [(read_call(a, b, **options)[1],) for a, b, options in arguments]


def _timed(plan: Plan, calls: list[tuple[Inputs]], count: int) -> Iterator[tuple[float, Candidate]]:
    for candidate in ranked(plan, count):
        replay = _replay(plan, candidate, calls)
        time.sleep(min(timing.REST_SECONDS, replay.microseconds() * len(calls) * 4e-6))
        yield replay.microseconds(), candidate


def _replay(plan: Plan, candidate: Candidate, calls: list[tuple[Inputs]]) -> timing.Replay:
    shape = candidate.kernel_shape
    schedule = planner.schedule_of(candidate, plan.problem.space(shape.tile), plan.workers)
    own = replace(plan, kernel_shape=shape, schedule=schedule, cluster=candidate.cluster)
    launch = Launch(own, calls[0][0].a.device, shape=plan.problem.out.shape)
    return timing.Replay(functools.partial(launch.run, out=None), calls)


def ranked(plan: Plan, count: int) -> list[Candidate]:
    """A model's lesser deals are marked down, so that many kernel shapes are tried."""
    problem, gpu, workers = plan.problem, plan.gpu, plan.workers
    kernels = fitting.hopper_shapes(problem, plan.promotes)
    order, candidates = screening.screened(problem, gpu, kernels, workers, screening.Freedom()), []
    for shape, cluster, step in itertools.islice(order, 2 * count):
        model = cost.Model(problem, gpu, shape, workers, cluster=cluster, step=step)
        choices = [*ranking.choices(model.space, model.workers, Options())][::-1]
        deals = {policies.deal(model.space, model.workers, *each): each for each in choices}
        candidates += [
            Candidate(model.estimate(deal), shape, *named, deal, cluster)
            for deal, named in deals.items()
        ]
    entries, seen = [], Counter[object]()
    for candidate in sorted(candidates, key=lambda each: each.estimate):
        shape = candidate.kernel_shape
        likes = shape.widest, (shape,), (shape.widest, candidate.policy, candidate.cluster)
        markdown = 1 + 0.025 * sum(seen[each] for each in likes)
        entries.append((candidate.estimate.total * markdown, candidate))
        seen.update(likes)
    return [entry for _, entry in sorted(entries, key=lambda pair: pair[0])[:count]]


def _product(name: str, shape: tuple[int, int, int], device: str) -> Product:
    setup = CLASSES[name].setup
    assert isinstance(setup, Setup)
    with allowing_tf32():
        return Product(shape, setup._replace(quantizes=False), torch.device(device))


@functools.cache
def _problem(name: str, shape: tuple[int, int, int]) -> Problem:
    return _product(name, shape, "meta").plan.problem


@app.command()
def fit(sweeps: list[Path]) -> None:
    """Fit to the log of the times, and report what the planner's choice loses to the best run."""
    records = [json.loads(line) for sweep in sweeps for line in sweep.read_text().splitlines()]
    low, high = np.log([BOUNDS.get(name, (1e-4, 1e4)) for name in Constants._fields]).T
    start = np.log(FITTED).clip(low + 0.01, high - 0.01)

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        constants = Constants(*np.exp(logs).tolist())
        # A weak pull to the start keeps in place the constants that the sweep says little about.
        return np.concatenate(
            [*(_errors(each, constants) for each in records), (logs - start) / 12]
        )

    solution = least_squares(
        residuals, start, bounds=(low, high), loss="soft_l1", f_scale=0.05, max_nfev=8
    )
    constants = Constants(*(float(f"{value:.3g}") for value in np.exp(solution.x)))
    for name, value in constants._asdict().items():
        print(f"{name}: float = {value}")
    shares = defaultdict(list)
    for record in records:
        measured = _measured(record)
        chosen = measured[_predicted(record, constants).argmin()]
        shares[record["class"]].append(measured.min() / chosen)
    for name, values in shares.items():
        print(f"{name}: the choice has {geometric_mean(values):.3f} of the best run's speed")


def _measured(record: Record) -> NDArray[np.float64]:
    return np.array([run[0] for run in record["runs"]])


def _predicted(record: Record, constants: Constants) -> NDArray[np.float64]:
    problem, gpu = _problem(record["class"], tuple(record["shape"])), gpus.Gpu(*record["gpu"])
    model = functools.cache(
        lambda kernel, cluster: cost.Model(problem, gpu, kernel, gpu.sms, constants, cluster)
    )
    totals = []
    for _, (consumers, rows, widths, *rest), policy, splits, cluster in record["runs"]:
        priced = model(HopperShape(consumers, rows, tuple(widths), *rest), Cluster(*cluster))
        deal = policies.deal(priced.space, priced.workers, policy, splits)
        totals.append(priced.estimate(deal).total)
    return np.array(totals)


def _errors(record: Record, constants: Constants) -> NDArray[np.float64]:
    """Ranking the fast runs is what matters, so slow runs and a shape's common error weigh less."""
    measured = _measured(record)
    weights = np.maximum(np.exp(2.5 * (1 - measured / measured.min())), 0.3)
    errors = np.log(_predicted(record, constants) / measured)
    errors -= 0.6 * np.average(errors, weights=weights**2)
    return np.asarray(errors * weights * 6 / np.linalg.norm(weights))


if __name__ == "__main__":
    app()
