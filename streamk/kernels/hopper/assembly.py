"""The changes made to the Hopper kernel's PTX, for what Gluon cannot say.

Triton has no hook for one kernel's stages, so its backend is wrapped. Other kernels pass unchanged.
"""

import functools
import re
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend

from . import pairing

_ENTRY = re.compile(r"\.entry streamk_hopper\(.*?\n\{", re.DOTALL)
_DESCRIPTOR = re.compile(r"\.param \.align \d+ \.b8 (\w+)\[128\]")


def rewrite(ptx: str) -> str:
    if not _ENTRY.search(ptx):
        return ptx
    ptx, at_entry = pairing.rewrite(ptx)
    return _ENTRY.sub(lambda entry: entry[0] + at_entry + _prefetches(entry[0]), ptx)


def _prefetches(entry: str) -> str:
    """Otherwise the first copy through each descriptor waits for it to come from memory."""
    each = "mov.b64 at, {};\ncvta.param.u64 at, at;\n@first prefetch.tensormap [at];\n"
    return (
        "\n{\n.reg .pred first;\n.reg .b32 thread;\n.reg .b64 at;\n"
        "mov.u32 thread, %tid.x;\nsetp.eq.u32 first, thread, 0;\n"
        f"{''.join(map(each.format, _DESCRIPTOR.findall(entry)))}}}\n"
    )


def install() -> None:
    make_ptx = CUDABackend.make_ptx

    @functools.wraps(make_ptx)
    def rewriting(*arguments: Any, **keywords: Any) -> str:
        return rewrite(make_ptx(*arguments, **keywords))

    CUDABackend.make_ptx = rewriting
