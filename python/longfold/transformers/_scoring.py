"""Scores a given text through a cache, as if the model had generated it."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache

from longfold import _options
from longfold.transformers import _adapters
from longfold.transformers._cache import CompressedCache
from longfold.transformers._calls import cache_arguments

_PREDICTIONS_A_PASS = 256  # It bounds the memory of the logits.


@dataclass(frozen=True)
class TextScore:
    """What `score` returns. The tensors are on the host, with an entry for each token after the prompt."""

    __module__ = "longfold.transformers"

    log_probs: torch.Tensor  # The natural logarithm of the probability that the model gave the token.
    is_greedy: torch.Tensor  # Whether the model found it the likeliest.

    @property
    def perplexity(self) -> float:
        return self.log_probs.double().mean().neg().exp().item()


def score(
    model: torch.nn.Module,
    token_ids: torch.Tensor | Sequence[int],
    cache: Cache,
    *,
    prompt_tokens: int = 1,
    prefill_chunk_size: int | None = None,
) -> TextScore:
    """Add a text to `cache`, and tell how well the model predicts each token after the prompt.

    Each token finds the same tokens compressed as it would in `generate`. The arguments are those of `predict`.

    Raises:
        ValueError: No token follows the prompt, or as in `predict`.
    """
    ids = _checked_ids(model, token_ids, prompt_tokens)
    targets = ids[..., prompt_tokens:]
    if not targets.shape[-1]:
        raise ValueError(f"score: the prompt takes all {prompt_tokens} tokens, so none is left to score")
    log_probs, is_greedy = [], []
    for logits in _predict(model, ids, cache, prompt_tokens, prefill_chunk_size):
        expected, targets = targets.to(logits.device).tensor_split([logits.shape[-2]], dim=-1)
        own = logits[..., : expected.shape[-1], :].float()  # Nothing follows the last token.
        log_probs.append(own.log_softmax(dim=-1).gather(-1, expected[..., None])[..., 0])
        is_greedy.append(own.argmax(dim=-1) == expected)
    return TextScore(torch.cat(log_probs, dim=-1).cpu(), torch.cat(is_greedy, dim=-1).cpu())


def predict(
    model: torch.nn.Module,
    token_ids: torch.Tensor | Sequence[int],
    cache: Cache,
    *,
    prompt_tokens: int = 1,
    prefill_chunk_size: int | None = None,
) -> Iterator[torch.Tensor]:
    """Add a text to `cache`, and yield the logits that follow the prompt's last token and each later one.

    They come in pieces of [tokens, vocabulary], or [rows, tokens, vocabulary], and the text is read as they are taken.
    They are those of a `generate` that is made to follow the text, but for one rounding: a token sees up to 63 of the
    tokens before it in the model's type, where decoding has rounded them to the cache's `dtype`.

    Args:
        model: A causal language model.
        token_ids: [tokens], or [rows, tokens] without padding. They follow whatever the cache holds.
        cache: From `enable`, or one of Transformers' own to compare with.
        prompt_tokens: So many of the first tokens are a prompt, which attends over itself exactly.
        prefill_chunk_size: Read the prompt in chunks, each of which sees the earlier ones compressed.

    Raises:
        ValueError: An argument is wrong, or the text exceeds a memory budget. The cache is left as it was.
    """
    return _predict(model, _checked_ids(model, token_ids, prompt_tokens), cache, prompt_tokens, prefill_chunk_size)


def _predict(
    model: torch.nn.Module, ids: torch.Tensor, cache: Cache, prompt_tokens: int, prefill_chunk_size: int | None
) -> Iterator[torch.Tensor]:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be from enable, or one of Transformers' caches, not a {type(cache).__name__}")
    if prefill_chunk_size is not None and _options.integer("prefill_chunk_size", prefill_chunk_size) < 1:
        raise ValueError(f"prefill_chunk_size must be at least 1, not {prefill_chunk_size}")
    if isinstance(cache, CompressedCache):
        cache._require_room(cache.get_seq_length() + ids.shape[-1])
    inner: Any = _adapters.unwrapped(model)
    can_skip_logits = "logits_to_keep" in inspect.signature(type(inner).forward).parameters
    ends = _pass_ends(cache, ids.shape[-1], prompt_tokens, prefill_chunk_size or prompt_tokens, can_skip_logits)

    def passes() -> Iterator[torch.Tensor]:
        for start, end in itertools.pairwise([0, *ends]):
            kept = end - max(start, prompt_tokens - 1)
            options = cache_arguments(inner, cache) | ({"logits_to_keep": max(kept, 1)} if can_skip_logits else {})
            with torch.no_grad():
                logits = model(input_ids=torch.atleast_2d(ids)[:, start:end].to(inner.device), **options).logits
            if kept > 0:
                yield logits[:, -kept:] if ids.ndim == 2 else logits[0, -kept:]

    return passes()


def _pass_ends(cache: Cache, tokens: int, prompt_tokens: int, chunk: int, can_skip_logits: bool) -> list[int]:
    """The prompt's last chunk shares its pass with the first predictions, so a memory budget plans on both."""
    ends = {*range(chunk, prompt_tokens, chunk), tokens}
    ends |= {*range(prompt_tokens + _PREDICTIONS_A_PASS - 1, tokens, _PREDICTIONS_A_PASS)}
    # The cache divides a pass wherever it compresses a page, if it is told which predictions count and has the room.
    if isinstance(cache, CompressedCache) and (cache._budget or not can_skip_logits):
        held = cache.get_seq_length()
        undivided = min(ends) if can_skip_logits and not held else 0
        lengths = cache._batch.recipe.tiers.compressing_lengths(held, held + tokens)
        ends |= {end for length in lengths if (end := max(length - held, prompt_tokens)) > undivided}
    return sorted(ends)


def _checked_ids(model: Any, token_ids: torch.Tensor | Sequence[int], prompt_tokens: int) -> torch.Tensor:
    if isinstance(token_ids, str):
        raise TypeError("token_ids must be integers from the model's tokenizer, not text")
    ids = torch.as_tensor(token_ids)
    if ids.ndim not in (1, 2) or not ids.numel() or ids.is_floating_point():
        raise ValueError(f"token_ids must be integers of [tokens] or [rows, tokens], not {ids.dtype} {list(ids.shape)}")
    vocabulary = _adapters.unwrapped(model).get_input_embeddings().weight.shape[0]
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ValueError(f"token_ids must be from 0 to {vocabulary - 1}, but are from {ids.min()} to {ids.max()}")
    if not 1 <= _options.integer("prompt_tokens", prompt_tokens) <= ids.shape[-1]:
        raise ValueError(f"prompt_tokens must be from 1 to the {ids.shape[-1]} tokens given, not {prompt_tokens}")
    return ids.long()
