"""The `longfold` command.

Each subcommand is a module with `HELP`, `EXAMPLES`, `add_arguments(parser)` and `run(args) -> int`. PyTorch and
Transformers take seconds to import and are optional, so a subcommand imports them only once its input is checked.
"""

import argparse
import sys
from collections.abc import Sequence

from longfold import __version__
from longfold.cli import ask, bench, devices, evaluate
from longfold.cli.runner import ArgumentParser, add_command, run_command

__all__ = ["main"]

_COMMANDS = {"ask": ask, "eval": evaluate, "bench": bench, "devices": devices}

_EXAMPLES = """\
examples:
  longfold ask report.pdf "What does the report conclude?"
  longfold eval --formats int8,int4,tq3
  longfold bench
  longfold devices
"""


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parse(sys.argv[1:] if argv is None else argv))


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Options may stand between a command's files. argparse allows that only in a parser without subcommands."""
    if not words or words[0] not in _COMMANDS or "--" in words:
        return _parser().parse_args(words)
    parser = ArgumentParser(prog=f"longfold {words[0]}")
    add_command(parser, _COMMANDS[words[0]])
    return parser.parse_intermixed_args(words[1:])


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="longfold",
        description="Long-context attention over compressed KV caches.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"longfold {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        add_command(subparsers.add_parser(name, help=command.HELP), command)
    return parser
