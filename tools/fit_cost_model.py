"""Fit the cost model's constants to a Hopper GPU. Needs SciPy.

python tools/fit_cost_model.py sweep sweep.jsonl --seed 1    # times candidates, on the GPU
python tools/fit_cost_model.py fit sweep.jsonl               # prints the constants for cost.py
"""

import functools
import json
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from rich.progress import track
from scipy.optimize import least_squares

import streamk
from streamk import cost, dtypes, gpus, planner
from streamk.bench import timing
from streamk.bench.classes import CLASSES
from streamk.bench.duel import Duel
from streamk.kernel_shapes import hopper_shapes
from streamk.options import Options
from streamk.problem import Matrix, Problem
from streamk.schedulers import policies

app = typer.Typer(help=__doc__, add_completion=False)
SWEPT = ("large", "decode", "waves", "deep", "corpus", "fp8-large", "fp8-decode")
# Left free, these drift past what the hardware allows, and the model extrapolates badly.
BOUNDS = {
    "tensor_slowdown": (1, 2),
    "memory_slowdown": (1, 2),
    "l2_in_step": (0.3, 1.5),
    "l2_out_of_step": (0.3, 2.5),
    "chip_corner": (3, 16),
}
Record = dict[str, Any]


@app.command()
def sweep(output: Path, seed: int = 1, count: int = 24, candidates: int = 40) -> None:
    """Time the candidates that the model ranks best, on shapes of the benchmark's classes."""
    cases = [(name, shape) for name in SWEPT for shape in CLASSES[name].shapes(name, seed, count)]
    with output.open("a") as lines:
        for name, shape in track(cases, "Sweeping"):
            duel = Duel(shape, CLASSES[name].dtype, torch.device("cuda"), b_row_major=False)
            problem, gpu = duel.plan.problem, duel.plan.gpu
            priced = {}
            for kernel in hopper_shapes(problem.a.dtype.itemsize):
                model = cost.Model(problem, gpu, kernel, gpu.sms)
                for policy, splits in planner.choices(model.space, gpu.sms, Options()):
                    deal = policies.deal(model.space, gpu.sms, policy, splits)
                    priced[kernel.tile, deal] = (
                        model.estimate(deal).total,
                        kernel.tile,
                        policy,
                        splits,
                    )
            sets, runs = duel.operand_sets(), []
            for _, tile, policy, splits in sorted(priced.values())[:candidates]:
                call = functools.partial(streamk.matmul, tile=tile, policy=policy, splits=splits)
                replay = timing.Replay(call, sets)
                time.sleep(timing.REST_SECONDS)
                runs.append((replay.microseconds(), tile, policy, splits))
            record = {"class": name, "shape": shape, "dtype": problem.a.dtype, "gpu": gpu}
            print(json.dumps({**record, "runs": runs}), file=lines, flush=True)
            torch.cuda.empty_cache()


@app.command()
def fit(sweeps: list[Path]) -> None:
    """Fit to the log of the times, and report what the planner's choice loses to the best run."""
    records = [json.loads(line) for sweep in sweeps for line in sweep.read_text().splitlines()]
    low, high = np.log([BOUNDS.get(name, (1e-4, 1e4)) for name in cost.Constants._fields]).T
    start = np.log(cost.FITTED).clip(low + 0.01, high - 0.01)

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        constants = cost.Constants(*np.exp(logs).tolist())
        # A weak pull to the start keeps in place the constants that the sweep says little about.
        return np.concatenate(
            [*(_errors(each, constants) for each in records), (logs - start) / 12]
        )

    solution = least_squares(
        residuals, start, bounds=(low, high), loss="soft_l1", f_scale=0.05, max_nfev=15
    )
    constants = cost.Constants(*(float(f"{value:.3g}") for value in np.exp(solution.x)))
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


def _predicted(record: Record, constants: cost.Constants) -> NDArray[np.float64]:
    (m, n, k), dtype, gpu = record["shape"], dtypes.Dtype(*record["dtype"]), record["gpu"]
    gpu = gpus.Gpu(gpu[0], tuple(gpu[1]), *gpu[2:])
    a, b = Matrix(dtype, (m, k), (k, 1)), Matrix(dtype, (k, n), (1, k))
    problem = Problem(a, b, Matrix(dtypes.BF16, (m, n), (n, 1)))
    shapes = hopper_shapes(dtype.itemsize)
    models = {shape.tile: cost.Model(problem, gpu, shape, gpu.sms, constants) for shape in shapes}
    totals = []
    for _, tile, policy, splits in record["runs"]:
        model = models[tuple(tile)]
        totals.append(model.estimate(policies.deal(model.space, gpu.sms, policy, splits)).total)
    return np.array(totals)


def _errors(record: Record, constants: cost.Constants) -> NDArray[np.float64]:
    """Ranking the fast runs is what matters, so slow runs and a shape's common error weigh less."""
    measured = _measured(record)
    weights = np.maximum(np.exp(2.5 * (1 - measured / measured.min())), 0.3)
    errors = np.log(_predicted(record, constants) / measured)
    errors -= 0.6 * np.average(errors, weights=weights**2)
    return np.asarray(errors * weights * 6 / np.linalg.norm(weights))


if __name__ == "__main__":
    app()
