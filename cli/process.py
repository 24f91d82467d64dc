"""The program's entry point, which turns every error and interruption into a message and an exit status."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from ctaflow.cli.exit_status import BAD_INPUT, FAILED, INTERRUPTED


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs `ctaflow` with `arguments`, by default those of the process, and exits."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A terminal that lacks µ shows ? and doesn't crash.
    try:
        _run(sys.argv[1:] if arguments is None else list(arguments))
    except KeyboardInterrupt:
        _end(INTERRUPTED, "interrupted")
    except MemoryError:
        _end(FAILED, "out of memory. Try a smaller case, or --engine analytic")
    except OSError as error:
        _end(FAILED, None if isinstance(error, BrokenPipeError) else _describe(error))


def _run(arguments: list[str]) -> NoReturn:
    # Imported here, so that Ctrl-C during start-up ends as cleanly as it does later.
    gc.disable()  # Imports make many objects that stay to the end, so no collection needs to walk them.
    try:
        from ctaflow.cli.app import app
        from ctaflow.reports.words import printable
        from ctaflow.sim.errors import CtaflowError, HardwareError, InputError
    finally:
        gc.freeze()
        gc.enable()

    try:
        app(arguments, prog_name="ctaflow", obj=arguments)
    except CtaflowError as error:
        _end(BAD_INPUT if isinstance(error, InputError | HardwareError) else FAILED, printable(str(error)))
    except SystemExit:
        sys.stdout.flush()  # A full disk only raises its error when the output is flushed.
        raise
    raise AssertionError("Typer always exits")


def _describe(error: OSError) -> str:
    return f"{error.filename or 'cannot write the output'}: {(error.strerror or str(error)).lower()}"


def _end(status: int, message: str | None) -> NoReturn:
    if message:
        with suppress(OSError):
            print(f"ctaflow: {message}", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # Python would flush again as it exits, and print the failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
