"""The catalogue of kernels. From the repository's root:

python -m tools.catalogue measure FOLDER    # on a Hopper GPU, with Nsight Compute
python -m tools.catalogue write FOLDER      # anywhere: docs/kernels.md
"""

import json
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import triton
import typer

from streamk import devices
from streamk.cli.flags import best_device
from streamk.cli.outcomes import check_writable, reporting_errors
from streamk.kernels import build
from streamk.schedulers.drafts import drafting

from . import conflicts, page
from .kernels import Kernel, kernels
from .resources import compile_kernel
from .speed import measure_speed

app = typer.Typer(help=__doc__, add_completion=False)
_RECORD, _LOG = "kernels.json", "ncu.csv"


@app.command()
def measure(
    folder: Path,
    ncu: Annotated[str, typer.Option(help="Nsight Compute's command.")] = "ncu",
    seconds: Annotated[float, typer.Option(min=1, help="Profile no kernel after this long.")] = 50,
) -> None:
    """Compile, time and profile every kernel. Each result is saved in FOLDER as it comes."""
    start = time.time()

    def report(done: str) -> None:
        typer.echo(f"{time.time() - start:3.0f} s: {done}", err=True)

    with reporting_errors():
        device = torch.device(best_device().type, 0)
        if not (gpu := devices.gpu_of(device)) or not gpu.is_hopper:
            raise ValueError("the catalogue is measured on a Hopper GPU, and there is none here")
        if not (profiler := shutil.which(ncu)):
            raise ValueError(f"cannot find {ncu}; install Nsight Compute, or give --ncu its path")
        listed = kernels()
        rows = _begin(folder, gpu.name, listed)
        report(f"compiled {len(rows)} kernels")
        _load(listed, device)
        report("loaded them")
        for kernel, row in zip(listed, rows, strict=True):
            row["speed"] = measure_speed(kernel, gpu.sms, device)
            torch.cuda.empty_cache()
            _save(folder, gpu.name, rows)
        report("timed them")
        conflicts.profile(os.path.abspath(profiler), folder / _LOG, start + seconds)
        profiled = sum(map(bool, conflicts.read_conflicts(folder / _LOG, len(rows))))
        if not profiled:
            raise RuntimeError(f"no kernel was profiled; see {folder / _LOG}, or raise --seconds")
        report(f"profiled {profiled} of them")


@app.command("compile")
def compile_only(folder: Path) -> None:
    """Save in FOLDER what needs no GPU: registers, shared memory and spills."""
    with reporting_errors():
        _begin(folder, "sm_90", kernels())


@app.command()
def write(
    folder: Path,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("docs/kernels.md"),
) -> None:
    """Write the page from FOLDER. It marks what a run did not get to."""
    with reporting_errors():
        if not (folder / _RECORD).is_file():
            raise ValueError(f"{folder} has no {_RECORD}; run measure first")
        check_writable(output, [folder / _RECORD, folder / _LOG])
        saved = json.loads((folder / _RECORD).read_text())
        profiled = conflicts.read_conflicts(folder / _LOG, len(saved["rows"]))
        with drafting(output) as draft:
            draft.write_text(page.render(saved["hardware"], saved["rows"], profiled), "utf-8")
    typer.echo(f"The catalogue is in {output}")


def _begin(folder: Path, target: str, listed: list[Kernel]) -> list[page.Row]:
    """Compile into Triton's disk cache, and start the folder's record afresh."""
    folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / _RECORD, [])
    # Threads would queue for the GIL. The server imports torch once, for all its forks.
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload([compile_kernel.__module__])
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), len(listed)), forking) as pool:
        rows = list(map(page.describe, listed, pool.map(compile_kernel, listed)))
    (folder / _LOG).unlink(missing_ok=True)
    _save(folder, target, rows)
    return rows


def _save(folder: Path, target: str, rows: list[page.Row]) -> None:
    hardware = f"{target}, with torch {torch.__version__} and Triton {triton.__version__}"
    with drafting(folder / _RECORD) as draft:
        draft.write_text(json.dumps({"hardware": hardware, "rows": rows}, indent=1) + "\n")


def _load(listed: list[Kernel], device: torch.device) -> None:
    """Triton 3.6 runs a C compiler for each signature's launcher, so this too is in parallel."""
    first, *others = (kernel.variant for kernel in listed)
    build.load(first, device)  # alone, since it starts Triton's driver
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(lambda variant: build.load(variant, device), others))


if __name__ == "__main__":
    app()
