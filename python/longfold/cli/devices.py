"""`longfold devices`."""

import argparse
from dataclasses import asdict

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
        print_json([asdict(device) for device in devices])
    else:
        rows = [(d.id, d.name, "software: used only when named" if d.is_software else "") for d in devices]
        print_table(("Device", "Name", "Note"), rows, text_columns=3)
    return 0
