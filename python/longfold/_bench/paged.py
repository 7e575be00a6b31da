"""Longfold's paged operations as a contestant: shuffled pages, of which those are exact that a `Cache` keeps so."""

import itertools
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from longfold import Device, PagedBatch, PagedKernels, _core
from longfold._bench.cases import STREAMS, Answers, Case, Inputs, shuffled_table
from longfold._bench.jobs import Entry, Job
from longfold._bench.ours import ERROR_BOUND, MAX_PIECE_ELEMENTS, Loader
from longfold._bench.timing import Rounds
from longfold._bench.workload import copies_to_rotate
from longfold._formats import PAGE_TOKENS, Tiers

_LAYERS_PER_PLAN = 32


def entries(case: Case, device: Device, formats: list[str]) -> list[Entry]:
    rows = _Rows(case, device)
    return [(name, partial(_job, rows, name)) for name in formats]


class _Rows:
    """A case's tables and tokens, which all formats share."""

    def __init__(self, case: Case, device: Device) -> None:
        piece_pages = max(MAX_PIECE_ELEMENTS // (case.kv_heads * case.head_dim * PAGE_TOKENS), 1)
        self.case, self.loader = case, Loader(case, device, piece_pages * PAGE_TOKENS)
        self.table = shuffled_table(case)
        self.pages = int(self.table.max()) + 1
        self.exact = np.concatenate([row[_exact_pages(n)] for row, n in zip(self.table, case.lengths, strict=True)])
        self._tokens = cache(lambda begin, end: self.loader.upload(np.arange(begin, end)))

    def fill(self, kernels: PagedKernels, layers: list[PagedBatch]) -> None:
        for row, length in enumerate(self.case.lengths):
            for begin in range(0, length, self.loader.chunk):
                end = min(begin + self.loader.chunk, length)
                tables = _tables(kernels, self.table[row : row + 1], [end], end - begin)
                for layer in layers:
                    kernels.store(layer._replace(**tables), *self._tokens(begin, end))

    def answers(self, name: str) -> Answers:
        """A small cache of the streams alone tells what the pages of a row hold."""

        def held(length: int) -> Inputs:
            decoded = replace(self.loader, case=Case(length, STREAMS, STREAMS, self.case.head_dim)).decoded(name)
            return Inputs(self.loader.inputs.q, decoded.k, decoded.v)

        others = self.case.other_tokens
        return Answers(self.case, held(self.case.tokens), held(others) if others else None)


def _exact_pages(length: int) -> list[int]:
    newest = range(max(length - Tiers.hot_tokens, 0) // PAGE_TOKENS, -(-length // PAGE_TOKENS))
    return sorted({0, *newest})


def _tables(kernels: PagedKernels, table: NDArray[np.int32], lengths: list[int], new: int) -> dict[str, _core.Tensor]:
    """The members of a batch whose rows each have `new` new tokens."""
    members = {"block_table": table, "lengths": lengths, "query_starts": new * np.arange(len(lengths) + 1)}
    return {name: kernels.upload(np.array(numbers, np.int32)) for name, numbers in members.items()}


def _job(rows: _Rows, name: str) -> Job:
    case, loader = rows.case, rows.loader
    kernels = PagedKernels(case.kv_heads, case.head_dim, keys=name, values=name, device=loader.device)
    exact = rows.exact if kernels.exact_head_bytes else rows.exact[:0]
    size = case.kv_heads * ((rows.pages - len(exact)) * kernels.head_bytes + len(exact) * kernels.exact_head_bytes)
    slots = np.full(rows.pages, -1, np.int32)
    slots[exact] = np.arange(len(exact))

    def zeros(*shape: int, dtype: type = np.uint8) -> _core.Tensor:
        return kernels.upload(np.zeros(shape, dtype))

    tables = _tables(kernels, rows.table, case.lengths, case.queries)
    tables |= {"exact_slots": kernels.upload(slots)} if len(exact) else {}
    layers = [
        PagedBatch(
            pages=zeros(rows.pages, case.kv_heads, kernels.head_bytes),
            exact_pages=zeros(len(exact), case.kv_heads, kernels.exact_head_bytes) if len(exact) else None,
            **tables,
        )
        for _ in range(copies_to_rotate(size))
    ]
    rows.fill(kernels, layers)

    queries = case.batch * case.queries
    prefills = kernels.kernel(heads=case.heads, queries=case.queries, dtype="f16") == "prefill"
    capacity = {"rows": case.batch, "row_pages": rows.table.shape[1], "queries": queries}
    prefill_tokens = sum(case.lengths) if prefills else None
    workspace = zeros(kernels.workspace_bytes(heads=case.heads, prefill_tokens=prefill_tokens, **capacity))
    out = zeros(queries, case.heads, case.head_dim, dtype=np.float16)
    calls = itertools.count()

    def attend(layer: int) -> None:
        reuse_plan = next(calls) % _LAYERS_PER_PLAN > 0
        kernels.attend(layers[layer], loader.q, out, workspace, max_queries=case.queries, reuse_plan=reuse_plan)

    attend(0)
    attend(len(layers) - 1)
    error = rows.answers(name).checked_error(out.numpy(), ERROR_BOUND)
    round_calls = _LAYERS_PER_PLAN if kernels.device.backend == "cuda" else None  # The others plan in every call.
    return Job(size, error, Rounds(attend, len(layers), loader.native.time, calls=round_calls))
