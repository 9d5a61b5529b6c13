"""Which layers' weights a model reads for itself, and so would read without their FP8 scales."""

import dis
import inspect
import itertools
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

from torch.nn import Module, ModuleDict, ModuleList, Sequential


def exposed(modules: Collection[Module]) -> set[Module]:
    """Those whose weight is used by an enclosing module, or is made anew by a hook."""
    found = {each for each in modules if "weight" not in each._parameters}
    owners = {kind: _weight_owners(kind) for kind in set(map(type, modules))}
    for outer in modules:
        if read := owners[type(outer)]:
            for name, inner in outer.named_modules(remove_duplicate=False):
                if name.rpartition(".")[2] in read:
                    is_container = isinstance(inner, ModuleList | ModuleDict | Sequential)
                    found.update(inner.children() if is_container else [inner])
    return found


def _weight_owners(kind: type) -> set[str]:
    """The names of the modules whose `.weight` a forward pass may read."""
    reached = _forward_code(kind)
    owners = set()
    for code, names in reached:
        for is_attribute, owner in _weight_reads(code):
            if is_attribute:
                owners.add(owner)
            elif owner != "self":
                # A variable or an element could be any module that the method names, and a
                # parameter any that its callers name.
                owners |= names
                if owner in inspect.getargs(code).args:
                    owners.update(*(named for _, named in reached if code.co_name in named))
    return owners


def _weight_reads(code: CodeType) -> Iterator[tuple[bool, Any]]:
    """For each `owner.weight`: whether the owner is an attribute, and its name if it has one."""
    for inner in _nested(code):
        for before, load in itertools.pairwise(dis.get_instructions(inner)):
            if (load.opname, load.argval) == ("LOAD_ATTR", "weight"):
                # One instruction may load two variables.
                owner = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
                yield before.opname == "LOAD_ATTR", owner


def _forward_code(kind: type) -> list[tuple[CodeType, set[str]]]:
    """The class's forward methods, those that they name, and so on; each with the names it uses."""
    methods: dict[str, list[CodeType]] = {}
    for base in kind.__mro__:
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member) or isinstance(member, staticmethod)
            if is_method and inspect.isfunction(function := inspect.unwrap(member)):
                methods.setdefault(name, []).append(function.__code__)
    reached = []
    pending = [name for name in methods if "forward" in name]
    while pending:
        for code in methods.pop(pending.pop(), []):
            names = {name for inner in _nested(code) for name in inner.co_names}
            reached.append((code, names))
            pending += names
    return reached


def _nested(code: CodeType) -> Iterator[CodeType]:
    """With its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
