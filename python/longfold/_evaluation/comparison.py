"""Compare caches on a model's predictions.

The model reads the prompt once, with Transformers' own attention, and each cache is filled with those keys and values.
That is what `generate` would leave in it, since a chunk attends over itself exactly and the prompt is one chunk. The
rest of the text is then fed a token at a time, so every scored prediction reads the prompt from the cache under test.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

import longfold.transformers
from longfold._evaluation.peer import PeerCache
from longfold._evaluation.settings import Formats, Peer, Tiers
from longfold.transformers._calls import Advance, cache_arguments, read_prompt


@dataclass(frozen=True)
class Score:
    cache_bytes: int
    decode_tokens_per_second: float | None
    kl_divergence: float  # The mean of KL(Transformers' own ‖ this cache), in nats.
    top1_agreement: float


class Comparison:
    """Construct it, call `score_transformers` once, then score any number of other caches against that."""

    def __init__(
        self, model: PreTrainedModel, prompt: Sequence[int], scored: Sequence[int], tiers: Tiers, advance: Advance
    ) -> None:
        self._model = model
        self._prompt_length = len(prompt)
        self._scored = torch.tensor([scored])
        self._tiers = tiers
        self._reference: torch.Tensor | None = None  # Log-probabilities, [scored, vocabulary].

        prefill = DynamicCache()  # Without a configuration it keeps every token, in sliding layers too.
        read_prompt(model, prompt, prefill, advance)
        self._keys_and_values = list(_keys_and_values(prefill))

    @torch.inference_mode()
    def score_transformers(self, advance: Advance) -> Score:
        cache = DynamicCache(config=self._model.config)
        for layer, (keys, values) in enumerate(self._keys_and_values):
            cache.update(keys, values, layer)
        self._reference, speed = self._decode(cache, advance)
        return self._score(self._reference, sum(k.nbytes + v.nbytes for k, v in _keys_and_values(cache)), speed)

    @torch.inference_mode()
    def score_longfold(self, formats: Formats, device: str, advance: Advance) -> Score:
        cache = self.longfold_cache(formats, device)
        log_probabilities, speed = self._decode(cache, advance)
        return self._score(log_probabilities, cache.nbytes, speed)

    @torch.inference_mode()
    def score_peer(self, peer: Peer, advance: Advance) -> Score:
        cache = PeerCache(peer, self._tiers, self._model.config, self._keys_and_values)
        parts = []
        for chunk in self._scored.split(self._runs_between_compressions(), dim=1):
            parts.append(self._predict(chunk, cache.decoded))
            cache.compress_aged_tokens()
            advance(chunk.shape[1])
        return self._score(torch.cat(parts), cache.nbytes, speed=None)

    def longfold_cache(self, formats: Formats, device: str) -> longfold.transformers.CompressedCache:
        """A new cache that holds the prompt."""
        cache = longfold.transformers.enable(
            self._model,
            keys=formats.keys,
            values=formats.values,
            device=device,
            hot_tokens=self._tiers.hot_tokens,
            exact_prefix=self._tiers.exact_prefix,
        )
        cache._batch.append(self._keys_and_values)
        return cache

    def _runs_between_compressions(self) -> list[int]:
        """Cut the scored tokens into runs whose tokens all find the same positions compressed."""
        runs: dict[range, int] = {}
        for length in range(self._prompt_length, self._prompt_length + self._scored.shape[1]):
            compressed = self._tiers.compressed(length)
            runs[compressed] = runs.get(compressed, 0) + 1
        return list(runs.values())

    def _decode(self, cache: Cache, advance: Advance) -> tuple[torch.Tensor, float]:
        """Return the predictions after each scored token, and the tokens a second."""
        rows, seconds = [], []
        for token in self._scored.split(1, dim=1):
            start = time.perf_counter()
            rows.append(self._predict(token, cache))
            seconds.append(time.perf_counter() - start)
            advance(1)
        warm = seconds[1:] or seconds  # The first step may compile kernels.
        return torch.cat(rows), len(warm) / sum(warm)

    def _predict(self, tokens: torch.Tensor, cache: Cache) -> torch.Tensor:
        logits: torch.Tensor = self._model(tokens, **cache_arguments(self._model, cache)).logits[0]
        return logits.float().log_softmax(dim=-1)

    def _score(self, log_probabilities: torch.Tensor, cache_bytes: int, speed: float | None) -> Score:
        if self._reference is None:
            raise RuntimeError("score_transformers must come first")
        if log_probabilities.isnan().any():
            raise ValueError(f"the model's logits are not finite in {self._model.dtype}; try a wider type")
        divergences = [kl_divergence(p, q) for p, q in zip(self._reference, log_probabilities, strict=True)]
        agreement = self._reference.argmax(dim=-1) == log_probabilities.argmax(dim=-1)
        return Score(cache_bytes, speed, sum(divergences) / len(divergences), agreement.double().mean().item())


def kl_divergence(reference_logits: torch.Tensor, logits: torch.Tensor) -> float:
    """KL(reference ‖ other) of one prediction. In float32, rounding alone would outweigh the f16 cache's."""
    p, q = reference_logits.double().log_softmax(dim=-1), logits.double().log_softmax(dim=-1)
    return (p.exp() * (p - q)).sum().item()


def _keys_and_values(cache: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return ((layer.keys, layer.values) for layer in cache.layers)
