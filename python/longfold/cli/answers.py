"""Take up a saved cache, generate an answer, and print it as it comes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import Cache, TextStreamer

import longfold as lf
from longfold._formats import PAGE_TOKENS
from longfold.cli.output import note, printable
from longfold.transformers import CompressedCache
from longfold.transformers._calls import cache_arguments


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]  # With the one that ends it, if it is finished.
    finished: bool  # False if the limit cut it short.

    @property
    def tokens(self) -> int:
        return len(self.token_ids)


class _PrintingStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def reuse_saved(cache: CompressedCache, path: Path, token_ids: list[int]) -> tuple[int, bool]:
    """Load what the file holds of the start of `token_ids`. Returns how much, and whether it holds just those."""
    try:
        cache.load(path)
    except lf.FileError as error:
        if error.cause != "mismatched":
            raise
        note(f"{str(error).removeprefix('load: ')}. Reading the text again.")
        return 0, False
    saved = cache._batch.contents.token_ids[0].tolist()
    if saved == token_ids:
        note(f"Reusing the {len(saved):,} tokens in {path}.")
        return len(saved), True
    pairs = enumerate(zip(saved, token_ids, strict=False))
    shared = next((index for index, (old, new) in pairs if old != new), min(len(saved), len(token_ids)))
    try:
        cache.crop(shared - shared % PAGE_TOKENS - len(saved))  # A page that is cut would keep its whole size.
    except ValueError:  # A sliding window or a recurrent state cannot go back that far.
        cache.reset()
    note(f"The text differs from the one in {path}. Reading it from token {cache.get_seq_length():,}.")
    return cache.get_seq_length(), False


def generate_answer(
    model: Any, tokenizer: Any, prompt: list[int], cache: Cache, *, max_new_tokens: int, stream: bool
) -> Answer:
    """Continue `prompt`, whose start `cache` may hold already. Greedy, so that the same question gets one answer."""
    input_ids = torch.tensor([prompt], device=model.device)
    streamer = _PrintingStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None
    with torch.inference_mode():
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            cache_implementation=None,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=streamer,
            **cache_arguments(model, cache),
        )
    token_ids = output[0, len(prompt) :].tolist()
    end = model.generation_config.eos_token_id
    finished = token_ids[-1] in (end if isinstance(end, list) else [end])
    return Answer(tokenizer.decode(token_ids, skip_special_tokens=True), token_ids, finished)
