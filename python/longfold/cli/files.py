"""The files that a command writes. They are checked before the work, whose results would otherwise be lost."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from longfold import _core
from longfold.cli.output import CommandError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_plot_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"{meaning} ({', '.join(_PLOT_SUFFIXES)})")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise CommandError(f"cannot draw {path}: its name must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: pip install 'longfold[plot]'")
    check_writable(path)


def check_cache_file(path: Path) -> None:
    """One that exists must be a saved sequence, or the command would write over something else."""
    if path.exists():
        _core.saved_formats(os.fsencode(path))
    else:
        check_writable(path)


def check_writable(path: Path) -> None:
    target = Path(os.path.realpath(path))  # Of a link that leads nowhere yet, the file that would be made.
    existed = os.path.lexists(target)
    try:
        path.open("ab").close()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    if not existed:
        target.unlink()
