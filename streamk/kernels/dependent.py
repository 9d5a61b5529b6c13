"""Dependent launch, from sm_90 on: a kernel starts while the one before it is still ending."""

import triton
import triton.language as tl


@triton.jit
def let_next_kernel_start():
    _statement("griddepcontrol.launch_dependents; // $0")


@triton.jit
def wait_for_previous_kernel():
    """Until this returns, nothing but a schedule's table may be read, and nothing written."""
    _statement("griddepcontrol.wait; // $0")


@triton.jit
def _statement(ptx: tl.constexpr):
    tl.inline_asm_elementwise(ptx, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
