"""`longfold ask`."""

import argparse
from pathlib import Path

from longfold._evaluation.settings import Formats
from longfold.cli.documents import read_document
from longfold.cli.models import Checkpoint
from longfold.cli.options import add_model_arguments, at_least, check_device, parsed_by
from longfold.cli.output import CommandError, format_bytes, note, print_json, progress

HELP = "Answer a question about a text file, reading it through a compressed cache."

EXAMPLES = """
longfold ask report.txt "What does the report conclude?"
longfold ask notes.md "Who is Ada?" --model Qwen/Qwen3-0.6B --format int8/int4
longfold ask notes.md "Who is Ada?" --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a plain text file")
    parser.add_argument("question", metavar="QUESTION")
    parser.add_argument(
        "--format",
        type=parsed_by(Formats.parse),
        default="int4",
        help="of the cache, or KEYS/VALUES (default: %(default)s)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=at_least(1),
        default=256,
        metavar="N",
        help="the longest answer (default: %(default)s)",
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    document = read_document(args.file, args.encoding)
    if not args.question.strip():
        raise CommandError("the question is empty")
    if args.question != args.question.encode(errors="replace").decode():
        raise CommandError("the question is not valid text in this terminal's encoding")
    check_device(args.device)

    checkpoint = Checkpoint(args.model, may_be_hybrid=True)
    before, after = checkpoint.frame_question(args.question)
    prompt = before + checkpoint.encode(document) + after
    room = checkpoint.context_length - len(prompt)
    if room < 1:
        raise CommandError(
            f"{args.file} and the question take at least {len(prompt):,} tokens, which leaves no room for an answer in "
            f"the {checkpoint.context_length:,}-token context of {args.model}; shorten the text or use another --model"
        )

    from longfold.cli.answers import generate_answer
    from longfold.transformers import enable
    from longfold.transformers._calls import read_prompt

    model = checkpoint.load(args.dtype)
    cache = enable(
        model,
        keys=args.format.keys,
        values=args.format.values,
        device=args.device,
        hot_tokens=args.hot_tokens,
        exact_prefix=args.exact_prefix,
    )
    with progress(f"Reading {args.file.name}", len(prompt) - 1) as advance:
        read_prompt(model, prompt[:-1], cache, advance)  # `generate` needs a token of its own to start from.
    answer = generate_answer(
        model, checkpoint.tokenizer, prompt, cache, max_new_tokens=min(args.max_new_tokens, room), stream=not args.json
    )

    if args.json:
        print_json(
            {
                "answer": answer.text,
                "finished": answer.finished,
                "model": args.model,
                "format": str(args.format),
                "prompt_tokens": len(prompt),
                "answer_tokens": answer.tokens,
                "cache_bytes": cache.nbytes,
            }
        )
        return 0
    if not answer.finished:
        limit = "--max-new-tokens" if args.max_new_tokens <= room else "the end of the model's context"
        note(f"The answer was cut short after {answer.tokens:,} tokens by {limit}.")
    note(f"The {args.format} cache holds {cache.get_seq_length():,} tokens in {format_bytes(cache.nbytes)}.")
    return 0
