"""The user's own shapes, from a CSV file as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from ..dtypes import dtype_named
from ..schedulers.space import MAX_DIMENSION
from .classes import Setup
from .draws import Shape

_LAYOUTS = ("RC", "RR", "CC", "CR")
_SIZES = ("m", "n", "k")
_COLUMNS = (*_SIZES, "dtype", "layout")
_DELIMITERS = ",;\t|"
_LAST_HEADER_LINE = 200
_COMMENT = "# "  # with the space, since #N/A is a bad size
_TOTALS = re.compile(r"\b(sub)?totals?\b|^sum:?$", re.IGNORECASE)
# Three sizes in one cell are a row with another delimiter, and not a title.
_RUN_TOGETHER = re.compile(rf"\d+(?:[{_DELIMITERS} ]+\d+){{2}}")
# The mark between thousands, if there is one, differs from the decimal mark.
_NUMBER = re.compile(
    r"\+?(?P<whole>[1-9]\d*|[1-9]\d{0,2}(?P<mark>[,.'\u2019_\s])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d*))?(?P<exponent>[eE]\+?\d{1,2})?"
)


class Shapes(NamedTuple):
    cases: dict[int, tuple[Shape, Setup]]  # by line
    totals: list[int]  # the lines that hold sizes, and were left out as totals


def read_shapes(path: Path) -> Shapes:
    """A case for each row under the header, which names m, n and k, and maybe dtype and layout."""
    text = io.StringIO(path.read_text("utf-8-sig", errors="replace"))
    lines = ["\n" if line.startswith(_COMMENT) else line for line in text]
    start, delimiter, header = _find_header(path, lines)
    found = Shapes({}, [])
    for line, cells in _rows(path, lines, start + 1, delimiter):
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS}
        first = next(filter(None, cells), "")
        if first.startswith(_COMMENT):  # quoted, or not in the first column
            continue
        try:
            if len(cells) == 1 and _RUN_TOGETHER.search(first):
                raise ValueError(f"its cells are not parted by {delimiter!r}, as the header's are")
            if all(cell.lower() == name for name, cell in row.items()) or not any(row.values()):
                continue
            if _TOTALS.search(first):
                found.totals.append(line)
            elif any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            else:
                found.cases[line] = _case(row, delimiter)
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from error
    if not found.cases:
        raise ValueError(f"{path} has no shapes under its header")
    return found


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the sizes: its index, the delimiter that parts them, its names."""
    for index in range(min(len(lines), _LAST_HEADER_LINE)):
        for delimiter in _DELIMITERS:
            try:
                _, cells = next(_rows(path, lines, index, delimiter))
            except ValueError:
                continue  # a title, or another delimiter's quoting
            header = [cell.lower() for cell in cells]
            if set(_SIZES) <= set(header):
                if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                    raise ValueError(f"{path}, line {index + 1}: two columns are named {twice[0]}")
                return index, delimiter, header
    raise ValueError(
        f"{path} has no header that names the columns m, n and k; it must be CSV, saved as UTF-8"
    )


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """The rows from `lines[start]` on, each with the number of the line where it begins."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: the row is not valid CSV ({error})") from error


def _case(row: dict[str, str], delimiter: str) -> tuple[Shape, Setup]:
    m, n, k = (_size(name, row.get(name, ""), delimiter) for name in _SIZES)
    default = Setup()
    dtype = dtype_named(row.get("dtype") or default.a.name)
    layout = (row.get("layout") or default.layout).upper()
    if layout not in _LAYOUTS:
        raise ValueError(
            f"unknown layout {row['layout']!r}; choose one of {', '.join(_LAYOUTS)} "
            "(A then B, row- or column-major; a @ w.T is RC)"
        )
    return (m, n, k), Setup(dtype, dtype, layout)


def _size(name: str, text: str, delimiter: str) -> int:
    if not text:
        raise ValueError(f"{name} is missing")
    # Where commas part the cells, they are not decimal marks.
    if re.fullmatch(r"\d{1,3}[.,]\d{3}", text):
        if "." in text or delimiter != ",":
            raise ValueError(
                f"{name} is {text!r}, which may be a decimal; write it in digits alone"
            )
        text = text.replace(",", "")
    if match := _NUMBER.fullmatch(text):
        whole = re.sub(r"\D", "", match["whole"])
        value = Decimal(f"{whole}.{match['fraction'] or ''}{match['exponent'] or ''}")
        if int(value.as_tuple().exponent) > 0:
            raise ValueError(f"{name} is {text!r}, which may be rounded; write it in digits alone")
        if value <= MAX_DIMENSION and value == int(value):
            return int(value)
    raise ValueError(f"{name} must be a whole number from 1 to {MAX_DIMENSION:,}, not {text!r}")
