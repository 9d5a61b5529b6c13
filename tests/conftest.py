import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings
from operands import HAS_GPU, HAS_HOPPER

import streamk
from streamk import direct
from streamk.bench.duel import allowing_tf32

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # compiles faster
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


class Executor(NamedTuple):
    name: str
    device: str

    def matmul(self, a, b, **options):
        return streamk.matmul(a, b, executor=self.name, **options)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def matmul_precision():
    """TF32 is allowed, so that FP32 operands reach the Hopper kernel. It is exact on integers."""
    with allowing_tf32():
        yield torch.backends.cuda.matmul


@pytest.fixture
def kernel_device():
    """Where Triton's kernels run: the GPU, or failing that the interpreter."""
    pytest.importorskip("triton")
    if HAS_GPU:
        yield "cuda"
    else:
        import interpreter

        with interpreter.as_a_gpu():
            yield "cpu"
        direct.prepare_once.cache_clear()


@pytest.fixture(params=["reference", "portable", *["hopper"] * HAS_HOPPER])
def executor(request):
    if request.param == "reference":
        return Executor("reference", "cpu")
    return Executor(request.param, request.getfixturevalue("kernel_device"))


@pytest.fixture(params=["portable", "hopper"])
def gpu_executor(request):
    if not (HAS_HOPPER if request.param == "hopper" else HAS_GPU):
        pytest.skip("needs a GPU that runs this kernel")
    return Executor(request.param, "cuda")
