"""The demo: `python -m longfold.cli.demo`."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from longfold._evaluation.capture import Capture, score_capture
from longfold._evaluation.settings import LayerFormats, Trial
from longfold._formats import Formats, Tiers
from longfold._sizes import format_bytes
from longfold.cli.documents import python_reference
from longfold.cli.models import Checkpoint, ModelUnavailableError
from longfold.cli.options import DEFAULT_MODEL, add_device_argument, check_device
from longfold.cli.output import CommandError, note, print_json, print_table, progress
from longfold.cli.runner import ArgumentParser, add_command, run_command
from longfold.cli.scoreboard import DEFAULT_FORMATS, parse_formats, print_scores, score_caches

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HELP = "A small real model reads a long text through a compressed cache, and the formats are compared."

EXAMPLES = """
python -m longfold.cli.demo
python -m longfold.cli.demo --device webgpu
"""

_MODELS = (DEFAULT_MODEL, "openai-community/gpt2")  # The first that can be had.
_TOKENS = 4096
_SCORED_SHARE = 0.25  # One sensitive token can outweigh a hundred others, so few tokens rank the formats by chance.
_ANSWER_TOKENS = 64
_ANSWER_FORMAT = LayerFormats(Formats("int4", "int4"))
_QUESTION = 'What is the "while" statement used for?'
_DTYPE = "f32"  # In 16 bits, the model's own rounding would hide what the best formats cost.
_COLUMNS = {
    "cache_bytes": "Bytes",
    "decode_tokens_per_second": "Decode tokens/s",
    "kl_divergence": "KL divergence",
    "top1_agreement": "Top-1 agreement",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument(
        "--capture", type=Path, metavar="FILE", help="recorded activations, to compare the formats on without a model"
    )


def run(args: argparse.Namespace) -> int:
    check_device(args.device)
    for name in _MODELS:
        try:
            checkpoint = Checkpoint(name)
            model = checkpoint.load(_DTYPE)
        except ModelUnavailableError as error:
            note(str(error))
        else:
            _run_on_model(checkpoint, model, args)
            return 0
    if args.capture is None:
        raise CommandError("no model can be had, and there is no --capture to use instead")
    _run_on_capture(args)
    return 0


def _run_on_model(checkpoint: Checkpoint, model: "PreTrainedModel", args: argparse.Namespace) -> None:
    from longfold._evaluation.comparison import Comparison
    from longfold._evaluation.reading import Reading
    from longfold.cli.answers import generate_answer

    # One reading of the text serves twice: the question follows it for the answer, and more text for the table.
    before, after = checkpoint.frame_question(_QUESTION)
    token_ids = (before + checkpoint.encode(python_reference()))[: min(_TOKENS, checkpoint.context_length)]
    scored = int(_SCORED_SHARE * len(token_ids))
    prompt, rest = token_ids[: -scored - 1], token_ids[-scored - 1 :]
    note(f"{checkpoint.name} reads {len(prompt):,} tokens of Python's language reference.")
    with progress("Reading", len(prompt)) as advance:
        reading = Reading(model, prompt, rest, Tiers(), advance)

    if not args.json:
        print(f"\nQuestion: {_QUESTION}\nAnswer, from the {_ANSWER_FORMAT} cache: ", end="", flush=True)
    answer = generate_answer(
        model,
        checkpoint.tokenizer,
        prompt + after,
        reading.longfold_cache(Trial(_ANSWER_FORMAT), args.device, lambda _: None),
        max_new_tokens=_ANSWER_TOKENS,
        stream=not args.json,
    )
    if not args.json:
        print("" if answer.finished else f"[stopped after {answer.tokens} tokens]\n", flush=True)

    trials = {str(each): Trial(each) for each in parse_formats(DEFAULT_FORMATS)}
    rows = score_caches([Comparison(reading)], trials, (), args.device)
    setting = {"model": checkpoint.name, "dtype": _DTYPE, "tokens": len(token_ids), "scored_tokens": scored}
    setting["cold_share"] = Tiers().least_cold_share(range(len(prompt), len(token_ids) - 1))
    if args.json:
        print_json({"source": "model", **setting, "question": _QUESTION, "answer": answer.text, "results": rows})
    else:
        print_scores(rows, setting, _COLUMNS)


def _run_on_capture(args: argparse.Namespace) -> None:
    capture = Capture.load(args.capture)
    layers, tokens, _, _ = capture.k.shape
    note("No model can be had, so the formats are compared on recorded queries, keys and values instead.")
    scores = {str(each): score_capture(capture, each.base, args.device) for each in parse_formats(DEFAULT_FORMATS)}
    if args.json:
        rows = [{"cache": name, **asdict(score)} for name, score in scores.items()]
        print_json({"source": "capture", "model": capture.model, "layers": layers, "tokens": tokens, "results": rows})
        return
    print_table(
        ("Cache", "Bytes", "Key error", "Value error", "Attention error"),
        [
            (name, format_bytes(s.cache_bytes), *(f"{e:.2%}" for e in (s.key_error, s.value_error, s.attention_error)))
            for name, s in scores.items()
        ],
        title=f"A capture of {capture.model}: {layers} layers, {tokens:,} tokens",
        caption="Errors are relative L2 norms, averaged over the layers.",
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m longfold.cli.demo")
    add_command(parser, sys.modules[__name__])
    return run_command(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
