"""How a command starts and ends: its common arguments, and one line and an exit status for each way of failing."""

import argparse
import errno
import io
import os
import signal
import sys
import textwrap
import warnings
from types import ModuleType
from typing import NoReturn

import longfold as lf
from longfold._errors import QualityWarning
from longfold.cli.output import CommandError, note, print_error

_EXIT_FAILURE = 1
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it.
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE.


class ArgumentParser(argparse.ArgumentParser):
    """Reports a wrong argument in one line, where argparse would print the whole usage first."""

    def error(self, message: str) -> NoReturn:
        print_error(f"{message} (see `{self.prog} --help`)")
        sys.exit(_EXIT_USAGE)


def add_command(parser: argparse.ArgumentParser, command: ModuleType) -> None:
    """Make `parser` the parser of `command`."""
    parser.description = command.HELP
    parser.epilog = "examples:\n" + textwrap.indent(textwrap.dedent(command.EXAMPLES).strip(), "  ")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    command.add_arguments(parser)
    if parser.get_default("json") is None:  # The command has no such option of its own.
        parser.add_argument("--json", action="store_true", help="print the result as one JSON document")
    parser.set_defaults(run=command.run)


def run_command(args: argparse.Namespace) -> int:
    """Run the command that `args` were parsed for, and return the exit status."""
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # It is None if the caller has closed it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may answer in a script that the locale lacks.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends a slow shutdown without a traceback.
        note("Interrupted.")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        print_error(str(error))
        if error.errno == errno.ENOSPC:
            _discard_output()
    except _memory_errors() as error:
        print_error(f"out of memory: {error}")
    except (CommandError, ValueError, lf.DeviceError) as error:
        print_error(str(error))
    return _EXIT_FAILURE


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if isinstance(message, QualityWarning):  # Its own remedy is in Python's terms.
        message = QualityWarning(message.harm, "use a format with more bits, or a larger --memory-budget")
    print_error(f"warning: {message}")


def _memory_errors() -> tuple[type[Exception], ...]:
    """PyTorch has its own for a GPU."""
    return MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)


def _discard_output() -> None:
    """Python flushes stdout again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
