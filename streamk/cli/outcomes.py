"""How a command ends: with a whole file, or with one message and no file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import typer

# Bad input, a wrong result and lack of memory.
EXPECTED_ERRORS = ValueError, AssertionError, OSError, RuntimeError


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """An expected error ends in one message, without a traceback."""
    try:
        yield
    except EXPECTED_ERRORS as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error


def check_writable(output: Path, inputs: list[Path]) -> None:
    """Before the work, so that none is lost."""
    if output.exists() and not os.access(output, os.W_OK):
        raise ValueError(f"cannot write {output}: it is read-only")
    if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: {output.parent} is not a writable folder")
    if output.resolve() in [path.resolve() for path in inputs]:
        raise ValueError(f"cannot write {output}: it is also the input")
