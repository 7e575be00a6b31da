"""FlashInfer's decode and TensorRT-LLM's XQA, which it carries, as peers on a GPU. They read shuffled pages."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import flashinfer
import numpy as np
import torch
import torch.nn.functional as F

from longfold import Device
from longfold._bench.cases import Answers, Case, Inputs, make_inputs, shuffled_table
from longfold._bench.jobs import Entry, Job, UnsupportedError
from longfold._bench.pytorch import Replay, choose_device
from longfold._bench.workload import copies_to_rotate
from longfold._formats import PAGE_TOKENS

_WORKSPACE_BYTES = 2**28
_LAYOUT = "HND"  # A pool is [pages, kv_heads, 64, head_dim].

_Pools = tuple[torch.Tensor, ...]  # Keys and values.
_Attend = Callable[[_Pools], torch.Tensor]


class _Batch(NamedTuple):
    case: Case
    q: torch.Tensor
    table: torch.Tensor
    is_used: torch.Tensor  # For each entry of the table.
    lengths: torch.Tensor
    pools: _Pools
    answers: Answers


def entries(case: Case, beside: Device) -> list[Entry]:
    load = cache(partial(_load, case, choose_device(beside)))

    def prepare(plan: Callable[[_Batch], _Attend], dtype: torch.dtype, error_bound: float) -> Job:
        try:
            batch = load(dtype)
            attend = plan(batch)
            found = attend(batch.pools).float().cpu().numpy()
            size = sum(pool.nbytes for pool in batch.pools)
            layers = [tuple(map(torch.clone, batch.pools)) for _ in range(copies_to_rotate(size))]
        except (RuntimeError, ValueError) as error:  # It does not take this shape or this GPU, or the GPU is full.
            raise UnsupportedError(str(error).partition("\n")[0]) from None
        checked = batch.answers.checked_error(found, error_bound)
        return Job(size, checked, Replay(lambda layer: attend(layers[layer]), len(layers)))

    return [
        ("FlashInfer f16", partial(prepare, _plan_decode, torch.float16, 2e-3)),
        ("FlashInfer FP8", partial(prepare, _plan_decode, torch.float8_e4m3fn, 2e-3)),
        ("XQA FP8", partial(prepare, _plan_xqa, torch.float8_e4m3fn, 0.1)),  # It rounds queries and weights to FP8 too.
    ]


def _load(case: Case, device: str, dtype: torch.dtype) -> _Batch:
    inputs = make_inputs(case)
    q, k, v = (torch.from_numpy(np.array(x)).to(device) for x in (inputs.q, inputs.k, inputs.v))
    k, v = (x.to(dtype).half() for x in (k, v))
    table = torch.from_numpy(shuffled_table(case)).to(device)
    lengths = torch.tensor(case.lengths, dtype=torch.int32, device=device)
    is_used = PAGE_TOKENS * torch.arange(table.shape[1], device=device) < lengths[:, None]
    places = is_used.nonzero()[:, 1][table[is_used].argsort()]  # Of each page of the pool, in its row.

    def pool(streams: torch.Tensor) -> torch.Tensor:
        heads = F.pad(streams, (0, 0, 0, 0, 0, -case.tokens % PAGE_TOKENS))[:, case.streams.tolist()]
        return torch.unflatten(heads, 0, (-1, PAGE_TOKENS)).transpose(1, 2)[places].contiguous().to(dtype)

    answers = Answers(case, Inputs(inputs.q, k.cpu().numpy(), v.cpu().numpy()))
    return _Batch(case, q, table, is_used, lengths, (pool(k), pool(v)), answers)


def _plan_decode(batch: _Batch) -> _Attend:
    case, out = batch.case, torch.empty_like(batch.q)
    workspace = batch.q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, _LAYOUT, use_tensor_cores=True, backend="fa2")
    wrapper.plan(
        F.pad(batch.is_used.sum(1).cumsum(0), (1, 0)).int().cpu(),
        batch.table[batch.is_used],
        (batch.lengths.cpu() - 1) % PAGE_TOKENS + 1,
        *(case.heads, case.kv_heads, case.head_dim, PAGE_TOKENS),
        q_data_type=batch.q.dtype,
        kv_data_type=batch.pools[0].dtype,
    )
    return partial(wrapper.run, batch.q, out=out)


def _plan_xqa(batch: _Batch) -> _Attend:
    return partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        batch.q,
        workspace_buffer=batch.q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8),
        block_tables=batch.table,
        seq_lens=batch.lengths,
        max_seq_len=batch.case.tokens,
        bmm1_scale=batch.case.head_dim**-0.5,
        out=torch.empty_like(batch.q),
        kv_layout=_LAYOUT,
    )
