"""Traces and benchmark results that no GPU produced, for drawing."""

import numpy as np

from streamk.schedulers import Trace

STEP, GATHER, PUBLISH, EPILOGUE = 0.25, 1.5, 0.5, 1.0


def trace_of(schedule, device="Test GPU"):
    """Units run back to back, except that one waits for the partials it gathers."""
    clocks, ready, times = np.zeros(schedule.workers), {}, []
    units = schedule.units[["worker", "k_begin", "k_end", "parent"]].tolist()
    for index, (worker, k_begin, k_end, parent) in enumerate(units):
        begin = clocks[worker]
        multiplied = begin + STEP * (k_end - k_begin)
        gathered = max(multiplied, ready[index]) + GATHER if index in ready else multiplied
        clocks[worker] = end = gathered + (PUBLISH if parent >= 0 else EPILOGUE)
        ready[parent] = max(ready.get(parent, 0), end)
        times.append((begin, multiplied, gathered, end))
    return Trace(schedule, times, device)


def row(m, n, k, ours_us, peer_us, limit_us, dtype="bf16"):
    times = {"ours_us": ours_us, "peer_us": peer_us, "h100_limit_us": limit_us}
    return {"m": m, "n": n, "k": k, "dtype": dtype, "tile": [64, 64, 64] if n else None, **times}


def results(**classes):
    classes = classes or {
        "large": [row(600, 600, 600, 10, 20, 5), row(300, 300, 300, 10, 80, 5, "fp32")],
        "fp8-weight": [row(100, 200, 400, 4, 6, 2, "bf16 x fp8")],
        "quantize-row": [row(4096, 0, 4096, 20, 18, 15)],
        "emulate-hopper": [row(128, 128, 128, 5000, 5, 2.5, "fp8")],
    }
    shapes = {name: {"shapes": rows} for name, rows in classes.items()}
    return {"format": 1, "device": "Test GPU", "classes": shapes}
