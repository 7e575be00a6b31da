"""What a cache did to one text, and the figures of several texts together. Needs no PyTorch."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_TOKENS = 16  # Neighbours attend to the same keys, so their errors are not independent.
_RESAMPLES = 2000


@dataclass(frozen=True)
class Score:
    """The arrays have an entry for each scored token."""

    cache_bytes: int
    tokens: int  # That the cache holds.
    decode_tokens_per_second: float | None
    log_probs: NDArray[np.float64]
    divergences: NDArray[np.float64]  # KL(Transformers' own ‖ this cache), in nats.
    agreements: NDArray[np.bool_]  # Whether both find the same token likeliest.
    needle_retrieval: float | None


def summarize(scores: Sequence[Score]) -> dict[str, Any]:
    """The figures of one cache over all the texts, by their names in `longfold eval --json`."""
    return {
        "cache_bytes": max(score.cache_bytes for score in scores),
        "bytes_per_token": sum(score.cache_bytes for score in scores) / sum(score.tokens for score in scores),
        "decode_tokens_per_second": _mean_if_any(score.decode_tokens_per_second for score in scores),
        "perplexity": float(np.exp(-np.concatenate([score.log_probs for score in scores]).mean())),
        "kl_divergence": float(np.concatenate([score.divergences for score in scores]).mean()),
        "kl_interval": interval_of_mean([score.divergences for score in scores]),
        "kl_by_text": [float(score.divergences.mean()) for score in scores],
        "top1_agreement": float(np.concatenate([score.agreements for score in scores]).mean()),
        "needle_retrieval": _mean_if_any(score.needle_retrieval for score in scores),
    }


def interval_of_mean(texts: Sequence[NDArray[np.float64]]) -> tuple[float, float] | None:
    """The 95% interval of a bootstrap that draws blocks of tokens within each text. None if a text has one block."""
    random, sums, counts = np.random.default_rng(0), np.zeros(_RESAMPLES), np.zeros(_RESAMPLES)
    for values in texts:
        starts = np.arange(0, len(values), _BLOCK_TOKENS)
        if len(starts) < 2:
            return None
        drawn = random.integers(len(starts), size=(_RESAMPLES, len(starts)))
        sums += np.add.reduceat(values, starts)[drawn].sum(axis=1)
        counts += np.diff(starts, append=len(values))[drawn].sum(axis=1)
    low, high = np.quantile(sums / counts, [0.025, 0.975])
    return float(low), float(high)


def _mean_if_any(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
