"""Which layers' weights a model reads for itself, and so would read without their FP8 scales."""

import dis
import inspect
import itertools
from collections.abc import Collection, Iterator
from types import CodeType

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
    owners, reached = set(), _forward_code(kind)
    for code in reached:
        for inner in _nested(code):
            for before, load in itertools.pairwise(dis.get_instructions(inner)):
                if (load.opname, load.argval) != ("LOAD_ATTR", "weight"):
                    continue
                # One instruction may load two variables.
                owner = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
                if before.opname == "LOAD_ATTR":
                    owners.add(owner)
                elif owner != "self":
                    # A variable or an element could be any module that the method names.
                    owners |= _names(code)
                    if owner in inspect.getargs(code).args:
                        owners.update(*(n for n in map(_names, reached) if code.co_name in n))
    return owners


def _forward_code(kind: type) -> list[CodeType]:
    """The class's forward methods, and the methods that they name, and so on."""
    methods: dict[str, list[CodeType]] = {}
    for base in kind.__mro__:
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member) or isinstance(member, staticmethod)
            if is_method and inspect.isfunction(function := inspect.unwrap(member)):
                methods.setdefault(name, []).append(function.__code__)
    reached: list[CodeType] = []
    pending = [name for name in methods if "forward" in name]
    while pending:
        for code in methods.pop(pending.pop(), []):
            reached.append(code)
            pending += _names(code)
    return reached


def _names(code: CodeType) -> set[str]:
    return {name for inner in _nested(code) for name in inner.co_names}


def _nested(code: CodeType) -> Iterator[CodeType]:
    """With its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
