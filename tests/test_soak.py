"""tools/soak.py runs the protocols that it names, counts what is wrong, and can be sabotaged."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import streamk
from streamk.schedulers import Row, encode

ROOT = Path(__file__).parents[1]


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


@pytest.mark.parametrize("kernel", ["hopper", "portable"])
def test_each_case_runs_the_protocol_that_it_names(tool, kernel):
    races = tool("races")
    for case in races.cases(kernel):
        plan = races.plan_of(case)
        rows = Row(*encode(plan.schedule, plan.reduction, sliced=True).rows.T)
        found = {
            "heap": plan.reduction == "fixup" and (rows.gathers > 0).any(),
            "deep": ((rows.gathers > 0) & (rows.slot >= 0)).any(),
            "sliced": (rows.gathers < 0).any(),
            "atomic": rows.opens.any(),
            "clusters": plan.cluster.size > 1 and plan.slots,
        }
        assert all(found[word] for word in case.protocol.split()), case


def test_a_job_counts_the_launches_that_wrote_nothing(tool, kernel_device):
    races = tool("races")
    job = races.Job(races.cases("portable")[0]._replace(launches=2), kernel_device)
    job.run()
    assert job.wrong == 0
    with mock.patch.object(streamk, "matmul"):
        job.run()
    assert job.wrong == 2


def test_new_shapes_are_checked(tool):
    shapes = tool("growth").Shapes("cpu")
    shapes.run(20)
    assert shapes.wrong == 0
    with mock.patch.object(streamk, "matmul", lambda a, b, **_: torch.ones(len(a), b.shape[1])):
        shapes.run(3)
    assert shapes.wrong == 3


def test_sabotage_changes_the_compiled_kernel_and_bounds_its_waits():
    pytest.importorskip("triton")
    code = f"""
import sys
sys.path += [{str(ROOT)!r}, {str(ROOT / "tools")!r}]
import races, sabotage
from triton.backends.compiler import GPUTarget
from streamk.kernels import build, hopper
sabotage.apply(sabotage.Sabotage)
atomic = next(case for case in races.cases("hopper") if case.protocol == "atomic")
variant = hopper.Variant.of(races.plan_of(atomic))
print(build.compile_variant(variant, GPUTarget("cuda", 90, 32)).asm["ptx"])
"""
    ptx = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    order = " ".join(re.findall(r"nanosleep|bar\.sync|relaxed\.add\.(?:v4|u32)", ptx))
    assert re.search(r"nanosleep( relaxed\.add\.v4)+ relaxed\.add\.u32", order)
    polls = re.findall(r"ld\.global\.gpu\.acquire.*?\bbra\b", ptx, re.DOTALL)
    assert polls
    assert all(re.search(r"setp\S+\s+%p\d+, %r\d+, 409[56];", poll) for poll in polls)
