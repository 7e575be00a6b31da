"""The shapes of attention, their data, and the float64 answers that each contestant is checked against."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from longfold._bench.workload import Floats, Shape, WrongResultError
from longfold._formats import PAGE_TOKENS

# KV heads take turns in holding the tokens of this many streams, each in memory of its own. A kernel's work is the
# same as for distinct heads, but its check has far fewer tokens to decode.
STREAMS = 2

_CHECKED_QUERIES = 16
_TOKENS_AT_ONCE = 512  # Larger arrays of float64 would miss the processor's cache.


@dataclass(frozen=True)
class Case(Shape):
    """Causal attention of the newest `queries` of `tokens`, in each of `batch` sequences."""

    queries: int = 1
    batch: int = 1
    append: bool = False  # The call also appends the queries' tokens, which the cache does not hold yet.
    other_tokens: int | None = None  # Of each sequence but the first, if those are shorter.

    def __str__(self) -> str:
        others = f" among rows of {self.other_tokens:,}" if self.other_tokens else ""
        parts = [f"{self.tokens:,} tokens{others}", self.geometry]
        parts += [f"{self.queries:,} queries"] if self.queries > 1 else []
        parts += [f"batch {self.batch}"] if self.batch > 1 else []
        return ", ".join([*parts, "with the append"] if self.append else parts)

    @property
    def geometry(self) -> str:
        return f"{self.heads} heads on {self.kv_heads} of {self.head_dim}"

    @property
    def lengths(self) -> list[int]:
        return [self.tokens, *[self.other_tokens or self.tokens] * (self.batch - 1)]

    @property
    def stored_tokens(self) -> int:
        return self.tokens - self.queries if self.append else self.tokens

    @property
    def streams(self) -> NDArray[np.intp]:
        """The one that each KV head holds."""
        return np.arange(self.kv_heads) % STREAMS

    @property
    def flops(self) -> int:
        pairs = self.queries * sum(self.lengths) - self.batch * self.queries * (self.queries - 1) // 2
        return 4 * self.heads * self.head_dim * pairs

    def f16_bytes(self, tokens: int) -> int:
        """Of the keys and values of so many tokens in each sequence."""
        return 4 * self.batch * tokens * self.kv_heads * self.head_dim


def sweep(base: Case) -> dict[str, Case]:
    """The shapes on which a fast path tends to end. Those with the same tokens come together."""
    appending = replace(base, heads=24, kv_heads=4, head_dim=256, append=True)
    return {
        "base": base,
        **{f"groups of {group}": replace(base, heads=group * base.kv_heads) for group in (1, 3, 8)},
        "4 queries": replace(base, queries=4),
        "batch 16": replace(base, batch=16),
        **{f"heads of {size}": replace(base, head_dim=size) for size in (64, 256)},
        **{f"appending {n}": replace(appending, tokens=2 * base.tokens + n, queries=n) for n in (1, 4)},
    }


def serving(base: Case) -> dict[str, Case]:
    """What a server decodes. The last two hold nearly the same number of tokens."""

    def rows(batch: int, kibi: int) -> tuple[str, Case]:
        return f"{batch} x {kibi}k", replace(base, batch=batch, tokens=1024 * kibi)

    return dict(
        [
            *(rows(1, kibi) for kibi in (2, 8, 32, 128)),
            rows(8, 32),
            ("8 x 32k, 4 queries", replace(base, batch=8, tokens=32768, queries=4)),
            rows(64, 4),
            rows(256, 1),
            rows(64, 3),
            ("128k + 63 x 1k", replace(base, batch=64, tokens=131072, other_tokens=1024)),
        ]
    )


def shuffled_table(case: Case) -> NDArray[np.int32]:
    """A block table whose pages lie anywhere in the pool, as in a long-running server. Unused entries are 0."""
    counts = -(-np.array(case.lengths) // PAGE_TOKENS)
    table = np.zeros((case.batch, counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    return table


@dataclass(frozen=True)
class Inputs:
    q: Floats  # [batch * queries, heads, dim]
    k: Floats  # [tokens, STREAMS, dim], of which each sequence holds the first.
    v: Floats


def make_inputs(case: Case) -> Inputs:
    """Read-only float16 views. Each vector starts one place further in a random series, which is quick to draw.

    A case of fewer tokens gets the first of a longer one's.
    """

    def vectors(seed: int, rows: int, heads: int) -> Floats:
        series = np.random.default_rng(seed).standard_normal(rows * heads + case.head_dim - 1).astype(np.float16)
        return sliding_window_view(series, case.head_dim).reshape(rows, heads, case.head_dim)

    return Inputs(
        vectors(0, case.batch * case.queries, case.heads), *(vectors(i, case.tokens, STREAMS) for i in (1, 2))
    )


class Answers:
    """Every head of some evenly spread queries, the first and the last among them.

    `others` has the keys and values of the sequences but the first, where they are not the beginning of the first's.
    """

    def __init__(self, case: Case, inputs: Inputs, others: Inputs | None = None) -> None:
        self._shape = inputs.q.shape
        self._rows = np.unique(np.linspace(0, len(inputs.q) - 1, _CHECKED_QUERIES).astype(int))
        positions = np.array(case.lengths)[self._rows // case.queries] - case.queries + self._rows % case.queries
        q, is_first = inputs.q[self._rows], self._rows < case.queries
        self._out = np.empty(q.shape)
        for rows, held in ((is_first, inputs), (~is_first, others or inputs)):
            if rows.any():
                self._out[rows] = _attention(case, replace(held, q=q[rows]), positions[rows])

    def checked_error(self, out: NDArray[Any], bound: float) -> float:
        """The largest relative error of a query's output. Raises if it is beyond `bound`."""
        difference = out.reshape(self._shape)[self._rows] - self._out
        error = float(np.max(np.linalg.norm(difference, axis=(1, 2)) / np.linalg.norm(self._out, axis=(1, 2))))
        if not error <= bound:
            raise WrongResultError(f"off by {error:.2g} from float64 attention, beyond the bound of {bound:g}")
        return error


def _attention(case: Case, inputs: Inputs, positions: NDArray[np.intp]) -> NDArray[np.float64]:
    """Each query sees the tokens up to its position. Scores of these inputs are far too small to overflow."""
    q = inputs.q.astype(np.float64) / math.sqrt(case.head_dim)
    sums, totals, seen = np.zeros_like(q), np.zeros((*q.shape[:2], 1)), positions.max() + 1
    for stream, begin in itertools.product(np.unique(case.streams), range(0, seen, _TOKENS_AT_ONCE)):
        heads = np.repeat(case.streams == stream, case.heads // case.kv_heads)
        k, v = (x[begin : begin + _TOKENS_AT_ONCE, stream].astype(np.float64) for x in (inputs.k, inputs.v))
        weights = np.exp(np.tensordot(q[:, heads], k.T, axes=1))
        weights *= begin + np.arange(len(k)) <= positions[:, None, None]
        sums[:, heads] += np.tensordot(weights, v, axes=1)
        totals[:, heads] += weights.sum(axis=-1, keepdims=True)
    return sums / totals
