"""Traces: their file, and what the kernels record."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from operands import HAS_GPU, REDUCTIONS, pair
from test_schedulers import scattered
from typer.testing import CliRunner

import streamk
from streamk import schedulers
from streamk.cli import app
from streamk.schedulers import Trace
from streamk.schedulers.table import gatherers, rows_of_units


@pytest.fixture
def trace():
    schedule = schedulers.schedule(384, 384, 128, (128, 128, 4), workers=4, policy="stream_k")
    times = np.arange(4 * len(schedule.units)).reshape(-1, 4) / 3
    return Trace(schedule, 1000 + times, "a card", "atomic")


def test_a_saved_trace_loads_whole(trace, tmp_path):
    trace.save(tmp_path / "trace.json")
    loaded = Trace.load(tmp_path / "trace.json")
    assert np.array_equal(loaded.times, trace.times)
    assert np.array_equal(loaded.schedule.units, trace.schedule.units)
    assert (repr(loaded), loaded.reduction) == (repr(trace), "atomic")
    assert loaded.times["begin"][0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]


def test_the_events_follow_the_units(trace, tmp_path):
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    slices = iter(each for each in events if each["ph"] == "X")
    for unit, moments in zip(trace.schedule.units, trace.times.tolist(), strict=True):
        last = "epilogue" if unit["rank"] == 0 else "publish"
        for part, start in zip(("main loop", "wait", last), moments, strict=False):
            event = next(slices)
            assert (event["name"], names[event["tid"]]) == (
                part,
                f"worker {unit['worker']}, thread",
            )
            assert (event["ts"], event["dur"]) == pytest.approx((start, 1 / 3), abs=1e-3)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-9], "Expecting"),
        (lambda text: '{"traceEvents": []}', "lacks 'streamk'"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: text.replace('"times": [[0.0', '"times": [[9.0'), "unit 0"),
        (lambda text: text.replace("[384, 384, 128]", "[384, 384, 256]"), "never run"),
    ],
)
def test_another_file_is_refused(trace, tmp_path, spoil, cause):
    path = tmp_path / "trace.json"
    trace.save(path)
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        Trace.load(path)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("policy", ["stream_k", scattered])
def test_the_kernels_record_each_unit_in_its_place(executor, policy, reduction):
    a, b = pair(200, 200, 512, device=executor.device)
    out = torch.zeros(200, 200, device=a.device)
    options = {"policy": policy, "reduction": reduction, "workers": 3, "tile": (128, 128, 64)}
    options.update(executor=executor.name, out=out, residual=out)
    if executor.name == "reference":
        with pytest.raises(ValueError, match="NVIDIA GPU"):
            streamk.trace(a, b, **options)
        return
    trace = streamk.trace(a, b, **options)
    units, times = trace.schedule.units, trace.times
    assert np.array_equal(units, streamk.plan(a, b, **options).schedule.units)
    assert not out.any()
    # A stamp that was never written would lie at the clock's origin, and far from the others.
    assert times["begin"].min() == 0 < trace.duration < 1e8
    same_worker = np.diff(units["worker"]) == 0
    assert (times["begin"][1:] >= times["end"][:-1])[same_worker].all()
    rows = schedulers.encode(trace.schedule, reduction, sliced=True).rows[
        rows_of_units(trace.schedule)
    ]
    gathers = schedulers.Row(*rows.T).gathers
    alone = gathers == 0
    assert (times["gathered"] == times["multiplied"])[alone].all()
    # Some clocks tick only once a microsecond. Any unit of a sliced tile may be the one to wait.
    parent = gatherers(trace.schedule, reduction)
    assert (times["end"][parent] + 2 >= times["multiplied"])[(parent >= 0) & (gathers >= 0)].all()


@pytest.mark.parametrize("name", ["hopper", "portable"])
def test_only_a_tracing_build_reads_the_clock(name):
    pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from streamk.kernels import build, hopper, portable

    plan = streamk.plan(*pair(200, 200, 512), "h100", executor=name, tile=(128, 128, 64))
    variant = {"hopper": hopper, "portable": portable}[name].Variant.of(plan)
    for traced in False, True:
        kernel = build.compile_variant(replace(variant, traced=traced), GPUTarget("cuda", 90, 32))
        # The Hopper kernel stamps "gathered" on two paths: a cut tile's, and a whole one's.
        readings = 5 if name == "hopper" else 4
        assert kernel.asm["ptx"].count("%globaltimer") == traced * readings


def test_run_saves_a_trace_only_from_a_gpu(tmp_path):
    path = tmp_path / "trace.json"
    flags = ["-m", "200", "-n", "200", "-k", "512", "--tile", "128x128x64", "--trace", str(path)]
    result = CliRunner().invoke(app, ["run", *flags])
    if HAS_GPU:
        assert Trace.load(path).schedule.tile == (128, 128, 64)
    else:
        assert (result.exit_code, path.exists()) == (1, False)
        assert "NVIDIA GPU" in result.output
