"""Streams, graphs and threads on a GPU. The data changes at every launch."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from operands import BF16, E4M3, FP32, REDUCTIONS, assert_exact, exact, pair

import streamk
from streamk import direct, resident
from streamk.schedulers import encode

both_reductions = pytest.mark.parametrize("reduction", REDUCTIONS)


class Rounds:
    """A cut product whose sign flips at every call. Wrong elements are counted on the GPU."""

    def __init__(self, executor, shape=(256, 256, 8448), layouts="RC", **options):
        self.a, self.b = pair(*shape, layouts=layouts, device="cuda")
        self.expected = exact(self.a, self.b)
        self.wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        self.executor = executor
        self.options = {"policy": "stream_k", "out_dtype": FP32, **options}
        torch.cuda.synchronize()

    def __call__(self):
        self.a.neg_()
        self.expected.neg_()
        self.wrong += (self.executor.matmul(self.a, self.b, **self.options) != self.expected).sum()

    def captured(self, repeats=1):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                self()
        return graph

    def is_right(self):
        torch.cuda.synchronize()
        return int(self.wrong) == 0


def side_by_side(jobs, rounds):
    """Queue the jobs on a stream each, behind a pause, so that they really overlap."""
    streams = [torch.cuda.Stream() for _ in jobs]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
    for _ in range(rounds):
        for job, stream in zip(jobs, streams, strict=True):
            with torch.cuda.stream(stream):
                job()


@both_reductions
def test_streams_do_not_share_counters(gpu_executor, reduction):
    shapes = [(16, 1024, 7168), (256, 256, 8448), (256, 256, 8448)]
    jobs = [Rounds(gpu_executor, shape, reduction=reduction, workers=40) for shape in shapes]
    side_by_side(jobs, 1000)
    assert all(job.is_right() for job in jobs)


@both_reductions
def test_graphs_of_one_stream_replay_on_two(gpu_executor, reduction):
    jobs = [Rounds(gpu_executor, reduction=reduction, workers=40) for _ in range(2)]
    graphs = [job.captured(repeats=5) for job in jobs]
    side_by_side([graph.replay for graph in graphs], 100)
    assert all(job.is_right() for job in jobs)


@pytest.mark.parametrize("workers", [7, 40], ids=["heap", "sliced"])
def test_a_flag_follows_every_warps_stores_beside_a_busy_stream(gpu_executor, workers):
    tile = (128, 256 if gpu_executor.name == "hopper" else 128, 64)
    job = Rounds(gpu_executor, (256, 2 * tile[1], 2048), tile=tile, workers=workers)
    traffic = torch.zeros(2**28, device="cuda")
    side_by_side([job.captured(repeats=25).replay, traffic.neg_], 400)
    assert job.is_right()


def test_a_graph_outlives_larger_calls_and_the_cache_of_plans(gpu_executor):
    options = {"policy": "stream_k", "tile": (128, 128, 64), "out_dtype": FP32}
    job = Rounds(gpu_executor, layouts="rC", workers=8, **options)
    graph = job.captured()
    a, b = pair(1024, 1024, 8448, layouts="rC", device="cuda")
    assert_exact(gpu_executor.matmul(a, b, workers=300, **options), a, b)
    # Tables as large as the graph's, which would take its place if it were freed.
    for m, k in itertools.product(range(129, 229), range(512, 1312, 8)):
        gpu_executor.matmul(a[:m, :k], b[:k, :256], workers=8, **options)
    torch.cuda.empty_cache()
    others = [torch.full((2**power,), 7, device="cuda") for power in range(6, 24)]
    for _ in range(10):
        graph.replay()
    assert job.is_right()
    assert all((tensor == 7).all() for tensor in others)


def test_a_table_outlives_its_plan_while_a_stream_runs_it(gpu_executor):
    job = Rounds(gpu_executor)
    job()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(200_000_000)
        job()
    direct.prepare_once.cache_clear()
    litter = [resident.upload(torch.zeros(200, 12).int().numpy(), job.a.device) for _ in range(50)]
    assert job.is_right()
    assert not any(tensor.any() for tensor in litter)


def assert_a_new_process_runs(code, executor):
    start = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
import torch, streamk
from operands import assert_exact, pair
a, b = pair(48, 300, 4096, device="cuda")
options = dict(executor="{executor.name}", policy="stream_k")
"""
    assert subprocess.run([sys.executable, "-c", start + code], timeout=120).returncode == 0


def test_the_first_call_of_a_process_may_be_captured(gpu_executor):
    code = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    c = streamk.matmul(a, b, **options)
for _ in range(3):
    a.neg_()
    graph.replay()
    assert_exact(c, a, b)
    assert_exact(streamk.matmul(a, b, **options), a, b)
"""
    assert_a_new_process_runs(code, gpu_executor)


def test_the_first_call_of_a_process_may_come_from_a_new_thread(gpu_executor):
    code = """
from concurrent.futures import ThreadPoolExecutor
assert_exact(ThreadPoolExecutor().submit(streamk.matmul, a, b, **options).result(), a, b)
"""
    assert_a_new_process_runs(code, gpu_executor)


@both_reductions
def test_more_workers_than_fit_beside_a_busy_stream(gpu_executor, reduction):
    workers = 8 * torch.cuda.get_device_properties().multi_processor_count
    shape = (384, 512, 8448)
    jobs = [Rounds(gpu_executor, shape, reduction=reduction, workers=workers) for _ in range(2)]
    side_by_side(jobs, 20)
    assert all(job.is_right() for job in jobs)


@both_reductions
def test_more_workers_than_fit_while_a_kernel_holds_half_the_sms(gpu_executor, reduction):
    from holder import holding_sms

    sms = torch.cuda.get_device_properties().multi_processor_count
    job = Rounds(gpu_executor, (384, 512, 8448), reduction=reduction, workers=8 * sms)
    graph = job.captured(repeats=20)
    graph.replay()  # A first replay may wait for an idle GPU.
    with holding_sms(sms // 2):
        graph.replay()
    assert job.is_right()


COMPETING = [(512, 512, 32768), (256, 384, 65536), (1024, 2048, 4096)]


@pytest.mark.parametrize("workers", [None, 200])
@pytest.mark.parametrize("name", ["portable", "hopper"])
def test_some_of_the_competing_shapes_are_sliced(name, workers):
    """That is the planner's choice, so it is checked where there is no GPU too."""
    options = {"executor": name, "workers": workers, "out_dtype": FP32}
    plans = [streamk.plan(*pair(*shape, device="meta"), "h100", **options) for shape in COMPETING]
    assert any(encode(plan.schedule, "fixup", sliced=True).rows.min() < -1 for plan in plans)


@pytest.mark.parametrize("workers", [None, 200])
def test_sliced_tiles_and_pairs_on_streams_that_compete_for_the_sms(gpu_executor, workers):
    """A unit then gives up waiting for the others, and the last to arrive finishes its slices."""
    jobs = [Rounds(gpu_executor, shape, policy="auto", workers=workers) for shape in COMPETING]
    side_by_side([job.captured(10).replay for job in jobs], 20)
    assert all(job.is_right() for job in jobs)


@both_reductions
def test_stale_partials_are_never_read(gpu_executor, reduction):
    job = Rounds(gpu_executor, (128, 128, 65536), reduction=reduction, tile=(128, 128, 64))
    for _ in range(50):
        torch.full((132 * 128 * 128,), torch.nan, device="cuda")
        torch.full((128 * 128,), torch.nan, device="cuda")
        job()
    assert job.is_right()


@pytest.mark.parametrize("layouts", ["RC", "rC"])
def test_new_threads_on_one_stream(gpu_executor, layouts):
    warm = Rounds(gpu_executor, layouts=layouts)
    warm()
    jobs = [Rounds(gpu_executor, layouts=layouts) for _ in range(2)]
    outs = [torch.empty(256, 256, device="cuda") for _ in jobs]

    def work(job, out):
        gpu_executor.matmul(job.a, job.b, out=out, **job.options)
        for _ in range(100):
            job()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, jobs, outs))
    assert all(job.is_right() for job in jobs)
    for job, out in zip(jobs, outs, strict=True):
        assert_exact(out, job.a, job.b)


def test_each_launch_sees_the_last_ones_output(gpu_executor):
    start, _ = pair(16, 1, 2048, device="cuda")
    shift = torch.eye(2048, dtype=BF16, device="cuda").roll(1, 1)
    gpu_executor.matmul(start.contiguous(), shift)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = start.contiguous()
        for _ in range(200):
            x = gpu_executor.matmul(x, shift)
    graph.replay()
    assert torch.equal(x, start.roll(200, 1))


def test_fixup_gives_the_same_bits_every_run(gpu_executor):
    a, b = (torch.randn(shape, device="cuda", dtype=BF16) for shape in [(200, 9000), (9000, 304)])
    results = [gpu_executor.matmul(a, b, policy="stream_k", out_dtype=FP32) for _ in range(100)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("n", [65536, 65537])
def test_offsets_past_32_bits(gpu_executor, n):
    a, b = pair(32769, n, 16, device="cuda")
    assert_exact(gpu_executor.matmul(a, b)[-200:], a[-200:], b)
    torch.cuda.empty_cache()


def assert_trains_exactly(step, x, weight):
    """With a new input, `step` gives y = x @ weight.T and the gradients of its sum."""
    with torch.no_grad():
        x.copy_(torch.randint_like(x, -2, 3))
    y, for_x, for_weight = step()
    rows, ones = x.detach().flatten(0, 1), torch.ones_like(y)
    assert_exact(y.detach(), x.detach(), weight.detach().T)
    assert_exact(for_x, ones, weight.detach())
    assert_exact(for_weight, ones.flatten(0, 1).T, rows)


def cut_layer(executor):
    x, b = pair(48, 304, 4096, device="cuda")
    layer = streamk.nn.Linear(4096, 304, bias=False, executor=executor.name, policy="stream_k")
    layer.weight = torch.nn.Parameter(b.T.contiguous())
    return layer, x.reshape(2, 24, 4096).contiguous().requires_grad_()


def test_a_training_step_may_be_captured(gpu_executor):
    layer, x = cut_layer(gpu_executor)
    direct.prepare_once.cache_clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
        results = y, *torch.autograd.grad(y.sum(), (x, layer.weight))
    for _ in range(3):
        assert_trains_exactly(lambda: graph.replay() or results, x, layer.weight)


@pytest.fixture
def graphed():
    """Compiles for CUDA graphs, and fails the test if Inductor left them out."""
    torch.compiler.reset()
    direct.prepare_once.cache_clear()
    counts = torch._dynamo.utils.counters["inductor"]
    skips = counts["cudagraph_skips"]
    yield lambda model: torch.compile(model, mode="reduce-overhead", fullgraph=True)
    assert counts["cudagraph_skips"] == skips
    torch.compiler.reset()


def test_reduce_overhead_trains(gpu_executor, graphed):
    layer, x = cut_layer(gpu_executor)
    compiled = graphed(layer)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        y = compiled(x)
        return y, *torch.autograd.grad(y.sum(), (x, layer.weight))

    for _ in range(5):
        assert_trains_exactly(step, x, layer.weight)


@pytest.mark.parametrize("activations", [False, True])
@torch.no_grad()
def test_reduce_overhead_serves_fp8_layers_at_several_m(gpu_executor, graphed, activations):
    settings = {"block": (128, 128), "activations": activations, "executor": gpu_executor.name}
    layers = [streamk.nn.Linear(2048, 2048, True, "cuda", E4M3, **settings) for _ in range(2)]
    model = torch.nn.Sequential(*layers)
    compiled = graphed(model)
    for m in [1, 16, 70] * 4:
        x = torch.randn(m, 2048, dtype=BF16, device="cuda")
        assert torch.equal(compiled(x), model(x))
