"""`longfold eval`."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from longfold._evaluation.needles import MAX_NEEDLES, Haystack
from longfold._evaluation.settings import PEERS, LayerFormats, Outliers, Peer, Trial
from longfold._formats import Tiers
from longfold._sizes import format_bytes
from longfold.cli.documents import name_of, python_reference, read_document
from longfold.cli.files import add_plot_argument, check_plot
from longfold.cli.models import Checkpoint
from longfold.cli.options import add_budget_argument, add_model_arguments, at_least, check_device, parsed_by
from longfold.cli.output import CommandError, print_json, progress
from longfold.cli.scoreboard import DEFAULT_FORMATS, Row, describe, parse_formats, print_scores, score_caches
from longfold.cli.verdict import IN_CHUNKS, print_verdict, smallest_safe

HELP = "Measure what each format costs a model: bytes, speed, perplexity, KL divergence, top-1 agreement and retrieval."

EXAMPLES = """
longfold eval
longfold eval book.txt code.py --tokens 8192 --formats int8,int8/int4,int4 --peer all --plot quality.svg
longfold eval --formats tq3,tq3+int8@0:17    # int8 in layers 0 and 17
longfold eval --formats int4 --prefill-chunk-size 512 --outliers 20x64
longfold eval --model openai-community/gpt2 --formats int4 --peer q4_0,quanto4 --json
"""

_DEFAULT_TOKENS = 4096
_LEAST_SCORED, _MOST_SCORED = 128, 512  # By default an eighth of a text is scored, within these.
_DEFAULT_NEEDLES = 16
_TOKENS_A_NEEDLE = 128  # A shorter text gets fewer by default.
_COLUMNS = {  # Short, to fit in 80 characters.
    "bytes_per_token": "Bytes a\ntoken",
    "decode_tokens_per_second": "Decode\ntokens/s",
    "perplexity": "PPL",
    "kl_divergence": "KL",
    "top1_agreement": "Top-1",
    "needle_retrieval": "Needles",
}


@dataclass(frozen=True)
class _Text:
    name: str
    token_ids: list[int]
    prompt_tokens: int
    cold_share: float
    haystack: Haystack | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="text, PDF or DOCX files, or - for a pipe (default: Python's language reference)",
    )
    parser.add_argument("--built-in", action="store_true", help="take Python's language reference beside the files")
    parser.add_argument(
        "--formats",
        type=parsed_by(parse_formats),
        default=DEFAULT_FORMATS,
        metavar="LIST",
        help="each a format or KEYS/VALUES, then +FORMAT@LAYER:LAYER for layers that differ (default: %(default)s)",
    )
    parser.add_argument(
        "--tokens",
        type=at_least(1),
        metavar="N",
        help=f"use the first N tokens of each text (default: all of FILE, or {_DEFAULT_TOKENS} of the built-in text)",
    )
    parser.add_argument(
        "--scored-tokens",
        type=at_least(1),
        metavar="N",
        help=f"score the last N of them (default: an eighth, from {_LEAST_SCORED} to {_MOST_SCORED})",
    )
    parser.add_argument(
        "--needles",
        type=at_least(0),
        metavar="N",
        help=f"plant N facts and ask for them, at most {MAX_NEEDLES} "
        f"(default: one for each {_TOKENS_A_NEEDLE} tokens, up to {_DEFAULT_NEEDLES})",
    )
    parser.add_argument(
        "--peer",
        type=parsed_by(_parse_peers),
        action="extend",
        default=[],
        metavar="LIST",
        help=f"also score these, or all: {', '.join(PEERS)}; quanto and hqq take NAME:KEY_AXIS:VALUE_AXIS:GROUP_SIZE",
    )
    parser.add_argument(
        "--prefill-chunk-size",
        type=at_least(1),
        metavar="N",
        help="also score each format after the model has read the prompt through it, N tokens at a time",
    )
    parser.add_argument(
        "--outliers",
        type=parsed_by(lambda text: [Outliers.parse(each) for each in text.split(",")]),
        default=[],
        metavar="LIST",
        help="also score each format with RoPE pairs scaled in keys and inversely in queries: 20x64,5:20/8,randomx64",
    )
    add_budget_argument(parser, "also score the formats that are chosen to hold the longest text in SIZE")
    add_plot_argument(parser, "draw KL divergence against bytes a token")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    documents: dict[Path | None, str] = {None: python_reference()} if args.built_in or not args.files else {}
    documents |= {file: read_document(file, args.encoding) for file in dict.fromkeys(args.files)}
    if args.plot:
        check_plot(args.plot)
    check_device(args.device)
    tiers = Tiers(args.hot_tokens, args.exact_prefix)
    checkpoint = Checkpoint(args.model)
    _check_caches(args, checkpoint)
    token_ids = {file: _choose_tokens(args, checkpoint, file, text) for file, text in documents.items()}
    shortest, longest = min(map(len, token_ids.values())), max(token_ids.values(), key=len)
    scored = args.scored_tokens or min(max(shortest // 8, _LEAST_SCORED), _MOST_SCORED)
    needles = min(shortest // _TOKENS_A_NEEDLE, _DEFAULT_NEEDLES) if args.needles is None else args.needles
    texts = [_divide(file, ids, scored, needles, tiers, checkpoint) for file, ids in token_ids.items()]

    from longfold._evaluation.comparison import Comparison
    from longfold._evaluation.outliers import planted
    from longfold._evaluation.reading import Reading, plan_formats

    model = checkpoint.load(args.dtype, args.device)
    for outliers in args.outliers:
        with planted(model, outliers):  # It refuses a model that they would change, before any text is read.
            pass
    formats = {str(each): each for each in args.formats}
    if (budget := args.memory_budget) is not None:
        formats[f"{format_bytes(budget)} budget"] = plan_formats(model, longest, budget, tiers, args.device)

    def read(description: str, prompt: list[int], rest: list[int]) -> Reading:
        with progress(description, len(prompt)) as advance:
            return Reading(model, prompt, rest, tiers, advance)

    def comparisons() -> Iterator[Comparison]:
        for text in texts:
            ids, haystack = text.token_ids, text.haystack
            yield Comparison(
                read(f"Reading {text.name}", ids[: text.prompt_tokens], ids[text.prompt_tokens :]),
                (haystack, read("Reading it with needles", haystack.prompt, haystack.questions)) if haystack else None,
            )

    rows = score_caches(comparisons(), _trials(args, formats), args.peer, args.device)
    safest = smallest_safe(rows, list(map(str, args.formats)))

    setting = {"model": args.model, **checkpoint.placement_of(model), "texts": [text.name for text in texts]}
    setting |= {"tokens": len(longest), "scored_tokens": scored, "cold_share": min(text.cold_share for text in texts)}
    setting |= {"needles": needles * len(texts), "device": args.device, **vars(tiers)}
    if args.json:
        print_json({**setting, "results": rows, "smallest_safe_format": safest and safest["cache"]})
    else:
        print_scores(rows, setting, _COLUMNS)
        print_verdict(safest, rows[0])
    if args.plot:
        _plot(args, rows[1:], describe(setting))
    return 0


def _text_name(file: Path | None) -> str:
    return name_of(file) if file else "the built-in text"


def _divide(
    file: Path | None, token_ids: list[int], scored: int, needles: int, tiers: Tiers, checkpoint: Checkpoint
) -> _Text:
    name, prompt_tokens = _text_name(file), len(token_ids) - scored - 1
    cold_share = tiers.least_cold_share(range(prompt_tokens, len(token_ids) - 1)) if prompt_tokens > 0 else 0
    if cold_share <= 0.5:
        raise CommandError(
            f"with {len(token_ids):,} tokens of {name}, only {cold_share:.0%} of a scored token's context would be "
            "compressed, and most of it must be; give more tokens, or lower --scored-tokens or --hot-tokens"
        )
    haystack = Haystack.plant(token_ids, needles, tiers, checkpoint.encode) if needles else None
    return _Text(name, token_ids, prompt_tokens, cold_share, haystack)


def _trials(args: argparse.Namespace, formats: dict[str, LayerFormats]) -> dict[str, Trial]:
    trials = {}
    for name, each in formats.items():
        trials[name] = Trial(each)
        if args.prefill_chunk_size:
            trials[name + IN_CHUNKS] = Trial(each, prefill_chunk_size=args.prefill_chunk_size)
        trials |= {f"{name} {outliers}": Trial(each, outliers=outliers) for outliers in args.outliers}
    return trials


def _parse_peers(text: str) -> list[Peer]:
    return list(PEERS.values()) if text == "all" else [Peer.parse(name) for name in text.split(",")]


def _check_caches(args: argparse.Namespace, checkpoint: Checkpoint) -> None:
    from transformers import DynamicCache

    config = checkpoint.config
    for formats in args.formats:
        formats.per_layer(config.num_hidden_layers)
    for peer in args.peer:
        if not peer.missing_package():
            head_dim = vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads
            peer.check_model(head_dim, has_windows=any(DynamicCache(config=config).is_sliding))


def _plot(args: argparse.Namespace, rows: list[Row], title: str) -> None:
    from longfold._evaluation.plot import Point, draw
    from longfold._plots import save

    peers = set(map(str, args.peer))
    points = [
        Point(row["cache"], row["bytes_per_token"], row["kl_divergence"], is_peer=row["cache"] in peers)
        for row in rows
        if "missing" not in row
    ]
    save(draw(points, title), args.plot)


def _choose_tokens(args: argparse.Namespace, checkpoint: Checkpoint, file: Path | None, text: str) -> list[int]:
    limit = checkpoint.context_length
    context = f"the {limit:,}-token context of {args.model}"
    token_ids = checkpoint.start_of_text() + checkpoint.encode(text)
    if args.tokens is None:
        if file is None:
            return token_ids[: min(_DEFAULT_TOKENS, limit)]
        if len(token_ids) > limit:
            raise CommandError(
                f"{name_of(file)} has at least {len(token_ids):,} tokens, more than {context}; "
                f"pass --tokens {limit} to use its start"
            )
        return token_ids
    if args.tokens > limit:
        raise CommandError(f"--tokens {args.tokens} is more than {context}")
    if args.tokens > len(token_ids):
        raise CommandError(f"--tokens is {args.tokens}, but {_text_name(file)} has {len(token_ids):,}")
    return token_ids[: args.tokens]
