"""Score caches on a model's predictions, against those with Transformers' own cache.

Needles go into a second reading of the text, which all caches share too, so they cannot change the other figures.
"""

from collections.abc import Callable

import numpy as np
import torch
from transformers import Cache

from longfold._evaluation.needles import Haystack
from longfold._evaluation.outliers import planted
from longfold._evaluation.peer import PeerCache, keys_and_values_of, state_bytes_of
from longfold._evaluation.reading import Reading
from longfold._evaluation.scores import Score
from longfold._evaluation.settings import Peer, Trial
from longfold.transformers import CompressedCache
from longfold.transformers._calls import Advance

_TIMED_TOKENS = 16


class Comparison:
    """Call `score_transformers` once, then score any number of other caches against that.

    The scored tokens are the rest of `text` but the first, which the prompt's own pass would predict.
    """

    def __init__(self, text: Reading, needles: tuple[Haystack, Reading] | None = None) -> None:
        self._text = text
        self._needles = needles
        self._reference: torch.Tensor | None = None  # Logits, [scored, vocabulary].

    def tokens_fed(self, trial: Trial | None = None) -> int:
        """To one cache."""
        readings = [self._text, self._needles[1]] if self._needles else [self._text]
        reads_prompt = bool(trial and trial.prefill_chunk_size)
        return sum(each.rest.shape[1] + reads_prompt * each.prompt.shape[1] for each in readings)

    def score_transformers(self, advance: Advance) -> Score:
        return self._score(Reading.transformers_cache, advance, _TIMED_TOKENS, is_reference=True)

    def score_longfold(self, trial: Trial, device: str, advance: Advance) -> Score:
        with planted(self._text.model, trial.outliers):
            return self._score(lambda reading: reading.longfold_cache(trial, device, advance), advance, _TIMED_TOKENS)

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
        return Score(
            cache_bytes=_bytes_of(cache),
            tokens=int(cache.get_seq_length()),
            decode_tokens_per_second=predictions.decode_tokens_per_second,
            log_probs=-torch.nn.functional.cross_entropy(logits.float(), scored, reduction="none").double().numpy(),
            divergences=np.array(list(map(kl_divergence, self._reference, logits))),
            agreements=(self._reference.argmax(dim=-1) == logits.argmax(dim=-1)).numpy(),
            needle_retrieval=retrieval,
        )


def kl_divergence(reference_logits: torch.Tensor, logits: torch.Tensor) -> float:
    """KL(reference ‖ other) of one prediction. In float32, rounding alone would outweigh the f16 cache's."""
    p, q = reference_logits.double().log_softmax(dim=-1), logits.double().log_softmax(dim=-1)
    return (p.exp() * (p - q)).sum().item()


def _bytes_of(cache: Cache) -> int:
    if isinstance(cache, CompressedCache | PeerCache):
        return cache.nbytes
    return sum(keys.nbytes + values.nbytes for keys, values in keys_and_values_of(cache)) + state_bytes_of(cache)
