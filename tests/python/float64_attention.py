"""Attention by its definition, for the tests to compare with."""

import numpy as np


def attention(q, k, v, *, causal=True, query_position=None, window=None, scale=None, softcap=None, sink_logits=None):
    """The output and the log-sum-exp. Arrays are [tokens, heads, dim], and the options those of `Sequence.attend`."""
    group = q.shape[1] // k.shape[1]
    q, k, v = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k.repeat(group, axis=1), v.repeat(group, axis=1)))
    scores = q @ k.swapaxes(1, 2) * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    _, queries, tokens = scores.shape
    first = tokens - queries if query_position is None else query_position
    age = first + np.arange(queries)[:, None] - np.arange(tokens)
    scores[:, (causal & (age < 0)) | (age >= (window or np.inf))] = -np.inf
    lse = np.logaddexp.reduce(scores, axis=2)
    if sink_logits is not None:
        lse = np.logaddexp(lse, sink_logits[:, None])
    return (np.exp(scores - lse[..., None]) @ v).swapaxes(0, 1), lse.T
