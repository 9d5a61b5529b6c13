"""A call that goes straight to its executor, through the cache of prepared calls."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import devices, reference, views
from .aliasing import check_apart
from .arguments import ORDINARY, Call, read_call
from .checks import checked_problem
from .gpus import H100, Gpu
from .inputs import Inputs
from .options import Options
from .planner import make_plan
from .plans import Plan
from .torch_dtypes import to_torch

if TYPE_CHECKING:
    from .launch import Launch

# Is told the fields of a `Call` that was one launch, that launch, and its inputs.
Note = Callable[[tuple[Any, ...], "Launch", Inputs], None]
_Run = Callable[[Inputs, Any], torch.Tensor]


class _Prepared(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    run: _Run
    launch: "Launch | None" = None  # if `run` is no more than that. It can make the result.


def run(data: tuple[Any, ...], options: tuple[Any, ...], note: Note | None = None) -> torch.Tensor:
    """`data` is in the order of `read_call`'s parameters, and `options` in that of `Options`."""
    call, inputs = read_call(*data)
    try:
        prepared = prepare_once(call, *options)
    except TypeError:
        prepared = None
    shape, dtype, execute, launch = prepared or _prepare_unhashable(call, options)
    out: torch.Tensor | None = data[-1]
    if out is None:
        if not launch or type(inputs.a) not in ORDINARY:
            out = inputs.a.new_empty(size=shape, dtype=dtype)  # torch parses a named size sooner
    elif not out.is_meta:
        claim(out, inputs)
    result = execute(inputs, out)
    if note and launch:
        note(call, launch, inputs)
    return result


def claim(out: torch.Tensor, inputs: Inputs) -> None:
    """Check that `out` may be written, and tell autograd that it is."""
    check_apart(out, inputs)
    mark_written(out)


def mark_written(out: torch.Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode, and cannot be written outside it")
    torch.autograd.graph.increment_version(out)


def planned(call: Call, gpu: Gpu | None, options: Options, emulated: bool = False) -> Plan:
    """The plan of a folded call, under torch's settings as the call found them."""
    options = copy.copy(options)
    _, deterministic, carveout = call.settings
    if deterministic:
        options.reduction = "fixup"
    if carveout and options.workers is None:
        options.workers = max((gpu or H100).sms - max(carveout, 0), 1)
    return make_plan(checked_problem(call), gpu, options, emulated)


def _prepare(fields: tuple[Any, ...], *options: Any) -> _Prepared:
    given = Call(*fields)
    call = views.folded(given)
    device, shape = call.a[3], views.result_shape(given)
    if device.type == "meta":
        Options(*options)
        return _Prepared(shape, to_torch(checked_problem(call).out.dtype), lambda inputs, out: out)
    plan = planned(call, devices.gpu_of(device), Options(*options))
    dtype = to_torch(plan.problem.out.dtype)
    execute: _Run
    if plan.executor == "reference" or not plan.schedule.space.steps:
        execute = functools.partial(reference.run, plan)
    else:
        from .launch import Launch  # Triton is needed only here.

        launch = Launch(plan, device, shape=shape)
        execute = launch.run
        if not call.copied:
            # A launch reads only addresses, which views would not change.
            return _Prepared(shape, dtype, execute, launch)
    on_matrices = functools.partial(_on_matrices, execute, call, plan.problem.out_shape)
    return _Prepared(shape, dtype, on_matrices)


prepare_once = functools.lru_cache(maxsize=1024, typed=True)(_prepare)


def _prepare_unhashable(call: tuple[Any, ...], options: tuple[Any, ...]) -> _Prepared:
    """For a tile given as a list, a policy object, or a wrong argument for the checks to name."""
    options = tuple(tuple(each) if isinstance(each, list) else each for each in options)
    try:
        hash((call, options))
    except TypeError:
        return _prepare(call, *options)
    return prepare_once(call, *options)


def _on_matrices(
    execute: _Run,
    call: Call,
    shape: tuple[int, ...],
    inputs: Inputs,
    out: torch.Tensor,
) -> torch.Tensor:
    matrix = out.new_empty(shape) if "out" in call.copied else out.view(shape)
    execute(views.reshaped(inputs, call), matrix)
    return out.copy_(matrix.view(out.shape)) if "out" in call.copied else out
