"""Pools and results come from PyTorch's allocator, and go back to it. These tests need an NVIDIA GPU."""

import gc

import pytest
import torch
from cuda_support import NEEDS_CUDA, SLOW_CYCLES, normal

import longfold as lf

pytestmark = NEEDS_CUDA

MB = 1 << 20


def allocated():
    gc.collect()
    lf.Cache(1, 1, 8).sequence().append(0, *[normal(1, 1, 8)] * 2)  # A call lets go of what finished graphs held.
    return torch.cuda.memory_allocated()


def test_pytorch_counts_the_pools_and_gets_them_back():
    k = normal(20_000, 8, 128)
    before = allocated()
    cache = lf.Cache(1, 8, 128)
    sequence = cache.sequence()
    sequence.append(0, k, k)
    assert 0 <= allocated() - before - cache.reserved_bytes < cache.reserved_bytes / 8
    sequence.truncate(500)
    assert allocated() - before < 4 * MB
    del sequence, cache
    assert allocated() == before


def test_memory_goes_back_after_a_burst_of_sequences():
    k, q = normal(300, 8, 128), normal(1000, 8, 128)
    before = allocated()
    cache = lf.Cache(1, 8, 128)
    sequences = [cache.sequence() for _ in range(1000)]
    for sequence in sequences:
        sequence.append(0, k, k)
    cache.step(0, sequences, q, q, q)
    del sequence
    sequences = sequences[::50]
    assert allocated() - before < 4 * cache.nbytes


def test_memory_that_pytorch_has_cached_is_usable():
    k = normal(60_000, 8, 128)
    sequence = lf.Cache(1, 8, 128, keys="f16", values="f16").sequence()
    torch.cuda.empty_cache()
    hoard = torch.empty(torch.cuda.mem_get_info()[0] - 100 * MB, dtype=torch.uint8, device="cuda")
    try:
        with pytest.raises(torch.OutOfMemoryError, match="out of memory") as refusal:
            sequence.append(0, k, k)
        assert isinstance(refusal.value, MemoryError)
        assert sequence.length() == 0
        del hoard
        sequence.append(0, k, k)
        assert sequence.length() == len(k)
    finally:
        sequence.truncate(0)  # Its pages hold on to the hoard's memory.
        torch.cuda.empty_cache()


def test_record_stream_keeps_a_result_for_another_stream():
    q, k, v = normal(300, 12, 128).split([8, 2, 2], dim=1)
    sequence = lf.Cache(1, 2, 128).sequence()
    sequence.append(0, k, v)
    other_queries, want, reader = -q, sequence.attend(0, q), torch.cuda.Stream()
    got = torch.empty_like(want)
    out = sequence.attend(0, q)
    reader.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(reader):
        torch.cuda._sleep(SLOW_CYCLES)
        got.copy_(out)
    out.record_stream(reader)
    address = out.data_ptr()
    del out
    assert sequence.attend(0, other_queries).data_ptr() != address
    reader.synchronize()
    assert torch.equal(got, want)


def test_pages_that_another_stream_still_reads_are_not_handed_out():
    q, k, v = normal(3000, 12, 128).split([8, 2, 2], dim=1)
    sequence = lf.Cache(1, 2, 128).sequence()
    sequence.append(0, k, v)
    want, size = sequence.attend(0, q[-1:]), sequence.cache.reserved_bytes
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        got = sequence.attend(0, q[-1:])
    del sequence
    scribbles = [torch.full((size // 16,), 255, dtype=torch.uint8, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    assert scribbles
    assert torch.equal(got, want)
