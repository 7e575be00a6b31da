"""`longfold bench --work delta-rule`."""

import argparse
from dataclasses import asdict
from importlib.util import find_spec

import longfold as lf
from longfold._bench.delta_jobs import Contestant, DeltaTiming, GateRefusedError, time_delta_rule
from longfold._bench.delta_ours import Ours
from longfold._bench.delta_workload import Variant
from longfold._bench.workload import Shape
from longfold._device import describe, open_device
from longfold._sizes import format_bytes
from longfold.cli.output import CommandError, note, print_table, progress, report

_MAX_ELEMENTS = 2**29  # Of v. The host holds about a dozen arrays of its size.
_MAX_HEAD_DIM = 256
_PEER_PACKAGES = {"cpu": ("torch", "transformers"), "cuda": ("torch", "triton", "fla")}


def run(args: argparse.Namespace) -> None:
    device = describe(open_device(args.device).info)
    tokens, heads, dtype = (2048, 16, "f32") if device.backend == "cpu" else (8192, 32, "bf16")
    heads, dtype = args.heads or heads, args.dtype or dtype
    shapes = [Shape(count, heads, args.kv_heads or heads, args.head_dim) for count in args.tokens or [tokens]]
    variant = Variant(args.batch or 1, args.samples or 1, bool(args.gate))
    for shape in shapes:
        _check(shape, variant)

    contestants: list[Contestant] = [Ours(device), *([] if args.no_peers else _peers(device, dtype, variant))]
    timings = []
    with progress("Timing", len(contestants) * (1 + 2 * len(shapes))) as advance:
        for contestant in contestants:
            try:
                for timing in time_delta_rule(contestant, shapes, dtype, variant):
                    timings.append(timing)
                    advance(1)
            except GateRefusedError as error:
                raise CommandError(f"{contestant.name} refuses --gate here, so add --no-peers: {error}") from None
    ours, peers = [t for t in timings if t.name == Ours.name], [t for t in timings if t.name != Ours.name]

    settings = asdict(shapes[0]) | {"tokens": [shape.tokens for shape in shapes], "dtype": dtype}
    results = {"longfold": [asdict(t) for t in ours], "peers": [asdict(t) for t in peers]}
    document = {"device": asdict(device), "shape": settings, "variant": asdict(variant), **results}
    report(document, lambda: _print(shapes[0], dtype, device, ours, peers), args.json)


def _check(shape: Shape, variant: Variant) -> None:
    if variant.samples > shape.tokens:
        raise CommandError(f"--samples {variant.samples} need as many --tokens")
    if shape.heads % shape.kv_heads:
        raise CommandError(f"--heads {shape.heads} is not a multiple of --kv-heads {shape.kv_heads}")
    if shape.head_dim > _MAX_HEAD_DIM:
        raise CommandError(f"--head-dim may be at most {_MAX_HEAD_DIM}")
    if max(shape.tokens, variant.rows * shape.head_dim) * shape.heads * shape.head_dim > _MAX_ELEMENTS:
        raise CommandError(f"--tokens times --heads times --head-dim, and the states, may be at most {_MAX_ELEMENTS}")


def _peers(device: lf.Device, dtype: str, variant: Variant) -> list[Contestant]:
    if device.backend not in _PEER_PACKAGES:
        return []
    if missing := [package for package in _PEER_PACKAGES[device.backend] if find_spec(package) is None]:
        note(f"Missing peer: {missing[0]} is not installed.")
        return []
    if device.backend == "cpu" and (variant.has_gate or variant.samples > 1):
        note("Missing peer: Transformers' own code takes neither --gate nor --samples.")
        return []
    if device.backend == "cpu":
        from longfold._bench.delta_fallback import Fallback

        return [Fallback()]
    import torch

    if not torch.cuda.is_available() or dtype == "f32":
        note("Missing peer: flash-linear-attention needs 16 bits, and a PyTorch that is built for CUDA.")
        return []
    from longfold._bench.delta_fla import FlashLinearAttention

    return [FlashLinearAttention(device)]


def _print(shape: Shape, dtype: str, device: lf.Device, ours: list[DeltaTiming], peers: list[DeltaTiming]) -> None:
    on_gpu = device.backend != "cpu"

    def row(timing: DeltaTiming, base: DeltaTiming | None) -> list[str]:
        cells = [timing.work, timing.name, f"{timing.tokens:,}", f"{timing.microseconds / 1e3:,.3f}"]
        cells.append(f"{timing.microseconds / timing.tokens:,.2f}")
        if on_gpu:
            cells += ["" if x is None else f"{x:,.0f}" for x in (timing.host_microseconds, timing.clock_mhz)]
        else:
            cells.append("" if timing.extra_bytes is None else format_bytes(timing.extra_bytes))
        return [*cells, f"{base.microseconds / timing.microseconds:.1f}x" if base else ""]

    rows = []
    for index, timing in enumerate(ours):
        rows += [row(timing, peers[index]), row(peers[index], None)] if peers else [row(timing, None)]
    print_table(
        ["Work", "By", "Tokens", "ms", "µs/token", *(["Host µs", "MHz"] if on_gpu else ["Memory"]), "Speed"],
        rows,
        title=f"Gated delta rule, {shape.heads} heads on {shape.kv_heads} of {shape.head_dim}, {dtype}: {device.name}",
        caption=f"Longfold's error against float64 is at most {max(timing.error for timing in ours):.0e}."
        + ("" if on_gpu else " Memory is the extra peak, results included."),
        text_columns=2,
    )
