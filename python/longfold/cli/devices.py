"""`longfold devices`."""

import argparse

import longfold as lf
from longfold.cli.output import print_json, print_table

HELP = "List the devices that can hold a cache."

EXAMPLES = """
longfold devices
longfold devices --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments of its own."""


def run(args: argparse.Namespace) -> int:
    devices = lf.devices()
    if args.json:
        print_json([{"backend": d.backend, "name": d.name, "is_software": d.is_software} for d in devices])
    else:
        rows = [(d.backend, d.name, "software: used only when named" if d.is_software else "") for d in devices]
        print_table(("Back end", "Name", "Note"), rows, text_columns=3)
    return 0
