"""`longfold eval`."""

import argparse
from pathlib import Path

from longfold._evaluation.settings import PAGE_TOKENS, Peer, Tiers
from longfold.cli.documents import python_reference, read_document
from longfold.cli.models import Checkpoint
from longfold.cli.options import add_model_arguments, at_least, check_device, parsed_by
from longfold.cli.output import CommandError, print_json, progress
from longfold.cli.scoreboard import DEFAULT_FORMATS, parse_formats, print_scores, score_caches

HELP = "Measure what each format costs a model: bytes, speed, KL divergence and top-1 agreement."

EXAMPLES = """
longfold eval
longfold eval book.txt --tokens 8192 --formats int8,int8/int4,int4
longfold eval --model openai-community/gpt2 --formats int4 --peer quanto --json
"""

_DEFAULT_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, nargs="?", metavar="FILE", help="a plain text file (default: Python's language reference)"
    )
    parser.add_argument(
        "--formats",
        type=parsed_by(parse_formats),
        default=DEFAULT_FORMATS,
        metavar="LIST",
        help="each a format or KEYS/VALUES (default: %(default)s)",
    )
    parser.add_argument(
        "--tokens",
        type=at_least(1),
        metavar="N",
        help=f"use the first N tokens (default: all of FILE, or {_DEFAULT_TOKENS} of the built-in text)",
    )
    parser.add_argument(
        "--scored-tokens",
        type=at_least(1),
        default=128,
        metavar="N",
        help="score the last N of them (default: %(default)s)",
    )
    parser.add_argument(
        "--peer",
        type=parsed_by(Peer.parse),
        action="append",
        default=[],
        help="also score Transformers' 4-bit QuantizedCache: quanto, hqq, or BACKEND,KEY_AXIS,VALUE_AXIS,GROUP_SIZE; "
        "may be repeated",
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    text = read_document(args.file, args.encoding) if args.file else python_reference()
    check_device(args.device)
    tiers = Tiers(args.hot_tokens, args.exact_prefix)
    checkpoint = Checkpoint(args.model)
    token_ids = _choose_tokens(args, checkpoint, text)
    prompt, scored = token_ids[: -args.scored_tokens], token_ids[-args.scored_tokens :]
    if not tiers.compressed(len(prompt)):
        fewest = tiers.exact_prefix + PAGE_TOKENS + tiers.hot_tokens + args.scored_tokens
        raise CommandError(
            f"with {len(token_ids):,} tokens, some scored tokens would read nothing compressed; "
            f"give at least {fewest:,}, or lower --scored-tokens or --hot-tokens"
        )

    from longfold._evaluation.comparison import Comparison

    model = checkpoint.load(args.dtype)
    with progress("Reading the text", len(prompt)) as advance:
        comparison = Comparison(model, prompt, scored, tiers, advance)
    rows = score_caches(comparison, len(scored), args.formats, args.peer, args.device)

    setting = {"model": args.model, "dtype": args.dtype, "tokens": len(token_ids), "scored_tokens": len(scored)}
    if args.json:
        print_json({**setting, "device": args.device, **vars(tiers), "results": rows})
    else:
        print_scores(rows, **setting)
    return 0


def _choose_tokens(args: argparse.Namespace, checkpoint: Checkpoint, text: str) -> list[int]:
    limit = checkpoint.context_length
    context = f"the {limit:,}-token context of {args.model}"
    token_ids = checkpoint.start_of_text() + checkpoint.encode(text)
    if args.tokens is None:
        if args.file is None:
            return token_ids[: min(_DEFAULT_TOKENS, limit)]
        if len(token_ids) > limit:
            raise CommandError(
                f"{args.file} has at least {len(token_ids):,} tokens, more than {context}; "
                f"pass --tokens {limit} to use its start"
            )
        return token_ids
    if args.tokens > limit:
        raise CommandError(f"--tokens {args.tokens} is more than {context}")
    if args.tokens > len(token_ids):
        raise CommandError(f"--tokens is {args.tokens}, but {args.file or 'the built-in text'} has {len(token_ids):,}")
    return token_ids[: args.tokens]
