import itertools
import math
import subprocess
import sys

import made_up
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import streamk
from streamk import plots
from streamk.schedulers import POLICIES, Row, encode, schedule

ODD_NAME = r"_$\frac{$ mine"


def paper(policy="stream_k", workers=4):
    return schedule(384, 384, 128, (128, 128, 4), workers, policy)


def artist(ax, label):
    (found,) = [each for each in ax.get_children() if each.get_label() == label]
    return found


def boxes(ax, label):
    """Rows of (left, right, low, high)."""
    return np.array(
        [path.get_extents().extents[[0, 2, 1, 3]] for path in artist(ax, label).get_paths()]
    )


def points(ax, label):
    return sorted(map(tuple, artist(ax, label).get_xydata().tolist()))


def title(ax):
    return ax.get_title("left")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def oddly_named(space, workers):
    return schedule(space.m, space.n, space.k, space.tile, workers).units


oddly_named.__name__ = ODD_NAME


@pytest.mark.parametrize(
    ("policy", "workers"), [*((each, 4) for each in POLICIES), ("stream_k", 132)]
)
def test_a_timeline_draws_every_unit_where_it_runs(policy, workers):
    s = paper(policy, workers)
    (ax,) = plots.timeline(s).axes
    clocks, expected, ends = [0] * workers, [], []
    for worker, k_begin, k_end in s.units[["worker", "k_begin", "k_end"]].tolist():
        start, clocks[worker] = clocks[worker], clocks[worker] + k_end - k_begin
        expected.append([start, clocks[worker], worker - 0.5, worker + 0.5])
        ends.append((clocks[worker], worker))
    assert boxes(ax, "units").tolist() == expected
    assert artist(ax, "idle").get_bbox().extents.tolist() == [0, -0.5, max(clocks), workers - 0.5]
    assert f"{max(clocks)} steps, {s.efficiency:.1%} efficient" in title(ax)

    tiles = s.units[["tile_m", "tile_n"]].tolist()
    colours = list(map(tuple, artist(ax, "units").get_facecolor()))
    assert len(set(zip(tiles, colours, strict=True))) == len(set(colours)) == 9
    cuts = [
        (end, parent) for end, parent in zip(ends, s.units["parent"], strict=True) if parent >= 0
    ]
    assert ("cut" in legend(ax)) == bool(cuts)
    if cuts:
        assert points(ax, "cut") == sorted(end for end, _ in cuts)
        assert points(ax, "reduction") == sorted({ends[parent] for _, parent in cuts})


def test_a_small_timeline_names_its_tiles_and_links_its_partials():
    s = paper()
    (ax,) = plots.timeline(s).axes
    units = s.units[["tile_m", "tile_n", "worker"]].tolist()
    labels = [(text.get_text(), text.get_position()[1]) for text in ax.texts]
    assert labels == [(f"{row},{column}", worker) for row, column, worker in units]
    links = [segment.tolist() for segment in artist(ax, "links").get_segments()]
    assert links == [[[8, 0], [72, 1]], [[16, 1], [72, 2]], [[24, 2], [72, 3]]]


@pytest.mark.parametrize(
    ("side", "reduction", "count"), [(32, "fixup", 4), (128, "fixup", 2), (32, "atomic", 2)]
)
def test_the_units_marked_as_gathering_are_the_tables(side, reduction, count):
    a, b = torch.empty(side, 8192, device="meta"), torch.empty(8192, 2 * side, device="meta")
    plan = streamk.plan(a, b, tile=(side, side, 64), splits=32, workers=64, reduction=reduction)
    gathers = Row(*encode(plan.schedule, reduction).rows.T).gathers
    marked = [worker for _, worker in points(plots.timeline(plan).axes[0], "reduction")]
    assert marked == np.flatnonzero(gathers).tolist()
    assert len(marked) == count


# Linear RGB as a dichromat sees it: Machado, Oliveira and Fernandes (2009), at severity 1.
VISIONS = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("vision", VISIONS)
def test_tile_colours_stay_apart(vision):
    rgb = artist(plots.timeline(paper("data_parallel")).axes[0], "units").get_facecolor()[:, :3]
    seen = (((rgb + 0.055) / 1.055) ** 2.4 @ np.transpose(VISIONS[vision])).clip(0, 1)
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    x, y, z = np.cbrt(to_xyz @ seen.T)
    lab = np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])
    assert min(itertools.starmap(math.dist, itertools.combinations(lab, 2))) > 15


def test_a_comparison_has_one_time_axis():
    upper, lower = plots.compare({"waves": paper("data_parallel"), "line": paper()}).axes
    assert upper.get_xlim() == lower.get_xlim()
    assert 96 <= lower.get_xlim()[1] < 100
    assert [boxes(ax, "units")[:, 1].max() for ax in (upper, lower)] == [96, 72]
    assert "waves on 4 workers" in title(upper)
    assert "line on 4 workers" in title(lower)


@pytest.mark.parametrize("workers", [4, 9])
def test_a_tile_keeps_its_colour_across_policies_and_differs_from_the_next(workers):
    schedules = [schedule(768, 640, 640, workers=workers, policy=each) for each in POLICIES]
    colour_of = {}
    for s, ax in zip(schedules, plots.compare(schedules).axes, strict=True):
        colours = list(map(tuple, artist(ax, "units").get_facecolor()))
        for tile, colour in zip(s.units[["tile_m", "tile_n"]].tolist(), colours, strict=True):
            assert colour_of.setdefault(tile, colour) == colour
        if s.policy in ("data_parallel", "stream_k"):
            drawn = zip(s.units["worker"], colours, strict=True)
            assert all(one != other for one, other in itertools.pairwise(drawn))


def test_a_trace_is_drawn_under_its_plan():
    trace = made_up.trace_of(paper(workers=70))
    planned, ax = plots.measured(trace).axes
    times, units = trace.times, trace.schedule.units
    publishes = units["parent"] >= 0
    gathers = np.isin(np.arange(len(units)), units["parent"])
    for label, chosen, start, stop in (
        ("units", slice(None), "begin", "multiplied"),
        ("waiting and gathering", gathers, "multiplied", "gathered"),
        ("publishing a partial", publishes, "gathered", "end"),
        ("epilogue", ~publishes, "gathered", "end"),
    ):
        expected = np.column_stack([times[start], times[stop], units["worker"] - 0.5])[chosen]
        assert boxes(ax, label)[:, :3].tolist() == expected.tolist()
    assert ax.get_xlim()[1] == pytest.approx(planned.get_xlim()[1] * made_up.STEP)
    assert (planned.get_xlabel(), ax.get_xlabel()) == ("time (steps)", "time (µs)")
    assert f"Test GPU: {trace.duration:.1f} µs" in title(ax)


def test_load_stacks_cut_tiles_on_whole_ones():
    (ax,) = plots.load(paper()).axes
    assert boxes(ax, "in whole tiles")[:, 2:].tolist() == [[0, 64], [0, 32], [0, 32], [0, 64]]
    assert boxes(ax, "in cut tiles")[:, 2:].tolist() == [[64, 72], [32, 72], [32, 72], [64, 72]]
    (ax,) = plots.load(paper("data_parallel", workers=12)).axes
    assert boxes(ax, "in cut tiles")[:, 3].tolist() == [32] * 9 + [0] * 3
    assert ax.lines[0].get_ydata()[0] == 24
    assert "75.0% efficient" in title(ax)


def test_a_tile_map_shows_the_workers_of_each_tile():
    s = schedule(300, 600, 640, workers=37)
    ax = plots.tile_map(s).axes[0]
    assert ax.images[0].get_array().tolist() == s.workers_per_tile.tolist()
    written = {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts}
    assert written == dict(np.ndenumerate(s.workers_per_tile))


def test_a_tile_map_keeps_a_shared_tile_among_100_000_in_sight():
    s = schedule(1, 100_000, 3, (1, 1, 1), workers=7)
    (image,) = plots.tile_map(s).axes[0].images
    cells, (left, right, _, _) = image.get_array()[0], image.get_extent()
    shared = np.flatnonzero(s.workers_per_tile > 1)
    assert len(cells) < 1000
    assert (
        np.flatnonzero(cells > 1).tolist() == (shared * len(cells) // (right - left)).tolist() != []
    )


def test_a_large_timeline_is_an_image_inside_a_vector_file():
    for tiles, is_image in ((100, False), (10_000, True)):
        (ax,) = plots.timeline(schedule(1, tiles, 1, (1, 1, 1))).axes
        assert artist(ax, "units").get_rasterized() == is_image


@pytest.mark.parametrize("along", "mnk")
def test_a_sweep_of_efficiency(along):
    shape, sizes, tile = {"m": 384, "n": 256, "k": 192}, [64, 300, 640, 1000], (128, 128, 64)
    (ax,) = plots.sweep(**shape | {along: sizes}, tile=tile, workers=5).axes
    assert legend(ax) == ["data_parallel", "stream_k"]
    assert ax.get_xlabel() == f"{along.upper()} (elements)"
    for line, policy in zip(ax.lines, legend(ax), strict=True):
        made = [schedule(**shape | {along: size}, workers=5, policy=policy) for size in sizes]
        assert list(line.get_xdata()) == sizes
        assert list(line.get_ydata()) == [100 * each.efficiency for each in made]


@pytest.mark.parametrize(
    ("name", "dtype", "gpu"),
    [
        ("bf16", torch.bfloat16, "h100"),
        ("fp8", torch.float8_e4m3fn, "mi300x"),
        ("fp32", torch.float32, "h200"),
    ],
)
def test_a_sweep_of_time_follows_the_planner(name, dtype, gpu):
    sizes, policies = [7, 1400], ["stream_k", "auto"]
    figure = plots.sweep(sizes, 4096, 1000, metric="time", policies=policies, dtype=name, gpu=gpu)
    w = torch.empty(4096, 1000, dtype=dtype, device="meta")
    for line, policy in zip(figure.axes[0].lines, policies, strict=True):
        plans = [streamk.plan(w.new_empty(m, 1000), w.T, gpu, policy=policy) for m in sizes]
        assert list(line.get_ydata()) == [plan.candidates[0].estimate.total for plan in plans]


def test_speedups_by_class():
    ax = plots.speedups(made_up.results()).axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()] == list(
        made_up.results()["classes"]
    )
    shapes = [(speedup, round(row)) for speedup, row in points(ax, "shape")]
    assert shapes == [(0.001, 3), (0.9, 2), (1.5, 1), (2, 0), (8, 0)]
    assert artist(ax, "geometric mean").get_xdata() == pytest.approx([4, 1.5, 0.9, 0.001])
    assert artist(ax, "speed-up at an H100's limit").get_xdata() == pytest.approx([8, 3, 1.2, 2])
    low, high = ax.get_xlim()
    assert low < 0.001 < 8 < high


def test_speedups_against_intensity():
    (ax,) = plots.intensity(made_up.results()).axes
    assert legend(ax)[:-1] == ["large", "fp8-weight", "emulate-hopper"]
    drawn = [line.get_xydata().tolist() for line in ax.lines[:3]]
    assert drawn == [[[200, 2], [50, 8]], [[80, 1.5]], [[64, 0.001]]]
    assert points(ax, "speed-up at an H100's limit") == [(50, 16), (64, 2), (80, 3), (200, 4)]


def test_errors_lie_under_their_tolerance():
    left, right = plots.errors(384, dtype="fp8", fast_accum=True).axes
    for ax, xs in ((left, [128, 256, 384]), (right, [1, 2, 3])):
        for data in ("normal", "all-positive"):
            error, allowed = (artist(ax, label) for label in (data, f"{data}: tolerance"))
            assert list(error.get_xdata()) == xs
            assert ((error.get_ydata() > 0) & (error.get_ydata() < allowed.get_ydata())).all()
    # Truncation drifts with the length of a unit. On positive data the sum is its own magnitude.
    assert (np.diff(artist(left, "all-positive").get_ydata()) > 0).all()
    assert (np.diff(artist(right, "all-positive").get_ydata()) < 0).all()
    options = {"magnitude": 1.0, "fast_accum": True, "workers_per_tile": 3, "longest_unit": 128}
    bound = streamk.testing.tolerance(384, torch.float8_e4m3fn, torch.float32, **options)
    assert artist(right, "all-positive: tolerance").get_ydata()[-1] == pytest.approx(sum(bound))


FIGURES = {
    "timeline": (1, lambda ax: plots.timeline(paper(oddly_named, 304), ax)),
    "compare": (2, lambda axes: plots.compare({"long " * 50: paper(), ODD_NAME: paper()}, axes)),
    "measured": (2, lambda axes: plots.measured(made_up.trace_of(paper(), ODD_NAME), axes)),
    "load": (1, lambda ax: plots.load(paper(oddly_named, 132), ax)),
    "tile_map": (1, lambda ax: plots.tile_map(paper(oddly_named), ax)),
    "sweep": (1, lambda ax: plots.sweep([9, 999], 9, 9, policies=["auto", oddly_named], ax=ax)),
    "speedups": (1, lambda ax: plots.speedups(odd_results(), ax)),
    "intensity": (1, lambda ax: plots.intensity(odd_results(), ax)),
}


def odd_results():
    return made_up.results(**{ODD_NAME: [made_up.row(9, 9, 9, 9000, 2, 1)]})


@pytest.mark.parametrize("name", FIGURES)
def test_text_is_whole_and_apart_and_never_mathtext(name):
    figure = FIGURES[name][1](None)
    FigureCanvasAgg(figure).draw()
    extents = [ax.get_tightbbox() for ax in figure.axes]
    assert all(figure.bbox.contains(*corner) for box in extents for corner in box.get_points())
    assert not any(one.overlaps(other) for one, other in itertools.combinations(extents, 2))
    for ax in figure.axes:
        if key := ax.get_legend():
            assert not key.get_window_extent().overlaps(ax.xaxis.get_tightbbox())
    assert figure.findobj(lambda each: hasattr(each, "get_text") and ODD_NAME in each.get_text())


@pytest.mark.parametrize("name", FIGURES)
def test_a_figure_goes_on_the_callers_axes(name):
    count, draw = FIGURES[name]
    figure = Figure()
    untouched, *axes = figure.subfigures(1, 2)[1].subplots(count + 1)
    assert draw(axes if count > 1 else axes[0]) is figure
    assert all(ax.has_data() for ax in axes)
    assert not untouched.has_data()


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plots.timeline("stream_k"), TypeError, "a Schedule, a Plan or a Trace, not str"),
        (lambda: plots.load(schedule(0, 8, 8)), ValueError, "no steps to draw"),
        (lambda: plots.load(paper(), ax=Figure()), TypeError, "must be matplotlib Axes"),
        (lambda: plots.measured(paper()), TypeError, "takes a Trace"),
        (lambda: plots.compare(paper()), TypeError, "a list or a mapping"),
        (lambda: plots.compare([]), ValueError, "nothing to compare"),
        (lambda: plots.compare([paper()] * 2, Figure().subplots()), ValueError, "needs 2 axes"),
        (lambda: plots.compare([paper(), schedule(8, 8, 8)]), ValueError, "different tiles"),
        (lambda: plots.compare([paper(), made_up.trace_of(paper())]), ValueError, "one kind"),
        (lambda: plots.sweep(8, 8, 8), ValueError, "exactly one of m, n and k"),
        (lambda: plots.sweep([], 8, 8), ValueError, "at least one size"),
        (lambda: plots.sweep([0, 8], 8, 8), ValueError, "m must be from 1"),
        (
            lambda: plots.sweep([8], 8, 8, metric="time", policies=[oddly_named]),
            ValueError,
            "built-in",
        ),
        (lambda: plots.speedups({"traceEvents": []}), ValueError, "not written by streamk bench"),
        (lambda: plots.speedups(made_up.results() | {"format": 2}), ValueError, "format 2"),
        (lambda: plots.speedups(made_up.results(a=[])), ValueError, "'a' has no shapes"),
        (lambda: plots.speedups(made_up.results(a=[{"m": 1}])), ValueError, "shape 1 has no 'n'"),
        (
            lambda: plots.speedups(made_up.results(a=[made_up.row(1, 1, 1, 0, 1, 1)])),
            ValueError,
            "class 'a', shape 1: ours_us must be a positive",
        ),
        (
            lambda: plots.intensity(made_up.results(), classes=["quantize-row"]),
            ValueError,
            "no products",
        ),
    ],
)
def test_bad_input(draw, error, message):
    with pytest.raises(error, match=message):
        draw()


def test_plotting_needs_neither_torch_nor_pyplot(tmp_path):
    code = """if True:
        import sys, streamk.cli, streamk.planner
        assert "matplotlib" not in sys.modules
        streamk.cli.app(["plot", "timeline", "-o", sys.argv[1]], standalone_mode=False)
        assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.png"], check=True)
    assert (tmp_path / "a.png").exists()
