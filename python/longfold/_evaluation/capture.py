"""Compare formats on queries, keys and values recorded from a real model. Needs neither PyTorch nor a model hub."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import longfold as lf
from longfold._formats import Formats

Array = NDArray[np.floating]


@dataclass(frozen=True)
class Capture:
    """Written by tools/make_capture.py."""

    model: str
    q: Array  # [layers, queries, heads, dim], of the last tokens.
    k: Array  # [layers, tokens, kv_heads, dim]
    v: Array

    @classmethod
    def load(cls, path: Path) -> "Capture":
        with np.load(path) as arrays:
            return cls(str(arrays["model"]), arrays["q"], arrays["k"], arrays["v"])


@dataclass(frozen=True)
class CaptureScore:
    """Errors are relative L2 norms, averaged over the layers."""

    cache_bytes: int
    key_error: float
    value_error: float
    attention_error: float


def score_capture(capture: Capture, formats: Formats, device: str) -> CaptureScore:
    layers, _, kv_heads, head_dim = capture.k.shape
    cache = lf.Cache(
        layers=layers, kv_heads=kv_heads, head_dim=head_dim, keys=formats.keys, values=formats.values, device=device
    )
    sequence = cache.sequence()
    errors = []
    for layer, (q, k, v) in enumerate(zip(capture.q, capture.k, capture.v, strict=True)):
        sequence.append(layer, k, v)
        found = (*sequence.read(layer), sequence.attend(layer, q.astype(np.float32)))
        errors.append([_relative_error(x, true) for x, true in zip(found, (k, v, _attention(q, k, v)), strict=True)])
    return CaptureScore(cache.nbytes, *np.mean(errors, axis=0).tolist())


def _attention(q: Array, k: Array, v: Array) -> Array:
    """Causal attention of the last tokens, in float64."""
    queries, heads, head_dim = q.shape
    tokens, kv_heads, _ = k.shape
    k, v = (x.astype(np.float64).repeat(heads // kv_heads, axis=1) for x in (k, v))
    scores = np.einsum("qhd,thd->hqt", q.astype(np.float64), k, optimize=True) / np.sqrt(head_dim)
    scores[:, ~np.tri(queries, tokens, tokens - queries, dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    out: Array = np.einsum("hqt,thd->qhd", weights / weights.sum(axis=-1, keepdims=True), v, optimize=True)
    return out


def _relative_error(found: Array, true: Array) -> float:
    true = true.astype(np.float64)
    return float(np.linalg.norm(found - true) / np.linalg.norm(true))
