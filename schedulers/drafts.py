"""Writing a file whole, or not at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafting(output: Path) -> Iterator[Path]:
    """A path to write, which becomes `output` only if all goes well."""
    draft = output.with_name(f".{output.name}.part")
    try:
        yield draft
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
