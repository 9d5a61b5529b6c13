"""Device memory that outlives a call: tables and counters.

It lies outside every CUDA graph's pool, even when it is first needed during a capture. Launches
that can run at once never share counters: each stream has its own, and so has each stream of each
capture, because graphs captured on one stream may be replayed on several.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# Integers from one counter to the next: a 32-byte sector each, shared by a worker's lanes.
COUNTER_STRIDE = 8
_FEWEST_COUNTERS = 256
_RELAXED_CAPTURE = 2
_HIP_NAMES = {
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuStreamGetCaptureInfo_v2": "hipStreamGetCaptureInfo_v2",
    "cuThreadExchangeStreamCaptureMode": "hipThreadExchangeStreamCaptureMode",
}

# Absent from torch's builds without a GPU, which never call them.
current_device: Callable[[], int] = vars(torch._C).get("_cuda_getDevice", NotImplemented)
current_stream: Callable[[int], int] = vars(torch._C).get(
    "_cuda_getCurrentRawStream", NotImplemented
)
is_capturing: Callable[[], bool] = vars(torch._C).get(
    "_cuda_isCurrentStreamCapturing", NotImplemented
)
# (shape, strides, dtype) on the current device, in half the time of a call to the dispatcher.
empty: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]

Queue = tuple[int, int]  # a stream's handle, and the number of the capture it is in, or 0
_Answers = SimpleQueue[torch.Tensor | Exception]
_Requests = SimpleQueue[tuple[NDArray[np.int32], _Answers]]


class _Owner(NamedTuple):
    device: torch.device
    queue: Queue
    size: int


_lock = threading.Lock()
_counters: dict[_Owner, torch.Tensor] = {}
_captured_tables: set[torch.Tensor] = set()


def current_queue(device: int) -> Queue:
    stream = current_stream(device)
    # The default stream, whose handle is 0, cannot be captured.
    if not (stream and is_capturing()):
        return stream, 0
    status, number = ctypes.c_int(), ctypes.c_uint64()
    outputs = ctypes.byref(status), ctypes.byref(number), None, None, None
    _call_driver("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *outputs)
    return stream, number.value + 1


def ensure_context() -> None:
    """A new thread lacks the context that TMA descriptors need, until it calls CUDA's runtime."""
    is_capturing()


def hold(table: torch.Tensor, queue: Queue) -> None:
    """Keep `table` whole for what `queue`, the current one, runs: for good, if it is a capture."""
    if queue[1]:
        _captured_tables.add(table)
    else:
        table.record_stream(torch.cuda.current_stream(table.device))


def counters(device: torch.device, queue: Queue, count: int) -> torch.Tensor:
    """At least `count` counters, zero between the launches of `queue`. They are never freed."""
    owner = _Owner(device, queue, max(_FEWEST_COUNTERS, 1 << (count - 1).bit_length()))
    with _lock:
        if owner not in _counters:
            _counters[owner] = upload(np.zeros((owner.size, COUNTER_STRIDE), np.int32), device)
        return _counters[owner]


def upload(array: NDArray[np.int32], device: torch.device) -> torch.Tensor:
    """A copy on `device` that every stream may read at once. Waits for no queued kernel.

    A capture claims the allocations of its stream, and under torch.compile those of its thread.
    So the copy is made on another stream, by another thread.
    """
    answers: _Answers = SimpleQueue()
    _helper(device).put((array, answers))
    answer = answers.get()
    if isinstance(answer, Exception):
        raise answer
    return answer


@functools.cache
def _helper(device: torch.device) -> _Requests:
    """Unlike an executor, a daemon still serves threads that outlive the main one."""
    requests: _Requests = SimpleQueue()
    threading.Thread(target=_serve, args=(requests, device), daemon=True).start()
    return requests


def _serve(requests: _Requests, device: torch.device) -> None:
    is_ready = False
    while True:
        array, answers = requests.get()
        try:
            if not is_ready:
                _enter_own_stream(device)
                is_ready = True
            answers.put(torch.from_numpy(array).to(device))
        except Exception as error:
            answers.put(error)


def _enter_own_stream(device: torch.device) -> None:
    """Not one of torch's: it hands out 32 in turn, so the caller may be capturing on the same."""
    torch.cuda.set_device(device)
    _call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
    handle, non_blocking = ctypes.c_void_p(), 1
    _call_driver("cuStreamCreate", ctypes.byref(handle), non_blocking)
    torch.cuda.set_stream(torch.cuda.ExternalStream(handle.value, device))


def _call_driver(name: str, *arguments: object) -> None:
    name = _HIP_NAMES[name] if torch.version.hip else name
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libamdhip64.so" if torch.version.hip else "libcuda.so.1")
