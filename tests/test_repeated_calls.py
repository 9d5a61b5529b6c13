"""A repeated call is not read again, and yet whatever differs from the first is noticed.

Most changes here keep each tensor's address and shape, by which a repeat is found.
"""

import contextlib
import functools
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from operands import BF16, E4M3, FP16, FP32, assert_exact, assert_same_bits, exact, pair
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import streamk
from streamk import calls, direct, planner, repeats, resident, routes

pytest.importorskip("triton")
import interpreter
from triton.backends.amd.driver import HIPLauncher
from triton.backends.nvidia.driver import CudaLauncher

from streamk import launch
from streamk.kernels import build

SIDE = 16


@pytest.fixture
def gpu(monkeypatch):
    """CPU tensors take a GPU's path, in the interpreter. Readings and launches are noted."""
    noted = SimpleNamespace(readings=0, launches=[])

    def is_direct(data):
        noted.readings += 1
        return routes.is_direct(data)

    def load(variant, device):
        def run(*arguments):
            _, programs, stream, *values = arguments
            noted.launches.append(
                SimpleNamespace(variant=variant, programs=programs, stream=stream, values=values)
            )
            with alone:
                interpreter.load(variant, device).bind(*arguments)()

        return build.Loaded(lambda *arguments: functools.partial(run, *arguments), [])

    alone = threading.Lock()  # The interpreter's state is global.
    monkeypatch.setattr(calls, "routes", mock.Mock(wraps=routes, is_direct=is_direct))
    direct.prepare_once.cache_clear()
    with (
        interpreter.as_a_gpu(),
        mock.patch.object(build, "load", load),
        mock.patch.object(planner, "executors", return_value=("portable",)),
    ):
        yield noted
    direct.prepare_once.cache_clear()
    torch.use_deterministic_algorithms(False)
    torch._C._set_sm_carveout_experimental(None)


def learn(gpu, *operands, call=streamk.matmul, **options):
    """Make a call until it is recognised, and give the result of that one."""
    for _ in range(2):
        call(*operands, **options)
    before = gpu.readings
    result = call(*operands, **options)
    assert gpu.readings == before
    return result


def squares(dtype=BF16):
    return (torch.randint(-2, 3, (SIDE, SIDE)).to(dtype) for _ in range(2))


def test_a_repeat_reads_the_present_values_into_a_new_result(gpu):
    a, b = squares()
    first, old = learn(gpu, a, b), a.clone()
    assert_exact(streamk.matmul(a.neg_(), b), a, b)
    assert_exact(first, old, b)


def test_calls_that_alternate_are_all_recognised(gpu):
    a, b = squares()
    products = [(a[:m], b[:, :n]) for m in (1, 5, 16) for n in (8, 16)] + [(a, b.T), (a.T, b)]
    for each in products * 2:
        streamk.matmul(*each)
    gpu.readings = 0
    for each in products:
        assert_exact(streamk.matmul(*each), *each)
    assert gpu.readings == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: (a.T, b),
        lambda a, b: (a, b.T),
        lambda a, b: (b, a),
        lambda a, b: (a, a),
        lambda a, b: (a.view(FP16), b.view(FP16)),
        lambda a, b: (a, b[:1].expand(SIDE, SIDE)),
        lambda a, b: (a.t_(), b),
        lambda a, b: (a.set_(torch.cat([a.flatten(), a[0]])[1:257].view_as(a)), b),
    ],
)
def test_other_operands(gpu, change):
    a, b = squares()
    learn(gpu, a, b, out_dtype=FP32)
    a, b = change(a, b)
    assert_exact(streamk.matmul(a, b, out_dtype=FP32), a, b)


def test_other_tensors_under_a_keyword(gpu):
    a, b = squares()
    residual, scales = torch.randn(SIDE, SIDE), torch.arange(2.0 * SIDE)[:, None]
    learn(gpu, a, b, residual=residual, out_dtype=FP32)
    for other in residual.T, residual.clone():
        c = streamk.matmul(a, b, residual=other, out_dtype=FP32)
        assert torch.equal(c, exact(a, b) + other)
    learn(gpu, a, b, scale_a=scales[:SIDE], out_dtype=FP32)
    c = streamk.matmul(a, b, scale_a=scales[::2], out_dtype=FP32)
    assert torch.equal(c, exact(a, b) * scales[::2])


def test_one_tensor_under_two_keywords(gpu):
    (a, b), scale = squares(E4M3), torch.tensor(2.0)
    assert torch.equal(learn(gpu, a, b, scale_a=scale, scale_b=scale), 4 * exact(a, b, BF16))
    with pytest.raises(TypeError, match="scale_b must be"):
        streamk.matmul(a, b, scale_a=scale, scale_b=scale.view(torch.int32))


def test_other_constants(gpu):
    a, b = squares()
    learn(gpu, a, b, alpha=2.0)
    assert torch.equal(streamk.matmul(a, b, alpha=3.0), 3 * exact(a, b, BF16))
    assert_exact(streamk.matmul(a, b, beta=2.0), a, b)
    learn(gpu, a, b, workers=1)
    for workers in True, 1.0, [1]:
        with pytest.raises(TypeError, match="workers must be an integer"):
            streamk.matmul(a, b, workers=workers)


@pytest.mark.parametrize("name", ["alpha", "scale_a", "scale_out"])
def test_the_sign_of_a_zero(gpu, name):
    a, b = torch.ones(2, SIDE, SIDE, dtype=BF16)
    out = torch.empty(SIDE, SIDE)
    for zero in [0.0] * 3 + [-0.0] * 3 + [0] * 3 + [-0.0]:
        streamk.matmul(a, b, out=out, **{name: zero})
        assert_same_bits(out, torch.full_like(out, zero), zero)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", ["a", "b", "residual"])
@pytest.mark.parametrize(
    "change",
    [
        torch.nested.as_nested_tensor,
        lambda x: x._neg_view(),
        lambda x: x.to_sparse(),
        lambda x: x.to("meta"),
        lambda x: x.view(torch.int16),
        lambda x: x.tolist(),
        lambda x: (x.untyped_storage().resize_(0), x)[1],
    ],
)
def test_what_cannot_be_multiplied_is_still_refused(gpu, name, change):
    given = {name: torch.ones(1, SIDE, SIDE, dtype=BF16) for name in ("a", "b", "residual")}
    learn(gpu, **given)
    gpu.launches.clear()
    given[name] = change(given[name])
    with pytest.raises((TypeError, ValueError)):
        streamk.matmul(**given)
    assert not gpu.launches


def test_tf32(gpu, matmul_precision):
    a, b = squares(FP32)
    for precision in "tf32", "ieee", "tf32":
        matmul_precision.fp32_precision = precision
        streamk.matmul(a, b)
        assert gpu.launches[-1].variant.tf32 == (precision == "tf32")
        learn(gpu, a, b)


def test_deterministic_mode(gpu):
    a, b = squares()
    for mode in False, True, False:
        torch.use_deterministic_algorithms(mode)
        streamk.matmul(a, b, reduction="atomic")
        assert gpu.launches[-1].variant.atomic != mode
        learn(gpu, a, b, reduction="atomic")


def test_the_carve_out(gpu):
    a, b = pair(16, 16, 512)
    learn(gpu, a, b, policy="stream_k")
    assert gpu.launches[-1].programs > 1
    torch._C._set_sm_carveout_experimental(131)
    streamk.matmul(a, b, policy="stream_k")
    assert gpu.launches[-1].programs == 1


def test_autocast(gpu):
    a, b = squares(FP32)
    learn(gpu, a, b)
    with torch.autocast("cpu", BF16):
        assert [streamk.matmul(a, b).dtype for _ in range(3)] == [BF16] * 3
    assert streamk.matmul(a, b).dtype == FP32


@pytest.mark.parametrize("name", ["a", "b", "bias"])
def test_gradients(gpu, name):
    given = dict(zip("ab", squares(), strict=True), bias=torch.ones(SIDE))
    learn(gpu, **given)
    given[name].requires_grad_()
    assert streamk.matmul(**given).grad_fn
    with torch.no_grad():
        assert not learn(gpu, **given).requires_grad
    assert all(streamk.matmul(**given).grad_fn for _ in range(3))


@pytest.mark.parametrize("is_hidden", [False, True])
def test_dispatch_modes(gpu, is_hidden):
    class Noting(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return is_hidden

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    (a, b), seen = squares(), []
    learn(gpu, a, b)
    with Noting():
        streamk.matmul(a, b)
    assert seen == [torch.ops.streamk.matmul.default]


def test_subclasses(gpu):
    class Marked(torch.Tensor):
        pass

    a, b = squares()
    learn(gpu, a, b)
    assert all(type(streamk.matmul(a.as_subclass(Marked), b)) is Marked for _ in range(3))
    assert type(learn(gpu, torch.nn.Parameter(a, requires_grad=False), b)) is torch.Tensor


def test_transforms(gpu):
    a, b = squares()
    learn(gpu, a, b)
    with pytest.raises(NotImplementedError, match="transforms"):
        torch.vmap(lambda x: streamk.matmul(a, b))(torch.ones(2))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        streamk.matmul(forward_ad.make_dual(a, a.clone()), b)


def test_tracers(gpu):
    a, b = squares()
    learn(gpu, a, b)
    traced, _ = torch.jit._get_trace_graph(lambda x: streamk.matmul(x, b), a)
    assert "streamk::matmul" in str(traced)
    graphs = []
    torch.compile(streamk.matmul, backend=lambda graph, _: graphs.append(graph) or graph)(a, b)
    assert "streamk.matmul" in graphs[0].code


def test_out(gpu):
    (a, b), out = squares(), torch.ones(SIDE, SIDE)
    assert learn(gpu, a, b, out=out) is out
    version = out._version
    assert_exact(streamk.matmul(a, b, out=out), a, b)
    assert out._version == version + 1
    with torch.inference_mode():
        out = learn(gpu, a, b, out=torch.empty(SIDE, SIDE))
    with torch.no_grad(), pytest.raises(ValueError, match="inference mode"):
        streamk.matmul(a, b, out=out)


def test_groups_follow_their_ends(gpu):
    a, b = torch.ones(8, SIDE, dtype=BF16), torch.ones(2, SIDE, SIDE, dtype=BF16)
    b[1], offs = 2, torch.tensor([4, 8], dtype=torch.int32)
    learn(gpu, a, b, offs, call=streamk.grouped_matmul)
    offs[0] = 1
    assert streamk.grouped_matmul(a, b, offs)[:, 0].tolist() == [16] + [32] * 7
    with pytest.raises(TypeError, match="positional"):
        streamk.matmul(a, b, offs)


@torch.no_grad()
def test_a_layer_is_recognised(gpu):
    layer, (x, _) = streamk.nn.Linear(SIDE, SIDE, dtype=BF16), squares()
    streamk.testing.assert_close(learn(gpu, x, call=layer), x, layer.weight.T, bias=layer.bias)


def test_streams_and_captures_have_their_own_counters(gpu):
    a, b = pair(16, 16, 256)
    options = {"policy": "stream_k", "workers": 2}
    learn(gpu, a, b, **options)
    counters = []
    for stream, capture in (0, 0), (7, 0), (7, 1), (7, 2), (7, 0):

        def describe(name, handle, status, number, *others, capture=capture):
            number._obj.value = capture

        with mock.patch.multiple(
            resident,
            current_stream=mock.Mock(return_value=stream),
            is_capturing=mock.Mock(return_value=capture > 0),
            _call_driver=describe,
        ):
            assert_exact(streamk.matmul(a, b, **options), a, b)
        assert gpu.launches[-1].stream == stream
        counters.append(gpu.launches[-1].values[-2])
    assert len(set(counters)) == 4
    assert counters[-1] == counters[1]


def test_the_operands_device_is_made_current(gpu):
    a, b = squares()
    learn(gpu, a, b)
    with (
        mock.patch.object(resident, "current_device", side_effect=[1, a.device.index]),
        mock.patch.object(torch.cuda, "device", return_value=contextlib.nullcontext()) as entered,
    ):
        assert_exact(streamk.matmul(a, b), a, b)
    entered.assert_called_once_with(a.device.index)


def test_each_thread_is_held_to_its_own_state(gpu):
    a, b = squares(FP32)
    b.requires_grad_()
    with torch.no_grad():
        learn(gpu, a, b)

    def work(number):
        with torch.set_grad_enabled(number % 2 == 1), torch.autocast("cpu", BF16, number % 4 > 1):
            return streamk.matmul(a, b)

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(12), timeout=120))
    for number, c in enumerate(results):
        assert (c.requires_grad, c.dtype) == (number % 2, BF16 if number % 4 > 1 else FP32)
        assert_exact(c, a, b)


def test_no_tensor_or_evicted_table_is_kept(gpu):
    (a, b), bias, out = squares(), torch.ones(SIDE), torch.empty(SIDE, SIDE)
    tables = []
    upload = resident.upload
    with mock.patch.object(resident, "upload", lambda *x: tables.append(upload(*x)) or tables[-1]):
        learn(gpu, a, b, bias=bias, out=out)
    storages = [weakref.ref(each.untyped_storage()) for each in (a, b, bias, out)]
    table = weakref.ref(tables.pop())
    direct.prepare_once.cache_clear()
    assert table() is None
    assert torch.equal(streamk.matmul(a, b, bias=bias, out=out), exact(a, b) + 1)
    del a, b, bias, out
    gc.collect()
    assert all(storage() is None for storage in storages)


def test_the_caches_are_bounded(gpu, monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_KEYS", 3)
    monkeypatch.setattr(launch, "_MOST_BOUND", 3)
    a, b = squares()
    for alpha in range(1, 8):
        learn(gpu, a, b, alpha=alpha)
    assert len(inspect.getclosurevars(streamk.matmul).nonlocals["seen"]) <= 3
    assert len(launch._bound) <= 3


def test_the_public_signature_is_whole():
    signature = inspect.signature(streamk.matmul)
    assert signature.parameters["alpha"].default == 1.0
    assert signature.return_annotation is torch.Tensor


@pytest.mark.parametrize("launcher", [CudaLauncher, HIPLauncher])
def test_a_bound_launch_is_what_tritons_launcher_would_make(launcher, monkeypatch):
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    run, seen = object.__new__(launcher), []
    vars(run).update(
        {name: name for name in launcher.__init__.__code__.co_names},
        launch=lambda *arguments: seen.append(arguments),
        gsan_enabled=False,
        global_scratch_size=0,
        profile_scratch_size=0,
    )
    bind = build.binder(SimpleNamespace(run=run, function=9, packed_metadata=(4, 1, 1024)))
    for cluster, stream, values in (1, 0, (5, 0.5)), (2, 7, (5, 0.5)), (2, 7, (6, -0.0)):
        bind(cluster, 132, stream, *values)()
        run(132 // cluster, 1, 1, stream, 9, (4, cluster, 1024), None, None, None, *values)
        assert seen[-2] == seen[-1]


def test_the_uploading_thread_hands_back_results_and_errors(monkeypatch):
    enter = mock.Mock(side_effect=[RuntimeError("no stream"), None])
    monkeypatch.setattr(resident, "_enter_own_stream", enter)
    monkeypatch.setattr(resident, "_helper", functools.cache(resident._helper.__wrapped__))
    array, device = np.arange(4, dtype=np.int32), torch.device("cpu")
    with pytest.raises(RuntimeError, match="no stream"):
        resident.upload(array, device)
    assert [resident.upload(array, device).tolist() for _ in range(2)] == [[0, 1, 2, 3]] * 2
