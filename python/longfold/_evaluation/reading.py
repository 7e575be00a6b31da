"""A prompt that a model reads once, and what it then predicts through each cache.

The model reads the prompt with Transformers' own attention, and each cache is filled with those keys and values. That
is what `generate` would leave in it, since a chunk attends over itself exactly and the prompt is one chunk.

The rest of the text follows in runs that end where a page is compressed. Each token of a run then finds the same tokens
compressed as it would if fed alone. The one difference is that it sees its own run before the rounding to 16 bits.
"""

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

import longfold.transformers
from longfold._evaluation.peer import PeerCache, keys_and_values_of
from longfold._evaluation.settings import LayerFormats, Peer
from longfold._formats import Tiers
from longfold.transformers._calls import Advance, cache_arguments, read_prompt
from longfold.transformers._planning import TRIAL_TOKENS


@dataclass(frozen=True)
class Predictions:
    logits: torch.Tensor  # [tokens, vocabulary]: row i follows token i of the rest.
    decode_tokens_per_second: float | None


def plan_formats(
    model: PreTrainedModel, token_ids: Sequence[int], budget: int, tiers: Tiers, device: str
) -> LayerFormats:
    """What a memory budget chooses for this text."""
    options = {"memory_budget": budget, "max_tokens": len(token_ids), "device": device, **vars(tiers)}
    cache = longfold.transformers.enable(model, **options)
    read_prompt(model, token_ids[:TRIAL_TOKENS], cache, lambda _: None)
    formats = cache._batch.recipe.formats
    return LayerFormats(formats[0], tuple((each, (layer,)) for layer, each in enumerate(formats)))


class Reading:
    def __init__(
        self, model: PreTrainedModel, prompt: Sequence[int], rest: Sequence[int], tiers: Tiers, advance: Advance
    ) -> None:
        self.prompt = torch.tensor([prompt])
        self.rest = torch.tensor([rest])
        self._model = model
        self._tiers = tiers

        prefill = DynamicCache()  # Without a configuration it keeps every token, in sliding layers too.
        read_prompt(model, prompt, prefill, advance)
        self._keys_and_values = keys_and_values_of(prefill)

    @torch.inference_mode()
    def transformers_cache(self) -> DynamicCache:
        """A new cache that holds the prompt, as do the next two."""
        cache = DynamicCache(config=self._model.config)
        for layer, (keys, values) in enumerate(self._keys_and_values):
            cache.update(keys, values, layer)
        return cache

    @torch.inference_mode()
    def peer_cache(self, peer: Peer) -> PeerCache:
        return PeerCache(peer, self._tiers, self._model.config, self._keys_and_values)

    def longfold_cache(self, formats: LayerFormats, device: str) -> longfold.transformers.CompressedCache:
        layers = formats.per_layer(len(self._keys_and_values))
        cache = longfold.transformers.enable(
            self._model,
            keys=[layer.keys for layer in layers],
            values=[layer.values for layer in layers],
            device=device,
            hot_tokens=self._tiers.hot_tokens,
            exact_prefix=self._tiers.exact_prefix,
        )
        cache._batch.append(self._keys_and_values, self.prompt)
        return cache

    @torch.inference_mode()
    def predict(self, cache: Cache, advance: Advance, *, timed_tokens: int = 0) -> Predictions:
        """Feed the rest of the text to `cache`, the first `timed_tokens` one at a time."""
        parts, seconds = [], []
        for run in self.rest.split(self._run_lengths(timed_tokens), dim=1):
            start = time.perf_counter()
            parts.append(self._model(run, **cache_arguments(self._model, cache)).logits[0])
            seconds.append(time.perf_counter() - start)
            if isinstance(cache, PeerCache):
                cache.compress_aged_tokens()
            advance(run.shape[1])
        logits = torch.cat(parts)
        if not logits.isfinite().all():
            raise ValueError(f"the model's logits are not finite in {self._model.dtype}; try a wider type")
        warm = seconds[1:timed_tokens]  # The first step may compile kernels.
        return Predictions(logits, 1 / statistics.median(warm) if warm else None)

    def _run_lengths(self, single_tokens: int) -> list[int]:
        positions = range(self.prompt.shape[1], self.prompt.shape[1] + self.rest.shape[1])
        runs = itertools.groupby(positions[single_tokens:], self._tiers.compressed)
        return [1] * len(positions[:single_tokens]) + [len(list(run)) for _, run in runs]
