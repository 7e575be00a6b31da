"""`longfold bench --work decode`, `prefill` and `encode`."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict

import longfold as lf
from longfold._bench.cases import Case, serving, sweep
from longfold._bench.contest import Contest
from longfold._bench.ours import Ours
from longfold._bench.paged import Paged
from longfold.cli.bench_tables import Tables
from longfold.cli.files import check_plot
from longfold.cli.output import CommandError, note, progress, report

FORMATS = ["f16", "int8", "int4", "tq4"]

_NOT_PAGED = ("append", "chunk", "sweep")
_EXCLUDED = {"paged": _NOT_PAGED, "serving": (*_NOT_PAGED, "tokens", "batch", "queries", "plot")}
_PLOT_TOKENS = (2048, 8192, 32768, 131072)
_MAX_KEY_ELEMENTS = 2**31
_MAX_STREAM_ELEMENTS = 2**28  # Checking a result takes about 50 bytes of host memory for each.
_MAX_QUERY_ELEMENTS = 2**28


def run(args: argparse.Namespace) -> None:
    for option, excluded in _EXCLUDED.items():
        if getattr(args, option) and (given := [name for name in excluded if getattr(args, name)]):
            raise CommandError(f"--{option} takes no --{given[0]}")
    formats = args.formats or FORMATS
    device = lf.Cache(len(formats), args.kv_heads or 8, args.head_dim, keys=formats, device=args.device).device()
    cases = _cases(args, device)
    for case in cases.values():
        _check(case)
    if args.plot:
        check_plot(args.plot)

    encodes = args.work == "encode"
    if args.paged or args.serving:
        ours = Paged(device, formats, max(cases.values(), key=lambda case: case.tokens)).entries
    else:
        ours = Ours(device, formats, args.chunk, encodes).entries
    contest = Contest(device, ours, with_peers=not (args.no_peers or encodes))
    results = {}
    with progress("Timing", len(cases)) as advance:
        ceiling = contest.read_bandwidth()
        for label, case in cases.items():
            result = results[label] = contest.run(case)
            if args.serving:  # With its peers it takes a minute.
                note(f"{label}: " + ", ".join(f"{x.name} {x.microseconds:,.1f} µs" for x in result.ours + result.peers))
            advance(1)

    tables = Tables(args.work, device, ceiling, results)
    document = {
        "work": args.work,
        "device": asdict(device),
        "read_gb_per_second": ceiling,
        "cases": tables.as_json(),
        "missing": contest.missing,
        "failures": contest.failures,
    }
    print_tables = tables.print_serving if args.serving else tables.print_sweep if args.sweep else tables.print_cases
    report(document, print_tables, args.json)
    for name, reason in contest.missing.items():
        note(f"Missing: {name}: {reason}")
    if contest.failures:
        raise CommandError("; ".join(contest.failures))
    if args.plot:
        from longfold._bench.plot import draw
        from longfold._plots import save

        save(draw(list(results.values()), f"Decode, {case.geometry}: {device.name}"), args.plot)


def _cases(args: argparse.Namespace, device: lf.Device) -> dict[str, Case]:
    is_prefill = args.work == "prefill"
    lengths: Sequence[int] = [2048 if device.backend == "cpu" else 8192] if is_prefill else [32768]
    lengths = args.tokens or (_PLOT_TOKENS if args.plot else lengths)
    heads = args.heads or 32, args.kv_heads or 8, args.head_dim
    cases = [
        Case(tokens, *heads, args.queries or (tokens if is_prefill else 1), args.batch or 1, bool(args.append))
        for tokens in lengths
    ]
    if args.serving:
        return serving(cases[0])
    if not args.sweep:
        return {str(case): case for case in cases}
    if len(cases) > 1 or args.plot:
        raise CommandError("--sweep takes one number for --tokens, and no --plot")
    return sweep(cases[0])


def _check(case: Case) -> None:
    if case.heads % case.kv_heads:
        raise CommandError(f"--heads {case.heads} is not a multiple of --kv-heads {case.kv_heads}")
    if case.queries > case.tokens:
        raise CommandError(f"{case.queries} queries need as many --tokens, not {case.tokens}")
    for factors, elements, limit in (
        ("--tokens", case.tokens, _MAX_STREAM_ELEMENTS),
        ("--batch times --tokens times --kv-heads", sum(case.lengths) * case.kv_heads, _MAX_KEY_ELEMENTS),
        ("--batch times --queries times --heads", case.batch * case.queries * case.heads, _MAX_QUERY_ELEMENTS),
    ):
        if elements * case.head_dim > limit:
            raise CommandError(f"{factors} times --head-dim may be at most {limit}")
