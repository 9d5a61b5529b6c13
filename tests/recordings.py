"""Results of the Hopper kernel, recorded on an H100 by `python tests/recordings.py`.

A recording holds its own units, so a change to the planner or to a policy leaves it valid. A change
to the order of summation calls for a new one.
"""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import torch
from operands import FP32, HAS_HOPPER, PAIRS

import streamk
from streamk.schedulers.coverage import FIELDS

PATH = Path(__file__).with_name("recordings.json")
SHAPE = M, N, K = 24, 200, 1500


def operands(dtypes):
    """From NumPy's frozen generator, so that they are the same under every version."""
    random = np.random.RandomState(0)
    a, b = (
        random.randint(-(2**12), 2**12, shape) * 2.0 ** random.randint(-22, -9, shape)
        for shape in [(M, K + 4), (N, K + 4)]
    )
    return [torch.tensor(x, dtype=FP32).to(d) for x, d in zip((a, b), PAIRS[dtypes], strict=True)]


def product(multiply, dtypes, device, **options):
    a, b = (each.to(device)[:, :K] for each in operands(dtypes))
    return multiply(a, b.T, out_dtype=FP32, **options)


def digest(c):
    return hashlib.sha256(c.cpu().numpy().astype("<f4").tobytes()).hexdigest()


def record():
    assert HAS_HOPPER, "recording needs an H100"
    sums = [(name, False) for name in ("fp16", "bf16", "bf16xfp8", "fp8", "bf8")]
    sums += [("fp8", True), ("bf8", True)]
    cuts = [("data_parallel", 2), ("stream_k", 7), ("split_k", 24)]
    lines = []
    for (dtypes, fast_accum), (policy, workers) in itertools.product(sums, cuts):
        options = {"policy": policy, "workers": workers, "fast_accum": fast_accum}
        schedule = product(streamk.plan, dtypes, "cuda", **options).schedule
        case = {
            "dtypes": dtypes,
            **options,
            "tile": schedule.tile,
            "units": schedule.units[list(FIELDS)].tolist(),
            "sha256": digest(product(streamk.matmul, dtypes, "cuda", **options)),
        }
        lines.append(json.dumps(case, separators=(",", ":")))
    PATH.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    record()
