"""Threads that each run torch on one core.

torch's own threads meet after every operation. With many small ones they crawl on a busy machine.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

_starting = threading.Lock()


@contextlib.contextmanager
def serial_threads() -> Iterator[ThreadPoolExecutor]:
    """As many as torch would use. On leaving, work that has not begun is dropped."""
    with _starting:
        count = torch.get_num_threads()
        pool, all_started = ThreadPoolExecutor(count), threading.Barrier(count)

        def start(_: int) -> None:
            torch.get_num_threads()  # A thread's first use of torch would undo the next line.
            torch.set_num_threads(1)
            all_started.wait()

        try:
            list(pool.map(start, range(count)))
        finally:
            all_started.abort()
            torch.set_num_threads(count)  # The setting is also the default of later threads.
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
