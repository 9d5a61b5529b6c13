"""Traces: their file, and what the kernels record."""

import json

import numpy as np
import pytest

from streamk import schedulers
from streamk.schedulers import Trace


@pytest.fixture
def trace():
    schedule = schedulers.schedule(384, 384, 128, (128, 128, 4), workers=4, policy="stream_k")
    times = np.arange(4 * len(schedule.units)).reshape(-1, 4) / 3
    return Trace(schedule, times, "a card")


def test_a_saved_trace_loads_whole(trace, tmp_path):
    trace.save(tmp_path / "trace.json")
    loaded = Trace.load(tmp_path / "trace.json")
    assert np.array_equal(loaded.times, trace.times)
    assert np.array_equal(loaded.schedule.units, trace.schedule.units)
    assert repr(loaded) == repr(trace)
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
            assert (event["name"], names[event["tid"]]) == (part, f"worker {unit['worker']}")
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
