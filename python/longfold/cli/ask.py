"""`longfold ask`."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from longfold._formats import Formats
from longfold._sizes import format_bytes
from longfold.cli.documents import STANDARD_INPUT, name_of, read_document
from longfold.cli.files import check_cache_file
from longfold.cli.models import Checkpoint
from longfold.cli.options import add_budget_argument, add_model_arguments, at_least, check_device, parsed_by
from longfold.cli.output import CommandError, note, print_error, print_json

if TYPE_CHECKING:
    from longfold.cli.conversation import Conversation

HELP = "Answer questions about documents, reading them through a compressed cache."

EXAMPLES = """
longfold ask report.pdf "What does the report conclude?"
longfold ask contract.docx notes.md    # a conversation
longfold ask - "Why did the build fail?"    # the text comes from a pipe
longfold ask notes.md "Who is Ada?" --model Qwen/Qwen3-0.6B --format int8/int4
longfold ask book.txt "Who is Ada?" --cache book.safetensors --memory-budget 40MB
"""

# What a memory budget keeps free after the documents, besides one answer.
_QUESTION_TOKENS = 256  # If its plan is saved, for any later question.
_CONVERSATION_TOKENS = 1024

_FILE_NAME = re.compile(r"-|\S+\.[A-Za-z]\w{0,4}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [FILE ...] [QUESTION] [options]"
    parser.add_argument(
        "words",
        nargs="+",
        metavar="FILE",
        help="text, PDF or DOCX files, or - for a pipe; then a question, or none to hold a conversation",
    )
    parser.add_argument("--question", help="in place of QUESTION, for one that could be taken for a file's name")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        type=parsed_by(Formats.parse),
        default="int4",
        help="of the cache, or KEYS/VALUES (default: %(default)s)",
    )
    add_budget_argument(formats, "choose each layer's formats to keep the cache within SIZE")
    parser.add_argument(
        "--cache", type=Path, metavar="CACHE", help="keep the documents' cache in this file, for the next run"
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
    files, question = _files_and_question(args)
    texts = {path: read_document(path, args.encoding) for path in files}
    if question is not None:
        _check_question(question)
    elif args.json:
        raise CommandError("--json prints one answer, so it needs a question")
    elif not (sys.stdout if STANDARD_INPUT in files else sys.stdin).isatty():
        raise CommandError("there is no question, and no terminal to type one in; give it after the files")
    check_device(args.device)
    if args.cache:
        check_cache_file(args.cache)

    checkpoint = Checkpoint(args.model)
    names = name_of(files[0]) if len(files) == 1 else f"the {len(files)} files"
    before, after = checkpoint.frame_question(question or "?")
    start = before + checkpoint.encode(_joined(texts))
    if (length := len(start) + len(after)) >= checkpoint.context_length:
        raise CommandError(
            f"{names} and the question take at least {length:,} tokens, which leaves no room for an answer in the "
            f"{checkpoint.context_length:,}-token context of {args.model}; shorten the text or use another --model"
        )

    kept_free = _CONVERSATION_TOKENS if question is None else _QUESTION_TOKENS if args.cache else 0
    conversation = _begin(args, checkpoint, start, max(len(after), kept_free) + args.max_new_tokens)
    reused = conversation.read_documents(names, args.cache)
    cache, format_name = conversation.cache, str(args.format) if args.memory_budget is None else "mixed"
    if question is None:
        _converse(conversation, is_after_pipe=STANDARD_INPUT in files)
    else:
        answer = conversation.answer(question, stream=not args.json)
        if args.json:
            result = {"answer": answer.text, "finished": answer.finished, "model": args.model, "format": format_name}
            result |= checkpoint.placement_of(conversation.model)
            result |= {"prompt_tokens": length, "reused_tokens": reused, "answer_tokens": answer.tokens}
            print_json(
                result | {"cache_bytes": cache.nbytes, "layer_formats": cache.formats, "layer_errors": cache.errors}
            )
            return 0
    note(f"The {format_name} cache holds {cache.get_seq_length():,} tokens in {format_bytes(cache.nbytes)}.")
    return 0


def _files_and_question(args: argparse.Namespace) -> tuple[list[Path], str | None]:
    """A last word that looks like a file's name is one, so that a slip in it is not asked as a question."""
    *others, last = args.words
    is_file = args.question is not None or not others or _may_name_a_file(last)
    names, question = (args.words, args.question) if is_file else (others, last)
    if stray := [name for name in names[1:] if name.isalpha() and not _may_name_a_file(name)]:
        raise CommandError(f"there is no file {stray[0]}; if that word is part of the question, put it all in quotes")
    return list(dict.fromkeys(map(Path, names))), question


def _may_name_a_file(word: str) -> bool:
    """What exists need not be a regular file: a shell's `<(command)` is a pipe."""
    return bool(_FILE_NAME.fullmatch(word)) or os.path.exists(word)  # noqa: PTH110  Path's raises for a long word.


def _check_question(question: str) -> None:
    if not question.strip():
        raise CommandError("the question is empty")
    if question != question.encode(errors="replace").decode():
        raise CommandError("the question is not valid text in this terminal's encoding")


def _joined(texts: dict[Path, str]) -> str:
    """Several documents get their names, so that a question can tell them apart."""
    if len(texts) == 1:
        return next(iter(texts.values()))
    names = {path: name_of(path).encode(errors="replace").decode() for path in texts}
    return "\n\n".join(f"Document: {names[path]}\n\n{text.rstrip()}" for path, text in texts.items())


def _begin(args: argparse.Namespace, checkpoint: Checkpoint, start: list[int], room: int) -> "Conversation":
    """Loads the weights. A memory budget must hold `room` tokens after `start`."""
    from longfold.cli.conversation import Conversation
    from longfold.transformers import enable

    model, longest, formats = checkpoint.load(args.dtype, args.device), checkpoint.context_length, vars(args.format)
    if args.memory_budget is not None:
        longest = min(len(start) + room, longest)
        formats = {"memory_budget": args.memory_budget, "max_tokens": longest}
    cache = enable(model, **formats, device=args.device, hot_tokens=args.hot_tokens, exact_prefix=args.exact_prefix)
    return Conversation(checkpoint, model, cache, start, longest, args.max_new_tokens)


def _converse(conversation: "Conversation", *, is_after_pipe: bool) -> None:
    if is_after_pipe:  # The questions come from the terminal that shows the answers.
        os.dup2(os.open(os.ttyname(sys.stdout.fileno()), os.O_RDONLY), sys.stdin.fileno())
    note("Type a question. Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    for question in _typed_lines():
        try:
            _check_question(question)
            conversation.answer(question, stream=True)
        except CommandError as error:
            print_error(str(error))
        except KeyboardInterrupt:
            print(flush=True)
            note("Stopped.")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Python may be built without it.
        import readline  # noqa: F401  It gives `input` editing and a history.
    # A prompt must not end up in a file that takes the answers.
    prompt = "> " if sys.stdout.isatty() else ""
    with contextlib.suppress(EOFError):
        while True:
            if (line := input(prompt)).strip():
                yield line
    note("")
