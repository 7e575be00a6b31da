"""Steps in CUDA graphs, captured by the caller. These tests need an NVIDIA GPU."""

import pytest
import torch
from cuda_support import NEEDS_CUDA, SLOW_CYCLES, error, normal

import longfold as lf

pytestmark = NEEDS_CUDA


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_only_a_reserved_step_can_be_captured():
    q, k, v = normal(1, 12, 128).split([8, 2, 2], dim=1)
    sequence = lf.Cache(1, 2, 128).sequence()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="reserve"):
        sequence.step(0, q, k, v)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(lf.DeviceError, match="captured"):
        sequence.append(0, k, v)
    assert sequence.length() == 0
    assert error(sequence.step(0, q, k, v), v.repeat_interleave(4, dim=1)) < 1e-6


@pytest.mark.parametrize(
    ("keys", "values", "window", "group"),
    [("int4", "int4", None, 4), ("f16", "f16", None, 16), ("f16", "tq3", None, 1), ("int8", "tq4", 200, 4)],
)
def test_a_captured_step_replays_for_300_tokens(keys, values, window, group):
    cache = lf.Cache(1, 2, 128, keys=keys, values=values, window=window)
    replayed = [cache.sequence() for _ in range(3)]
    for sequence, length in zip(replayed, (5000, 0, 190), strict=True):
        sequence.append(0, *normal(length, 4, 128).chunk(2, dim=1))
        sequence.reserve(100)
    eager = [sequence.fork() for sequence in replayed]
    tokens = normal(300, 3, 2 * group + 4, 128)
    inputs = tokens[0].clone()
    q, k, v = inputs.split([2 * group, 2, 2], dim=1)
    out = cache.step(0, [sequence.fork() for sequence in eager], q, k, v)  # It is freed during the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cache.step(0, replayed, q, k, v)
    for step, token in enumerate(tokens):
        if step == 100:
            for sequence in replayed:
                sequence.reserve(200)
        inputs.copy_(token)
        graph.replay()
        assert error(out, cache.step(0, eager, q, k, v)) < 2e-3
    cache.check()
    for got, want in zip(replayed, eager, strict=True):
        assert all((a == b).all() for a, b in zip(got.read(0), want.read(0), strict=True))

    graph.replay()
    assert out.isnan().all()
    with pytest.raises(ValueError, match="no reserved room"):
        cache.check()
    assert [sequence.length() for sequence in replayed] == [5300, 300, 490]


def test_check_waits_for_replays_on_any_stream():
    q, k, v = normal(1, 12, 128).split([8, 2, 2], dim=1)
    sequence, graph = lf.Cache(1, 2, 128).sequence(), torch.cuda.CUDAGraph()
    sequence.reserve(1)
    with torch.cuda.graph(graph):
        sequence.step(0, q, k, v)
    k.fill_(float("nan"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        graph.replay()
    with pytest.raises(ValueError, match="held NaN"):
        sequence.cache.check()
