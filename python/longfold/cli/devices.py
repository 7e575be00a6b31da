"""`longfold devices`."""

import argparse
from dataclasses import asdict

import longfold as lf
from longfold.cli.output import CommandError, print_json, print_table, progress

HELP = "List the devices that can hold a cache."

_PASSED = "passed"

EXAMPLES = """
longfold devices
longfold devices --check
longfold devices --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        nargs="*",
        metavar="DEVICE",
        help="try the kernels on these devices, or on all but software GPUs, against a float64 reference",
    )


def run(args: argparse.Namespace) -> int:
    devices = lf.devices()
    checks = {}
    if args.check is not None:
        for device in [_named(name) for name in args.check] or [each for each in devices if not each.is_software]:
            checks[device.id] = _check(device)
    if args.json:
        print_json([asdict(each) | ({"check": checks[each.id]} if each.id in checks else {}) for each in devices])
    else:
        rows = [(d.id, d.name, checks.get(d.id, "software: used only when named" * d.is_software)) for d in devices]
        print_table(("Device", "Name", "Note"), rows, text_columns=3)
    if failed := [name for name, outcome in checks.items() if outcome != _PASSED]:
        raise CommandError(f"the check failed on {', '.join(failed)}")
    return 0


def _named(name: str) -> lf.Device:
    return lf.Cache(layers=1, kv_heads=1, head_dim=64, device=name).device()


def _check(device: lf.Device) -> str:
    try:
        with progress(f"Checking {device.id}"):
            device.self_test()
    except (lf.DeviceError, MemoryError) as error:
        return str(error)
    return _PASSED
