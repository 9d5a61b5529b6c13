"""After `warmup`, no M needs a kernel that has not been built."""

import threading
from types import SimpleNamespace

import pytest
import torch
from operands import BF16, E4M3, FP16, HAS_GPU, assert_exact, pair

import streamk
from streamk import devices, direct, gpus, quantization, resident

pytest.importorskip("triton")
from streamk import launch
from streamk.kernels import build

K, N = 1024, 768


@pytest.fixture
def built(monkeypatch):
    """CPU tensors are taken for an H100's. What is compiled and loaded is noted, and never run."""
    noted = SimpleNamespace(compiled=set(), loaded=set())

    def load(variant, device):
        noted.loaded.add(variant)
        types = build.leaves(variant.source().types)
        maps = [{"block_size": [1, 1]} for _, leaf in types if leaf.startswith("tensordesc")]
        return build.Loaded(lambda *arguments: lambda: None, maps)

    monkeypatch.setattr(devices, "gpu_of", lambda device: gpus.H100)
    monkeypatch.setattr(build, "compile_variant", lambda variant, _: noted.compiled.add(variant))
    monkeypatch.setattr(build, "load", load)
    monkeypatch.setattr(resident, "upload", lambda array, device: None)
    monkeypatch.setattr(
        launch.Launch,
        "start",
        lambda own, *_: torch.empty_strided(*own._result[:2], dtype=own._result[2]),
    )
    monkeypatch.setattr(quantization, "_launch", lambda *arguments: None)
    caches = direct.prepare_once, quantization._prepare_once
    for cache in caches:
        cache.cache_clear()
    yield noted
    for cache in caches:
        cache.cache_clear()


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def up_to(max_m):
    return {*range(1, 20), *(round(max_m ** (step / 60)) for step in range(61))}


CALLS = {
    "plain": lambda m: {"a": blank(m, K, dtype=BF16), "b": blank(N, K, dtype=BF16).T},
    "column-major": lambda m: {
        "a": blank(K, m, dtype=FP16).T,
        "b": blank(K, N, dtype=FP16),
        "out": blank(N, m).T,
    },
    "row scales": lambda m: {
        "a": blank(1, m, K, dtype=E4M3),
        "b": blank(K, N, dtype=E4M3),
        "scale_a": blank(1, m, 1),
        "residual": blank(1, m, N),
    },
    "block scales": lambda m: {
        "a": blank(m, K, dtype=E4M3),
        "b": blank(N, K, dtype=E4M3).T,
        "scale_a": blank(-(-m // 128), K // 128),
        "activation": "swiglu",
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_no_m_needs_a_new_kernel(built, name):
    count = streamk.warmup(max_m=4096, **CALLS[name](5))
    assert count == len(built.compiled)
    assert built.compiled <= built.loaded
    ready = set(built.loaded)
    for m in up_to(4096):
        streamk.matmul(**CALLS[name](m))
        assert built.loaded == ready, m


def test_no_t_needs_a_new_kernel(built):
    b, offs = blank(8, N, K, dtype=torch.bfloat16).mT, blank(8, dtype=torch.int32)
    assert streamk.warmup(b, 5000, offs=offs) > 1
    warm = set(built.loaded)
    for t in 1, 17, 256, 257, 1100, 5000:
        streamk.grouped_matmul(blank(t, K, dtype=b.dtype), b, offs)
    assert built.loaded == warm


def test_a_short_range_builds_only_what_it_needs(built):
    streamk.warmup(CALLS["plain"](1)["b"], max_m=40)
    ready = set(built.loaded)
    built.loaded.clear()
    for m in range(1, 41):
        streamk.matmul(**CALLS["plain"](m))
    assert built.loaded == ready


@torch.no_grad()
def test_a_model(built):
    fp8 = streamk.nn.Linear(K, N, dtype=E4M3, activations=True)
    model = torch.nn.Sequential(fp8, streamk.nn.Linear(N, 100)).half()
    streamk.warmup(model, max_m=70)
    ready = set(built.loaded)
    for m in up_to(70):
        model(blank(1, m, K, dtype=FP16))
        assert built.loaded == ready, m


def test_kernels_compile_side_by_side(built, monkeypatch):
    first, second = threading.Lock(), threading.Event()

    def compile_variant(variant, target):
        if first.acquire(blocking=False):
            assert second.wait(30)
        second.set()

    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(build, "compile_variant", compile_variant)
    assert streamk.warmup(CALLS["row scales"](1)["b"], 2, scale_a=blank(1, 1)) > 1


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_warm_gpu_loads_nothing_more():
    a, b = pair(700, N, K, device="cuda")
    build.load.cache_clear()
    direct.prepare_once.cache_clear()
    count = streamk.warmup(b, 700)
    for m in up_to(700):
        assert_exact(streamk.matmul(a[:m], b), a[:m], b)
    assert build.load.cache_info().misses == count


def test_the_cpu_needs_no_kernels():
    assert streamk.warmup(blank(8, 8)) == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"max_m": 0}, ValueError, "max_m"),
        ({"b": blank(8)}, ValueError, "b must have 2 dimensions"),
        ({"a": "fp16"}, TypeError, "a must be a torch.Tensor"),
        ({"a": FP16}, TypeError, "one dtype"),
        ({"bias": blank(3)}, ValueError, "bias must have shape"),
        ({"polciy": "gang"}, TypeError, "no option 'polciy'"),
        ({"schedule": streamk.schedulers.schedule(8, 8, 8)}, ValueError, "for one M"),
        ({"b": torch.nn.Linear(8, 8)}, ValueError, "convert it first"),
        ({"b": torch.nn.Identity(), "policy": "gang"}, TypeError, "their own options"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        streamk.warmup(**{"b": blank(8, 8), **change})
