"""A prompt that a model reads once, and what it then predicts through each cache.

The model reads the prompt with Transformers' own attention, and each cache is filled with those keys and values. That
is what `generate` would leave in it, since a chunk attends over itself exactly and the prompt is one chunk. A model
whose cache holds more than plain keys and values, such as a hybrid, reads the prompt again for each of Longfold's.

The rest of the text goes through `longfold.transformers.predict`, so each token sees what it would in decoding.
"""

import copy
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

import longfold.transformers
from longfold._evaluation.outliers import channel_factors
from longfold._evaluation.peer import PeerCache, keys_and_values_of
from longfold._evaluation.settings import LayerFormats, Peer, Trial
from longfold._formats import Tiers
from longfold.transformers._calls import Advance, read_prompt
from longfold.transformers._geometry import HEAD_STEP, Heads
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


def _is_plain(heads: Heads | None) -> bool:
    """Whether a layer's pages hold just the keys and values that Transformers' cache is given."""
    if heads is None or heads.chunk or heads.is_latent:
        return False
    return heads.key_dim % HEAD_STEP == heads.value_dim % HEAD_STEP == 0


class Reading:
    def __init__(
        self, model: PreTrainedModel, prompt: Sequence[int], rest: Sequence[int], tiers: Tiers, advance: Advance
    ) -> None:
        self.prompt = torch.tensor([prompt])
        self.rest = torch.tensor([rest])
        self.model = model
        self._tiers = tiers

        self._geometry = geometry = longfold.transformers.enable(model)._batch.recipe.geometry
        self._is_plain = not geometry.states and all(map(_is_plain, geometry.heads))
        # Without a configuration it keeps every token, in sliding layers too.
        self._prefill = DynamicCache() if self._is_plain else DynamicCache(config=model.config)
        read_prompt(model, prompt, self._prefill, advance, *([len(prompt)] if geometry.resumes_by_token else []))

    @torch.inference_mode()
    def transformers_cache(self) -> DynamicCache:
        """A new cache that holds the prompt, as do the next two."""
        if not self._is_plain:
            return copy.deepcopy(self._prefill)
        cache = DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(keys_and_values_of(self._prefill)):
            cache.update(keys, values, layer)
        return cache

    @torch.inference_mode()
    def peer_cache(self, peer: Peer) -> PeerCache:
        return PeerCache(peer, self._tiers, self.model.config, self._prefill)

    def longfold_cache(self, trial: Trial, device: str, advance: Advance) -> longfold.transformers.CompressedCache:
        """Any outliers must be planted in the model. `advance` is told of a prompt that is read in chunks."""
        layers = trial.formats.per_layer(self._geometry.layers)
        cache = longfold.transformers.enable(
            self.model,
            keys=[layer.keys for layer in layers],
            values=[layer.values for layer in layers],
            device=device,
            hot_tokens=self._tiers.hot_tokens,
            exact_prefix=self._tiers.exact_prefix,
        )
        prompt, keys_and_values = self.prompt[0].tolist(), keys_and_values_of(self._prefill)
        if trial.prefill_chunk_size:
            read_prompt(self.model, prompt, cache, advance, trial.prefill_chunk_size)
        elif not self._is_plain:
            read_prompt(self.model, prompt, cache, lambda _: None, len(prompt))
        elif outliers := trial.outliers:
            scaled = [(k * channel_factors(outliers, k.shape[-1]).to(k), v) for k, v in keys_and_values]
            cache._batch.append(scaled, self.prompt)
        else:
            cache._batch.append(keys_and_values, self.prompt)
        return cache

    @torch.inference_mode()
    def predict(self, cache: Cache, advance: Advance, *, timed_tokens: int = 0) -> Predictions:
        """Feed the rest of the text to `cache`, the first `timed_tokens` one at a time."""
        held, tokens = self.prompt.shape[1], self.rest.shape[1]
        single = tokens if self._geometry.resumes_by_token else min(timed_tokens, tokens)
        ends = {*range(1, single + 1), tokens}
        if isinstance(cache, PeerCache):  # It compresses only between passes.
            ends |= {length - held for length in self._tiers.compressing_lengths(held, held + tokens)}
        parts, seconds = [], []
        for first, end in itertools.pairwise([0, *sorted(ends)]):
            start = time.perf_counter()
            for logits in longfold.transformers.predict(self.model, self.rest[0, first:end], cache):
                parts.append(logits.cpu())  # Which waits for a GPU.
                advance(len(logits))
            seconds.append(time.perf_counter() - start)
            if isinstance(cache, PeerCache):
                cache.compress_aged_tokens()
        logits = torch.cat(parts)
        if not logits.isfinite().all():
            raise ValueError(f"the model's logits are not finite in {self.model.dtype}; try a wider type")
        warm = seconds[1:timed_tokens]  # The first step may compile kernels.
        return Predictions(logits, 1 / statistics.median(warm) if warm else None)
