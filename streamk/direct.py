"""A call that goes straight to its executor, through the cache of prepared calls."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import devices, reference, views
from .aliasing import check_apart
from .arguments import Call, read_call
from .checks import checked_problem
from .gpus import H100, Gpu
from .inputs import Inputs
from .options import Options
from .planner import make_plan
from .plans import Plan

_Run = Callable[[Inputs, torch.Tensor], None]


class _Prepared(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    run: _Run


def run(data: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    """`data` is in the order of `read_call`'s parameters, and `options` in that of `Options`."""
    call, inputs = read_call(*data)
    try:
        prepared = prepare_once(call, *options)
    except TypeError:
        prepared = None
    shape, dtype, execute = prepared or _prepare_unhashable(call, options)
    out: torch.Tensor | None = data[-1]
    if out is None:
        out = inputs.a.new_empty(size=shape, dtype=dtype)  # torch parses a named size sooner
    elif not out.is_meta:
        claim(out, inputs)
    execute(inputs, out)
    return out


def claim(out: torch.Tensor, inputs: Inputs) -> None:
    """Check that `out` may be written, and tell autograd that it is."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode, and cannot be written outside it")
    check_apart(out, inputs)
    torch.autograd.graph.increment_version(out)


def planned(call: Call, gpu: Gpu | None, options: Options, emulated: bool = False) -> Plan:
    """The plan of a folded call, under torch's settings as the call found them."""
    options = copy.copy(options)
    if call.deterministic:
        options.reduction = "fixup"
    if call.carveout and options.workers is None:
        options.workers = max((gpu or H100).sms - max(call.carveout, 0), 1)
    return make_plan(checked_problem(call), gpu, options, emulated)


def _prepare(fields: tuple[Any, ...], *options: Any) -> _Prepared:
    given = Call(*fields)
    call, copied = views.folded(given)
    device = call.a[3]
    execute: _Run
    if device.type == "meta":
        Options(*options)
        problem, execute = checked_problem(call), _run_on_meta
    else:
        chosen = planned(call, devices.gpu_of(device), Options(*options))
        problem, execute = chosen.problem, _executor(chosen, call, copied)
    return _Prepared(views.result_shape(given), getattr(torch, problem.out.dtype.torch), execute)


prepare_once = functools.lru_cache(maxsize=1024, typed=True)(_prepare)


def _prepare_unhashable(call: tuple[Any, ...], options: tuple[Any, ...]) -> _Prepared:
    """For a tile given as a list, a policy object, or a wrong argument for the checks to name."""
    options = tuple(tuple(each) if isinstance(each, list) else each for each in options)
    try:
        hash((call, options))
    except TypeError:
        return _prepare(call, *options)
    return prepare_once(call, *options)


def _executor(plan: Plan, call: Call, copied: set[str]) -> _Run:
    execute: _Run
    if plan.executor == "reference" or not plan.schedule.space.steps:
        execute = functools.partial(reference.run, plan)
    else:
        from .launch import Launch  # Triton is needed only here.

        execute = Launch(plan, call.a[3])
        if not copied:
            # A launch reads only addresses, which views would not change.
            return execute

    def on_matrices(inputs: Inputs, out: torch.Tensor) -> None:
        shape = plan.problem.out_shape
        matrix = out.new_empty(shape) if "out" in copied else out.view(shape)
        execute(views.reshaped(inputs, call), matrix)
        if "out" in copied:
            out.copy_(matrix.view(out.shape))

    return on_matrices


def _run_on_meta(inputs: Inputs, out: torch.Tensor) -> None:
    """Meta tensors have no values to compute."""
