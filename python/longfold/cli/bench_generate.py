"""`longfold bench --work generate`."""

import argparse
import itertools
from dataclasses import asdict
from typing import TYPE_CHECKING

import longfold as lf
from longfold.cli.documents import python_reference
from longfold.cli.models import Checkpoint
from longfold.cli.options import DEFAULT_MODEL
from longfold.cli.output import CommandError, print_table, progress, report

if TYPE_CHECKING:
    from longfold._bench.generate import GenerationTiming

FORMATS = ["f16", "int4"]

_TOKENS = (256, 8192)


def run(args: argparse.Namespace) -> None:
    if args.no_peers:
        raise CommandError("--work generate checks its results against Transformers', so it cannot take --no-peers")
    formats = args.formats or FORMATS
    device = lf.Cache(len(formats), kv_heads=1, head_dim=64, keys=formats, device=args.device).device()
    checkpoint = Checkpoint(args.model or DEFAULT_MODEL)

    import torch

    from longfold._bench.generate import NEW_TOKENS, TURNS, time_generate

    lengths = _prompt_lengths(args.tokens, checkpoint, NEW_TOKENS)
    dtype = args.dtype or "f32"
    model = checkpoint.load(dtype)
    text = checkpoint.start_of_text() + checkpoint.encode(python_reference())

    runs = []
    with progress("Timing", len(lengths) * (1 + TURNS)) as advance:
        for length in lengths:
            token_ids = list(itertools.islice(itertools.cycle(text), length + NEW_TOKENS))
            runs.append(time_generate(model, token_ids, formats, args.device, advance))

    threads = torch.get_num_threads()
    document = {
        "device": asdict(device),
        "model": checkpoint.name,
        "dtype": dtype,
        "threads": threads,
        "longfold": [asdict(timing) for ours, _ in runs for timing in ours],
        "peers": [asdict(timing) for _, peers in runs for timing in peers],
    }
    title = f"Generate with {checkpoint.name} in {dtype}, on {threads} thread{'s' * (threads > 1)}: {device.name}"
    report(document, lambda: _print(title, runs), args.json)


def _prompt_lengths(asked: list[int] | None, checkpoint: Checkpoint, new_tokens: int) -> list[int]:
    """A prompt that would fill the model's context is shortened, to leave room for the new tokens."""
    context = checkpoint.context_length
    if context <= new_tokens:
        raise CommandError(f"the {context}-token context of {checkpoint.name} cannot hold {new_tokens} new tokens")
    if asked and max(asked) > context:
        raise CommandError(f"--tokens {max(asked)} is beyond the {context:,}-token context of {checkpoint.name}")
    return list(dict.fromkeys(min(length, context - new_tokens) for length in asked or _TOKENS))


def _print(title: str, runs: list[tuple[list["GenerationTiming"], list["GenerationTiming"]]]) -> None:
    rows = [
        [
            timing.name,
            f"{timing.tokens:,}",
            f"{timing.tokens_per_second:,.1f}",
            f"{timing.tokens_per_second / peers[0].tokens_per_second:.2f}x",
            f"{timing.first_token_seconds:,.3f} s",
            f"{peers[0].first_token_seconds / timing.first_token_seconds:.2f}x",
            f"{timing.kl_divergence:.0e}",
        ]
        for ours, peers in runs
        for timing in ours + peers
    ]
    print_table(
        ["Cache", "Prompt", "Tokens/s", "Speed", "First token", "Speed", "KL"],
        rows,
        title=title,
        caption="Speed and KL divergence are against DynamicCache, which is Transformers' default.",
    )
