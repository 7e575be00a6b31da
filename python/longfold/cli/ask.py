"""`longfold ask`."""

import argparse
from pathlib import Path

from longfold._formats import Formats
from longfold._sizes import format_bytes
from longfold.cli.documents import read_document
from longfold.cli.files import check_cache_file
from longfold.cli.models import Checkpoint
from longfold.cli.options import add_budget_argument, add_model_arguments, at_least, check_device, parsed_by
from longfold.cli.output import CommandError, note, print_json, progress

HELP = "Answer a question about a text file, reading it through a compressed cache."

EXAMPLES = """
longfold ask report.txt "What does the report conclude?"
longfold ask notes.md "Who is Ada?" --model Qwen/Qwen3-0.6B --format int8/int4
longfold ask book.txt "Who is Ada?" --cache book.safetensors --memory-budget 40MB
longfold ask notes.md "Who is Ada?" --json
"""

_QUESTION_TOKENS = 256  # A saved plan leaves this much of its budget for any later question.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a plain text file")
    parser.add_argument("question", metavar="QUESTION")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        type=parsed_by(Formats.parse),
        default="int4",
        help="of the cache, or KEYS/VALUES (default: %(default)s)",
    )
    add_budget_argument(formats, "choose each layer's formats to keep the cache within SIZE")
    parser.add_argument(
        "--cache", type=Path, metavar="CACHE", help="keep the document's cache in this file, for the next question"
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
    if args.cache:
        check_cache_file(args.cache)

    checkpoint = Checkpoint(args.model, may_be_hybrid=True)
    before, after = checkpoint.frame_question(args.question)
    start = before + checkpoint.encode(document)
    prompt = start + after
    room = checkpoint.context_length - len(prompt)
    if room < 1:
        raise CommandError(
            f"{args.file} and the question take at least {len(prompt):,} tokens, which leaves no room for an answer in "
            f"the {checkpoint.context_length:,}-token context of {args.model}; shorten the text or use another --model"
        )

    from longfold.cli.answers import generate_answer, reuse_saved
    from longfold.transformers import enable
    from longfold.transformers._calls import read_prompt

    model, max_new_tokens = checkpoint.load(args.dtype), min(args.max_new_tokens, room)
    has_budget = args.memory_budget is not None
    question_room = max(len(after), _QUESTION_TOKENS if args.cache else 0)
    formats = {"memory_budget": args.memory_budget, "max_tokens": len(start) + question_room + max_new_tokens}
    cache = enable(
        model,
        **(formats if has_budget else vars(args.format)),
        device=args.device,
        hot_tokens=args.hot_tokens,
        exact_prefix=args.exact_prefix,
    )
    reused, is_current = reuse_saved(cache, args.cache, start) if args.cache and args.cache.exists() else (0, False)
    with progress(f"Reading {args.file.name}", len(start) - reused) as advance:
        read_prompt(model, start[reused:], cache, advance)
    if args.cache and not is_current:
        cache.save(args.cache)
    answer = generate_answer(
        model, checkpoint.tokenizer, prompt, cache, max_new_tokens=max_new_tokens, stream=not args.json
    )

    name = "mixed" if has_budget else str(args.format)
    if args.json:
        print_json(
            {
                "answer": answer.text,
                "finished": answer.finished,
                "model": args.model,
                "format": name,
                "prompt_tokens": len(prompt),
                "reused_tokens": reused,
                "answer_tokens": answer.tokens,
                "cache_bytes": cache.nbytes,
                "layer_formats": cache.formats,
                "layer_errors": cache.errors,
            }
        )
        return 0
    if not answer.finished:
        limit = "--max-new-tokens" if args.max_new_tokens <= room else "the end of the model's context"
        note(f"The answer was cut short after {answer.tokens:,} tokens by {limit}.")
    note(f"The {name} cache holds {cache.get_seq_length():,} tokens in {format_bytes(cache.nbytes)}.")
    return 0
