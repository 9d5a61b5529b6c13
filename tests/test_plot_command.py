import json
import os
from pathlib import Path

import made_up
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from streamk.cli import app, figures
from streamk.schedulers import POLICIES, schedule
from streamk.schedulers.drafts import drafting

PAPER = "-m 384 -n 384 -k 128 --tile 128x128x4 --workers 4"
INPUTS = {"trace.json", "other.json", "results.json", "notes.txt"}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, workers in ("trace.json", 4), ("other.json", 5):
        made_up.trace_of(schedule(384, 384, 128, (128, 128, 4), workers)).save(name)
    Path("results.json").write_text(json.dumps(made_up.results()))
    Path("notes.txt").write_text("not JSON")


def plot(arguments):
    return CliRunner().invoke(app, ["plot", *arguments.split()])


def written():
    return {path.name for path in Path().iterdir()} - INPUTS


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_the_format_follows_the_name(name, start):
    assert plot(f"load {PAPER} -o {name}").exit_code == 0
    assert written() == {name}
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "titles"),
    [
        ("", [f"{policy} on 132 workers" for policy in POLICIES]),
        (
            f"{PAPER} --policy data_parallel --policy split_k --splits 4",
            ["data_parallel on 4 workers: 96 steps", "split_k on 4 workers: 72 steps"],
        ),
        ("timeline --gpu mi300x --policy gang", ["gang on 304 workers"]),
        ("load --gpu a100 --dtype fp16", ["on 108 workers"]),
        (f"tile-map {PAPER} --policy stream_k", ["3 tiles shared", ""]),
        ("sweep -m 64 -n 64 -k 64 --along k --metric time --dtype fp8", ["K in fp8, each size"]),
        ("timeline trace.json", ["measured on Test GPU"]),
        ("compare trace.json trace.json", ["measured on Test GPU"] * 2),
        ("compare trace.json other.json", ["trace.json measured", "other.json measured"]),
        ("measured trace.json", ["72 steps", "measured on Test GPU"]),
        ("speedups results.json --class large", ["by class on Test GPU"]),
        ("intensity results.json", ["intensity on Test GPU"]),
        (
            "errors -k 256 --dtype fp8 --model ada --fast-accum",
            ["fast_accum, emulating ada", "256"],
        ),
    ],
)
def test_each_figure_follows_its_flags(arguments, titles, monkeypatch):
    drawn = []

    def save(figure, path, format):
        drawn.extend(ax.get_title("left") for ax in figure.axes)
        path.touch()

    monkeypatch.setattr(Figure, "savefig", save)
    result = plot(arguments)
    assert result.exit_code == 0, result.output
    assert all(part in title for part, title in zip(titles, drawn, strict=True)), drawn
    figure = arguments.split()[0] if arguments[:1].isalpha() else "compare"
    assert written() == {f"streamk-{figure}.png"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pie", "unknown figure 'pie'"),
        ("-o a.jpg", "must end in .png, .svg or .pdf"),
        ("-o missing/a.png", "not a writable folder"),
        ("--tile 128x128", "--tile must be three sides"),
        ("--gpu v100", "unknown gpu 'v100'"),
        ("--policy best", "unknown policy 'best'"),
        ("--policy gang --splits 2", "--splits goes with"),
        ("load --policy gang --policy hybrid", "load draws one policy"),
        ("load --metric time", "--metric does not apply to load"),
        ("load trace.json -m 8", "-m does not apply to a trace"),
        ("sweep --along x", "--along must be m, n or k"),
        ("sweep --metric speed", "unknown metric 'speed'"),
        ("sweep --metric time --tile 100x100x7", "has no tile (100, 100, 7)"),
        ("sweep trace.json", "sweep reads no file"),
        ("measured", "needs a file: a saved trace"),
        ("measured results.json", "results.json is not a trace"),
        ("measured trace.json trace.json", "reads one file"),
        ("speedups missing.json", "missing.json"),
        ("speedups notes.txt", "notes.txt is not JSON"),
        ("speedups results.json --class huge", "no class 'huge'"),
        ("errors --model volta", "unknown model 'volta'"),
    ],
)
def test_bad_input_writes_nothing(arguments, message):
    result = plot(arguments)
    assert (result.exit_code, written()) == (1, set())
    assert message in result.output


def test_a_failed_save_keeps_the_old_file(monkeypatch):
    def fail(figure, path, format):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Figure, "savefig", fail)
    Path("a.png").write_text("old")
    result = plot(f"load {PAPER} -o a.png")
    assert (result.exit_code, written(), Path("a.png").read_text()) == (1, {"a.png"}, "old")
    assert "No space left" in result.output


def test_a_link_and_a_files_mode_are_kept():
    Path("a.png").touch(0o600)
    Path("link.png").symlink_to("a.png")
    assert plot(f"load {PAPER} -o link.png").exit_code == 0
    assert Path("link.png").is_symlink()
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert Path("a.png").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with open(reader) as pipe:
        with drafting(Path("pipe")) as draft:
            draft.write_text("through")
        assert pipe.read() == "through"
    assert Path("pipe").is_fifo()


def test_a_long_sweep_keeps_its_first_waves():
    flags = {"m": 100_000, "n": 4096, "tile": (128, 256, 64), "policy": ["data_parallel"]}
    (line,) = figures.draw("sweep", [], flags).axes[0].lines
    drawn = dict(line.get_xydata())
    assert max(drawn) == 100_000
    assert drawn[1152] == pytest.approx(100 * 144 / 264)
