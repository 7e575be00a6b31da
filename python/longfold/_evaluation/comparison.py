"""Score caches on a model's predictions, against those with Transformers' own cache.

Needles go into a second reading of the text, which all caches share too, so they cannot change the other figures.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import Cache

from longfold._evaluation.needles import Haystack
from longfold._evaluation.peer import PeerCache, keys_and_values_of
from longfold._evaluation.reading import Reading
from longfold._evaluation.settings import LayerFormats, Peer
from longfold.transformers import CompressedCache
from longfold.transformers._calls import Advance

_TIMED_TOKENS = 16


@dataclass(frozen=True)
class Score:
    cache_bytes: int
    bytes_per_token: float
    decode_tokens_per_second: float | None
    perplexity: float
    kl_divergence: float  # The mean of KL(Transformers' own ‖ this cache), in nats.
    top1_agreement: float
    needle_retrieval: float | None


class Comparison:
    """Call `score_transformers` once, then score any number of other caches against that.

    The scored tokens are the rest of `text` but the first, which the prompt's own pass would predict.
    """

    def __init__(self, text: Reading, needles: tuple[Haystack, Reading] | None = None) -> None:
        self._text = text
        self._needles = needles
        self._reference: torch.Tensor | None = None  # Logits, [scored, vocabulary].
        self.tokens_fed = text.rest.shape[1] + (len(needles[0].questions) if needles else 0)  # To each cache.

    def score_transformers(self, advance: Advance) -> Score:
        return self._score(Reading.transformers_cache, advance, _TIMED_TOKENS, is_reference=True)

    def score_longfold(self, formats: LayerFormats, device: str, advance: Advance) -> Score:
        return self._score(lambda reading: reading.longfold_cache(formats, device), advance, _TIMED_TOKENS)

    def score_peer(self, peer: Peer, advance: Advance) -> Score:
        return self._score(lambda reading: reading.peer_cache(peer), advance, timed_tokens=0)

    def _score(
        self, fill: Callable[[Reading], Cache], advance: Advance, timed_tokens: int, *, is_reference: bool = False
    ) -> Score:
        retrieval = None
        if self._needles:
            haystack, reading = self._needles
            retrieval = haystack.retrieval(reading.predict(fill(reading), advance).logits.argmax(dim=-1).tolist())

        cache = fill(self._text)
        predictions = self._text.predict(cache, advance, timed_tokens=timed_tokens)
        logits, scored = predictions.logits[:-1], self._text.rest[0, 1:]
        if is_reference:
            self._reference = logits
        if self._reference is None:
            raise RuntimeError("score_transformers must come first")
        cache_bytes = _bytes_of(cache)
        return Score(
            cache_bytes=cache_bytes,
            bytes_per_token=cache_bytes / cache.get_seq_length(),
            decode_tokens_per_second=predictions.decode_tokens_per_second,
            perplexity=torch.nn.functional.cross_entropy(logits.float(), scored).double().exp().item(),
            kl_divergence=statistics.fmean(map(kl_divergence, self._reference, logits)),
            top1_agreement=(self._reference.argmax(dim=-1) == logits.argmax(dim=-1)).double().mean().item(),
            needle_retrieval=retrieval,
        )


def kl_divergence(reference_logits: torch.Tensor, logits: torch.Tensor) -> float:
    """KL(reference ‖ other) of one prediction. In float32, rounding alone would outweigh the f16 cache's."""
    p, q = reference_logits.double().log_softmax(dim=-1), logits.double().log_softmax(dim=-1)
    return (p.exp() * (p - q)).sum().item()


def _bytes_of(cache: Cache) -> int:
    if isinstance(cache, CompressedCache | PeerCache):
        return cache.nbytes
    return sum(keys.nbytes + values.nbytes for keys, values in keys_and_values_of(cache))
