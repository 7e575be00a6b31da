"""What every command prints through: results on stdout, progress and remarks on stderr.

File names, documents and answers come from outside, so nothing here interprets them: rich's markup is off, and
control characters are spelled out before they can reach a terminal.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

# C0 and C1 controls but tab and newline, and the overrides that reverse the text after them.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class CommandError(Exception):
    """A problem that the user can mend. It is printed as one line, and the exit status is 1."""


def printable(text: str) -> str:
    """Return `text` with its control characters spelled out, so that a terminal shows them and obeys none."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def note(text: str) -> None:
    """Print a remark that is no part of the result."""
    stderr.print(printable(text), style="dim", soft_wrap=True)


def print_error(message: str) -> None:
    stderr.print(f"longfold: {printable(' '.join(message.split()))}", style="red", soft_wrap=True)


def print_json(result: object, file: TextIO | None = None) -> None:
    print(json.dumps(result, indent=2, allow_nan=False), file=file)


def report(result: object, print_tables: Callable[[], None], as_json: bool | Path) -> None:
    """Print the tables, or `result` in their place. Given a file, write `result` there and print the tables too."""
    if isinstance(as_json, Path):
        with as_json.open("w") as file:
            print_json(result, file)
    if as_json is True:
        print_json(result)
    else:
        print_tables()


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, title: str = "", caption: str = "", text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` columns are aligned left, and the rest, its numbers, right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    if title:
        stdout.print(printable(title), style="bold", soft_wrap=True)
    stdout.print(table)
    if caption:
        stdout.print(printable(caption), style="dim", soft_wrap=True)


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a bar while the block runs, if stderr is a terminal. Yields the function that advances it.

    Without a `total`, the bar only shows that work goes on.
    """
    counters = (MofNCompleteColumn(), TimeRemainingColumn()) if total is not None else ()
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *counters,
        console=stderr,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # The bar shares the cores with what is being timed.
        disable=not stderr.is_terminal,
    ) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda steps: bar.advance(task, steps)
