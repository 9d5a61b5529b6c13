"""Writing a file whole, or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafting(output: Path) -> Iterator[Path]:
    """A path to write, which becomes `output` only if all goes well."""
    if output.exists() and not output.is_file():
        yield output  # a pipe or a device, which must not be replaced
        return
    output = output.resolve()
    draft = output.with_name(f".{output.name}.part")
    try:
        yield draft
        if output.exists():
            shutil.copymode(output, draft)
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
