"""Generate an answer, and print it as it comes."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, TextStreamer

from longfold.cli.output import printable
from longfold.transformers._calls import cache_arguments


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    finished: bool  # False if the limit cut it short.


class _PrintingStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def generate_answer(
    model: Any, tokenizer: Any, prompt: list[int], cache: Cache, *, max_new_tokens: int, stream: bool
) -> Answer:
    """Continue `prompt`, whose start `cache` may hold already. Greedy, so that the same question gets one answer."""
    input_ids = torch.tensor([prompt])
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
    return Answer(tokenizer.decode(token_ids, skip_special_tokens=True), len(token_ids), finished)
