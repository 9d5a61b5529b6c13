import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from operands import HAS_GPU
from rich.console import Console
from typer.testing import CliRunner

from streamk.bench import duel, products, report, timing
from streamk.bench.results import Result, read_results
from streamk.cli import app


def streamk(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_run_with_no_flags():
    result = streamk("run")
    assert result.exit_code == 0, result.output
    assert all(word in result.output for word in ("schedule", "within tolerance", "speed-up"))


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp8", "bf8", "fp32"])
def test_run_follows_its_flags(dtype):
    result = streamk("run", "-m", 33, "-n", 48, "-k", 640, "--dtype", dtype, "--policy", "stream_k")
    assert result.exit_code == 0, result.output
    assert f"33x48x640, {dtype} x {dtype}" in result.output
    assert "stream_k:" in result.output


def test_a_wrong_result_fails_the_run(monkeypatch):
    monkeypatch.setattr(products, "matmul", lambda a, b, **options: torch.mm(a, b) + 1)
    result = streamk("run", "-m", 8, "-n", 8, "-k", 8)
    assert result.exit_code == 1
    assert "elements are wrong" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--dtype", "int4"], "unknown dtype 'int4'"),
        (["run", "--policy", "best"], "unknown policy 'best'"),
        (["run", "-m", 0], "-m"),
        (["run", "-k", 10**20], "-k"),
        (["bench", "huge"], "unknown class 'huge'"),
        (["bench", "host", "-o", "missing/results.json"], "not a writable folder"),
        (["bench", "--shapes", "missing.csv"], "missing.csv"),
        (["bench", "--shapes", "a.csv", "-o", "a.csv"], "it is also the input"),
        *[(["bench"], "without an NVIDIA GPU")] * (not HAS_GPU),
    ],
)
def test_bad_flags(arguments, message):
    result = streamk(*arguments)
    assert result.exit_code != 0
    assert message in result.output


def test_bench_writes_its_results(tmp_path):
    names = ["host", "corpus"] if HAS_GPU else ["host"]
    result = streamk("bench", *names, "--count", 2, "--seed", 3, "-o", tmp_path / "results.json")
    assert result.exit_code == 0, result.output
    assert [file.name for file in tmp_path.iterdir()] == ["results.json"]
    saved = json.loads((tmp_path / "results.json").read_text())
    assert (saved["seed"], list(saved["classes"])) == (3, names)
    (host,) = saved["classes"]["host"]["shapes"]
    assert (host["m"], host["n"], host["k"], host["layout"]) == (16, 256, 512, "RC")
    assert saved["classes"]["host"]["speedup"] == pytest.approx(host["peer_us"] / host["ours_us"])


def test_bench_times_the_users_shapes(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "_EAGER_MICROSECONDS", 1)
    shapes, output = tmp_path / "shapes.csv", tmp_path / "results.json"
    shapes.write_text("m,n,k,dtype,layout\n16,32,64,,\n5,48,256,fp8,RR\n5,48,256,fp8,CR\n")
    result = streamk("bench", "--shapes", shapes, "-o", output)
    assert result.exit_code == 0, result.output
    assert "16x32x64" in result.output
    assert "5x48x256" in result.output
    classes = json.loads(output.read_text())["classes"]
    assert list(classes) == ["shapes"]
    rows = classes["shapes"]["shapes"]
    described = [[row[name] for name in ("m", "n", "k", "dtype", "layout")] for row in rows]
    assert described == [
        [16, 32, 64, "bf16", "RC"],
        [5, 48, 256, "fp8", "RR"],
        [5, 48, 256, "fp8", "CR"],
    ]
    _, timings = read_results(output)
    assert [each.speedup for each in timings["shapes"]] == [row["speedup"] for row in rows]

    shapes.write_text("m,n,k\n16,32,64\n16,0,64\n")
    output.unlink()
    result = streamk("bench", "--shapes", shapes, "-o", output)
    assert (result.exit_code, output.exists()) == (1, False)
    assert "line 3: n must be" in result.output


@pytest.mark.parametrize("stop", [RuntimeError("out of memory"), KeyboardInterrupt()])
def test_a_stopped_bench_keeps_its_finished_cases(tmp_path, monkeypatch, stop):
    finished = Result(1, 2, 3, "bf16", "RC", None, None, 1.0, "torch.mm", 2.0, 3.0)
    monkeypatch.setattr(duel, "run_case", mock.Mock(side_effect=[finished, stop]))
    monkeypatch.chdir(tmp_path)
    Path("own.csv").write_text("layer,m,n,k\nup,1,2,3\nsum,1,2,3\ndown,4,5,6\n")
    Path("out.json").write_text("old")
    result = streamk("bench", "--shapes", "own.csv", "-o", "out.json")
    assert result.exit_code != 0
    assert "own.csv, line 3 is left out" in result.output
    assert ("own.csv, line 4, 4x5x6: out of memory" in result.output) == isinstance(stop, Exception)
    assert Path("out.json").read_text() == "old"
    assert [each[:3] for each in read_results("out.partial.json")[1]["shapes"]] == [(1, 2, 3)]


def test_a_narrow_table_keeps_the_shape_whole():
    row = 16384, 128256, 14336, "bf16", "RC", None, "hybrid_one_tile", 1.0, "torch.mm", 1e5, 1e5
    console = Console(width=60, record=True)
    console.print(report.to_rows([Result(*row)]))
    text = console.export_text()
    assert "16384x128256x14336" in text
    assert "…" not in text
