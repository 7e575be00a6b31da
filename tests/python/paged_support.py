"""A small serving engine for the tests of the paged operations, with a float64 model of what it holds."""

import float64_attention
import numpy as np
import torch
from array_kinds import normal

import longfold as lf

HEADS, KV_HEADS, PAGE = 8, 2, 64


def as_float64(x):
    return x.double().cpu().numpy()


class Engine:
    """Its tensors stay where they are, so one captured graph can serve every step. Pages are handed out at random."""

    def __init__(self, device, dtype, keys, values=None, *, dim=64, rows=4, row_pages=8, tokens=300):
        self.dtype, self.dim = dtype, dim
        self.kernels = kernels = lf.PagedKernels(
            KV_HEADS, dim, keys=keys, values=values or keys, dtype=dtype, device=device
        )

        def zeros(*shape, dtype=torch.int32):
            return torch.zeros(shape, dtype=dtype, device=device)

        pages = rows * row_pages
        self.batch = lf.PagedBatch(
            zeros(pages, KV_HEADS, kernels.head_bytes, dtype=torch.uint8),
            zeros(rows, row_pages) - 1,
            zeros(rows),
            zeros(rows + 1),
        )
        if kernels.exact_head_bytes:
            exact_pages = zeros(pages, KV_HEADS, kernels.exact_head_bytes, dtype=torch.uint8)
            self.batch = self.batch._replace(exact_pages=exact_pages, exact_slots=zeros(pages) - 1)
        size = kernels.workspace_bytes(heads=HEADS, rows=rows, row_pages=row_pages, queries=tokens)
        self.workspace = zeros(size, dtype=torch.uint8)
        self.qkv = zeros(tokens, HEADS + 2 * KV_HEADS, dim, dtype=dtype)
        self.q, self.k, self.v = self.qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        self.out, self.lse = zeros(tokens, HEADS, dim, dtype=dtype), zeros(tokens, HEADS, dtype=torch.float32)

        self._free = np.random.default_rng(0).permutation(pages).tolist()
        self._tables = [[] for _ in range(rows)]
        self._held = [np.empty((0, HEADS + 2 * KV_HEADS, dim)) for _ in range(rows)]
        self._counts, self._steps = [], 0

    def length(self, row):
        return len(self._held[row])

    def leave(self, row):
        self._free += self._tables[row]
        self._tables[row], self._held[row] = [], self._held[row][:0]

    def plan(self, counts):
        """Makes the next step's tokens and tables. Only the pages that it writes to have an exact copy."""
        self._counts, self._steps = counts, self._steps + 1
        new = normal(sum(counts), *self.qkv.shape[1:], seed=self._steps)
        self.qkv[: len(new)] = torch.from_numpy(new)
        starts = np.cumsum([0, *counts])
        table, slots = np.full(self.batch.block_table.shape, -1), np.full(len(self.batch.pages), -1)
        for row, pages in enumerate(self._tables):
            first_written = self.length(row) // PAGE
            self._held[row] = np.concatenate([self._held[row], new[starts[row] : starts[row + 1]]])
            while len(pages) * PAGE < self.length(row):
                pages.append(self._free.pop())
            table[row, : len(pages)] = pages
            slots[pages[first_written:]] = [len(slots) - 1 - page for page in pages[first_written:]]
        lengths = np.array([len(held) for held in self._held])
        for tensor, numbers in zip(
            (*self.batch[1:4], self.batch.exact_slots), (table, lengths, starts, slots), strict=True
        ):
            if tensor is not None:
                tensor.copy_(torch.from_numpy(numbers))

    def step(self, **options):
        self.kernels.store(self.batch, self.k, self.v)
        self.kernels.attend(self.batch, self.q, self.out, self.workspace, lse=self.lse, **options)
        self.kernels.encode(self.batch)

    def check(self, exact_bound, compressed_bound, **options):
        """Each row against float64. The second bound is for a row that has read codes."""
        if options.get("sink_logits") is not None:
            options["sink_logits"] = as_float64(options["sink_logits"])
        out, lse, start = as_float64(self.out), as_float64(self.lse), 0
        for held, count in zip(self._held, self._counts, strict=True):
            if count:
                q, k, v = np.split(held, [HEADS, HEADS + KV_HEADS], axis=1)
                wanted = float64_attention.attention(q[-count:], k, v, **options)
                bound = compressed_bound if len(held) - count >= PAGE else exact_bound
                for got, want in zip((out, lse), wanted, strict=True):
                    assert np.linalg.norm(got[start : start + count] - want) <= bound * np.linalg.norm(want)
            start += count
        assert not out[start:].any()


# The relative error that a format may add to attention over Gaussian keys and values.
FORMAT_BOUNDS = {"f16": 0, "bf16": 0, "int8": 0.02, "int4": 0.25, "tq4": 0.25}
# For each step, the rows that leave before it and each row's new tokens: prefill, drafts, decode and empty rows.
HISTORY = [
    ([], [200, 0, 63, 1]),
    ([], [1, 130, 1, 4]),
    ([], [4, 1, 1, 200]),
    ([0], [0, 1, 70, 1]),
    ([2], [129, 3, 0, 1]),
    ([], [1, 1, 1, 1]),
    ([1, 3], [150, 64, 5, 0]),
    ([], [1, 1, 1, 1]),
]
