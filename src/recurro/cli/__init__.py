"""The `recurro` command."""

import faulthandler
import functools
import sys
import warnings

from recurro.cli.commands import BAD_INPUT, app
from recurro.cli.terminal import complain
from recurro.errors import RecurroError

__all__ = ["main"]

STANDARD_ERROR = 2


def main(arguments: list[str] | None = None) -> None:
    """Runs one command and exits. Bad input is one message, with no traceback."""
    faulthandler.enable(STANDARD_ERROR)  # If a peer crashes on a model, this names it.
    # A command may compile a model several times over, and says each thing once.
    warn = functools.cache(complain)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(f"warning: {message}")
        try:
            app(arguments, prog_name="recurro")
        except (RecurroError, OSError, MemoryError) as error:
            notes = getattr(error, "__notes__", [])
            complain("\n".join([f"error: {str(error) or 'out of memory'}", *notes]))
            sys.exit(BAD_INPUT)
