"""The wgmmas of neighbouring pieces as one, whose width is chosen at run time.

Each wgmma reads its left operand from shared memory again, and that bandwidth is what binds most
tiles. But Gluon's widths are constant powers of two. So the kernel multiplies piece by piece
between two marks. `rewrite` copies the loop around them once for each multiple of 8, with wgmmas
of that width in the marks' place, and jumps to the copy that a unit needs.
"""

import re
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...kernel_shapes import WIDTH_GRAIN
from .fragments import GRAIN
from .instructions import set_register

_COARSE = 32
_MARKED = re.compile(r"streamk_merge (\d+), (\d+), (\d+);(.*?)streamk_merged;", re.DOTALL)
_WGMMA = re.compile(
    r"(wgmma\.mma_async\S+?n)(\d+)(k\S+) \{([^}]+)\}, (%rd\d+|\{[^}]+\}), (%rd\d+), ([^;]+);"
)
_FENCE_OR_COMMIT = re.compile(r"wgmma\.(fence|commit_group)\.sync\.aligned;")
# A descriptor's bits 0 to 13 hold an address, in 16s of bytes. Bits 16 to 29 hold the distance
# between pieces whose lines run across K.
_MOVED = """.reg .b64 {0}; .reg .b32 {0}_low, {0}_high; mov.b64 {{{0}_low, {0}_high}}, {1};
add.s32 {0}_low, {0}_low, sixteens; {2} mov.b64 {0}, {{{0}_low, {0}_high}};"""
_SPREAD = "and.b32 right_low, right_low, 0xc000ffff; or.b32 right_low, right_low, {};"
# Triton joins the warps before a wait and a release. But a warp group's wgmmas complete together,
# and whatever else reads the stage feeds them.
_BARRIER = re.compile(r"bar\.sync[^;]+;")
_DEBUG_LABEL = re.compile(r"^\$L__tmp\d+:", re.MULTILINE)
_REGISTER = re.compile(r"%\w+")
_ASSIGNED = re.compile(r"^\s*[a-z]\S+\s+(%\w+),", re.MULTILINE)


class _Wgmma(NamedTuple):
    before_width: str
    width: str
    after_width: str
    sums: str
    left: str
    right: str
    options: str


@gluon.jit
def choose_width(lines):
    """Call before the loop."""
    set_register("choice", (lines - 1) // GRAIN)


@gluon.jit
def begin_merge(pieces: gl.constexpr, piece_bytes: gl.constexpr, narrowest: gl.constexpr):
    """`piece_bytes` is 0 if the right operand's lines run along K."""
    ptx: gl.constexpr = _opening(pieces, piece_bytes, narrowest)
    gl.inline_asm_elementwise(ptx, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def end_merge():
    gl.inline_asm_elementwise("streamk_merged; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _opening(pieces: int, piece_bytes: int, narrowest: int) -> str:
    return f"streamk_merge {pieces}, {piece_bytes}, {narrowest}; // $0"


def rewrite(ptx: str) -> str:
    while marked := _MARKED.search(ptx):
        begin = ptx.rindex("\n$L__BB", 0, marked.start())
        label = ptx[begin + 1 : ptx.index(":", begin)]
        loop = re.compile(rf"\n.*?\n(.*?bra\S*\s+){re.escape(label)};", re.DOTALL).match(ptx, begin)
        _expect(loop and "\n$L__BB" not in loop[1])
        assert loop is not None
        ptx = f"{ptx[:begin]}\n{label}:\n{_copies(loop[1])}{ptx[loop.end() :]}"
    return ptx


def _copies(loop: str) -> str:
    """`loop` lacks only the target of its last branch."""
    # Line information refers to these labels, which can stand only once.
    lines, loop = [*_DEBUG_LABEL.findall(loop), "{"], _DEBUG_LABEL.sub("", loop)
    loop = _BARRIER.sub("", loop)
    groups = [_Group(each) for each in _MARKED.finditer(loop)]
    around = _MARKED.split(loop)[:: _MARKED.groups + 1]
    wanted = range(WIDTH_GRAIN, groups[0].width + 1, WIDTH_GRAIN)
    # Only a tile at the edge is narrower than its shape allows, and copies are slow to compile.
    chosen = [min(each + -each % _COARSE, max(each, groups[0].narrowest)) for each in wanted]
    lines.append(f"widths: .branchtargets {', '.join(f'width{width}' for width in chosen)};")
    lines.append("brx.idx.uni streamk_choice, widths;")
    for width in sorted(set(chosen)):
        merged = "".join(
            text + each.merged(width) for text, each in zip(around, groups, strict=False)
        )
        lines += [f"width{width}:", f"{merged}{around[-1]}width{width};", "bra.uni merged;"]
    return "\n".join([*lines, "merged:", "}"])


class _Group:
    """What lies between two marks: the wgmmas of each piece in turn, and their arithmetic."""

    def __init__(self, marked: re.Match[str]) -> None:
        pieces, self._apart, self.narrowest = map(int, marked.groups()[:3])
        text = marked[4]
        found = [_Wgmma(*each) for each in _WGMMA.findall(text)]
        self._rest = re.sub(r"//.*", "", _FENCE_OR_COMMIT.sub("", _WGMMA.sub("", text)))
        count = len(found) // pieces
        _expect(count and len(found) == count * pieces and "wgmma" not in self._rest)
        self._firsts, self.width = found[:count], int(found[0].width) * pieces
        self._sums = [
            ",".join(each.sums for each in found[i::count]).split(",") for i in range(count)
        ]
        # The wgmmas move below the rest, so that may neither touch a sum nor reuse a register.
        assigned, used = _ASSIGNED.findall(self._rest), set(_REGISTER.findall(self._rest))
        _expect(len(assigned) == len(set(assigned)) and all(map(used.isdisjoint, self._sums)))

    def merged(self, width: int) -> str:
        lines = [self._rest, "{ .reg .b32 sixteens; shr.u32 sixteens, streamk_offset, 4;"]
        lines.append("wgmma.fence.sync.aligned;")
        spread = _SPREAD.format(self._apart >> 4 << 16) if self._apart else ""
        for first, sums in zip(self._firsts, self._sums, strict=True):
            name, registers = f"{first.before_width}{width}{first.after_width}", sums[: width // 2]
            moved, left = _MOVED.format("right", first.right, spread), first.left
            if left.startswith("%rd"):  # a descriptor, and not the operand's registers
                moved, left = _MOVED.format("left", left, "") + moved, "left"
            wgmma = f"{name} {{{','.join(registers)}}}, {left}, right, {first.options};"
            lines.append(f"{{ {moved}\n{wgmma} }}")
        return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


def _expect(condition: object) -> None:
    if not condition:
        raise RuntimeError("this Triton writes wgmma in a form that streamk does not know")
