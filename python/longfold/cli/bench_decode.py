"""`longfold bench --work decode`."""

import argparse
from dataclasses import asdict
from importlib.util import find_spec

import longfold as lf
from longfold._bench import ours
from longfold._bench.timing import Timing, warm_up_seconds
from longfold._bench.workload import Shape, Workload, make_workload
from longfold.cli.output import CommandError, format_bytes, note, print_table, progress, report

FORMATS = "f16,int8,int4,tq4"

_MAX_ELEMENTS = 2**29  # Of the keys. Checking a result takes about 24 bytes of host memory for each.


def run(args: argparse.Namespace) -> None:
    tokens, *others = args.tokens or [32768]
    if others:
        raise CommandError("--work decode takes one number for --tokens")
    shape = Shape(tokens, args.heads or 32, args.kv_heads or 8, args.head_dim)
    formats = [name.strip() for name in (FORMATS if args.formats is None else args.formats).split(",")]
    device = _check(shape, formats, args.device)
    warm_up = warm_up_seconds(device)

    timings = []
    with progress("Timing", len(formats) + 1) as advance:
        inputs = make_workload(shape)
        for name in formats:
            timings.append(ours.time_decode(inputs, name, device, args.chunk or shape.tokens, warm_up))
            advance(1)
        peers = [] if args.no_peers else _time_peers(inputs, device, warm_up)

    results = {"longfold": [asdict(t) for t in timings], "peers": [asdict(t) for t in peers]}
    document = {"device": asdict(device), "shape": asdict(shape), **results}
    report(document, lambda: _print(shape, device, timings, peers), args.json)


def _check(shape: Shape, formats: list[str], device: str) -> lf.Device:
    if shape.heads % shape.kv_heads:
        raise CommandError(f"--heads {shape.heads} is not a multiple of --kv-heads {shape.kv_heads}")
    if shape.tokens * shape.kv_heads * shape.head_dim > _MAX_ELEMENTS:
        raise CommandError(f"--tokens times --kv-heads times --head-dim may be at most {_MAX_ELEMENTS}")
    return lf.Cache(len(formats), shape.kv_heads, shape.head_dim, keys=formats, device=device).device()


def _time_peers(inputs: Workload, device: lf.Device, warm_up: float) -> list[Timing]:
    if find_spec("torch") is None:
        note("Missing peer: PyTorch is not installed.")
        return []
    from longfold._bench import pytorch

    on_gpu = device.backend != "cpu"
    if not pytorch.can_run(on_gpu):
        note("Missing peer: PyTorch has no CUDA device here.")
        return []
    return list(pytorch.time_decode(inputs, on_gpu, warm_up))


def _print(shape: Shape, device: lf.Device, timings: list[Timing], peers: list[Timing]) -> None:
    base = min(peers, key=lambda timing: timing.microseconds, default=timings[0])
    on_gpu = device.backend != "cpu"

    def row(timing: Timing) -> list[str]:
        cells = [
            timing.name,
            format_bytes(timing.bytes),
            f"{timing.microseconds:,.1f}",
            f"{timing.bytes / timing.microseconds / 1e3:,.0f}",
            f"{base.microseconds / timing.microseconds:.2f}x",
            f"{timing.error:.0e}",
        ]
        extras = ["" if value is None else f"{value:,.0f}" for value in (timing.host_microseconds, timing.clock_mhz)]
        return cells + extras if on_gpu else cells

    print_table(
        ["Cache", "Bytes", "µs", "GB/s", "Speed", "Error", *(["Host µs", "MHz"] if on_gpu else [])],
        map(row, timings + peers),
        title=f"Decode over {shape.tokens:,} tokens, {shape.heads} heads on {shape.kv_heads} of {shape.head_dim}: "
        + device.name,
        caption=f"Speed is against {base.name}. Error is against float64 attention over what the cache holds.",
    )
