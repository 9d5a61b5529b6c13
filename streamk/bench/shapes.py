"""The user's own shapes, from a CSV file as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from ..dtypes import dtype_named
from ..schedulers.space import MAX_DIMENSION
from .classes import Setup, Shape

_LAYOUTS = ("RC", "RR", "CC", "CR")
_SIZES = ("m", "n", "k")
_COLUMNS = (*_SIZES, "dtype", "layout")
_DELIMITERS = ",;\t|"
_LAST_HEADER_LINE = 200
# A first cell that begins a comment, or a row of totals. #N/A is neither.
_ASIDE = re.compile(r"# |(sub|grand )?total:?$|sum:?$", re.IGNORECASE)
# The mark between thousands, if there is one, differs from the decimal mark.
_NUMBER = re.compile(
    r"\+?(?P<whole>[1-9]\d*|[1-9]\d{0,2}(?P<mark>[,.'\u2019_\s])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d*))?(?P<exponent>[eE]\+?\d{1,2})?"
)


def read_shapes(path: Path) -> list[tuple[Shape, Setup]]:
    """A case for each row under the header, which names m, n and k, and maybe dtype and layout."""
    lines = io.StringIO(path.read_text("utf-8-sig", errors="replace")).readlines()
    start, delimiter, header = _find_header(path, lines)
    cases = []
    for line, cells in _rows(path, lines, start + 1, delimiter):
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS}
        is_header = all(cell.lower() == name for name, cell in row.items())
        if is_header or not any(row.values()) or _ASIDE.match(next(filter(None, cells))):
            continue
        try:
            if any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            cases.append(_case(row, delimiter))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from error
    if not cases:
        raise ValueError(f"{path} has no shapes under its header")
    return cases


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
