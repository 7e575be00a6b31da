"""`longfold bench`."""

import argparse
from pathlib import Path

from longfold._bench.delta_workload import ERROR_BOUNDS
from longfold._bench.workload import WrongResultError
from longfold._formats import known_format
from longfold.cli import bench_attention, bench_delta_rule, bench_generate
from longfold.cli.files import add_plot_argument, check_writable
from longfold.cli.options import DEFAULT_MODEL, add_device_argument, at_least, parsed_by, type_name
from longfold.cli.output import CommandError

HELP = "Time Longfold beside its peers, and check each result."

EXAMPLES = """
longfold bench
longfold bench --device webgpu --tokens 2048,32768,131072 --plot decode.svg --json decode.json
longfold bench --sweep --no-peers
longfold bench --serving --formats f16,int4
longfold bench --work prefill --formats f16,int4
longfold bench --work delta-rule --device cpu --tokens 2048,20480
longfold bench --work generate --tokens 256,8192
"""

_HEADS = ("heads", "kv_heads", "head_dim")
_CACHE = (*_HEADS, "formats", "chunk", "batch")
# What runs each work, and the options that it takes beside --device, --tokens, --no-peers and --json.
_WORKS = {
    "decode": (bench_attention.run, {*_CACHE, "queries", "append", "sweep", "plot", "paged", "serving"}),
    "prefill": (bench_attention.run, {*_CACHE, "queries", "append"}),
    "encode": (bench_attention.run, {*_CACHE}),
    "delta-rule": (bench_delta_rule.run, {*_HEADS, "dtype", "batch", "samples", "gate"}),
    "generate": (bench_generate.run, {"formats", "dtype", "model"}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = at_least(1)

    def add_count(flag: str, meaning: str) -> None:
        parser.add_argument(flag, type=count, metavar="N", help=meaning)

    def add_switch(flag: str, meaning: str) -> None:
        parser.add_argument(flag, action="store_true", default=None, help=meaning)

    parser.add_argument("--work", choices=_WORKS, default="decode", help="what to time (default: %(default)s)")
    add_device_argument(parser)
    parser.add_argument(
        "--tokens",
        type=lambda text: [count(part.strip()) for part in text.split(",")],
        metavar="N",
        help="lengths separated by commas "
        "(default: 32768; prefill and delta-rule: 2048, or 8192 on a GPU; generate: 256,8192)",
    )
    add_count("--heads", "query heads (default: 32); delta-rule: value heads (default: 16, or 32 on a GPU)")
    add_count("--kv-heads", "key and value heads (default: 8); delta-rule: key heads (default: --heads)")
    add_count("--head-dim", "the size of a head (default: 128)")
    parser.add_argument(
        "--formats",
        type=parsed_by(lambda text: list(dict.fromkeys(known_format(name.strip()) for name in text.split(",")))),
        help="separated by commas "
        f"(default: {','.join(bench_attention.FORMATS)}; generate: {','.join(bench_generate.FORMATS)})",
    )
    add_count("--queries", "attend for the newest N tokens at once (default: 1; prefill: all)")
    add_count("--batch", "sequences in one call; delta-rule: in a decoding step (default: 1)")
    add_count("--samples", "delta-rule: pack N samples of unequal lengths into the tokens")
    add_switch("--gate", "delta-rule: compute the decay and the sigmoid of beta within the call")
    add_switch("--append", "also time the append of the queries' tokens")
    add_count("--chunk", "fill the cache N tokens at a time")
    add_switch("--sweep", "decode: also with other heads, groups, queries and batches, to show any cliff")
    add_switch("--paged", "decode: time the paged operations, over shuffled pages, in place of a Cache")
    add_switch("--serving", "decode: --paged on a server's shapes, from one long row to 256 short ones")
    add_plot_argument(parser, "decode: draw the time against --tokens, by default from 2048 to 131072")
    parser.add_argument(
        "--dtype",
        type=type_name,
        choices=ERROR_BOUNDS,
        help="delta-rule: of q, k, v (default: f32, or bf16 on a GPU); generate: of the weights (default: f32)",
    )
    parser.add_argument("--model", help=f"generate: a Hugging Face name or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--no-peers", action="store_true", help="time Longfold alone")
    parser.add_argument(
        "--json",
        type=lambda text: text == "-" or Path(text),
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help="write the result as JSON to FILE, or without one print it in place of the tables",
    )


def run(args: argparse.Namespace) -> int:
    for option, value in vars(args).items():
        works = [work for work, (_, options) in _WORKS.items() if option in options]
        if value is not None and works and args.work not in works:
            raise CommandError(f"--{option.replace('_', '-')} is only for --work {', '.join(works)}")
    if isinstance(args.json, Path):
        check_writable(args.json)
        if args.plot and args.plot.resolve() == args.json.resolve():
            raise CommandError("--json and --plot name the same file")
    args.head_dim = args.head_dim or 128
    try:
        _WORKS[args.work][0](args)
    except WrongResultError as error:
        raise CommandError(str(error)) from None
    return 0
