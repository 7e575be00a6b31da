"""A CUDA graph's behaviour on the CPU: a replay repeats the recorded operations on the same tensors, and no Python."""

import collections
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import longfold as lf
from longfold.transformers import _capturable, _graphs
from longfold.transformers._batch import Batch
from longfold.transformers._measurement import Measurement
from longfold.transformers._mixed import MixedSequence

# The last makes a tensor from Python's numbers, which a GPU would have to be sent.
_WAITING = (
    torch.ops.aten._local_scalar_dense.default,
    torch.ops.aten.nonzero.default,
    torch.ops.aten.lift_fresh.default,
)


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in _WAITING:
            raise RuntimeError("called a synchronizing CUDA operation")
        results = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, results))
        return results

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for kept, new in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def _parts(rows, layer):
    return [row.parts[row.cache.kinds[layer], 0] if isinstance(row, MixedSequence) else row for row in rows]


def install(monkeypatch):
    """Sequences get the rules of reserved room: a replay needs some, and any other change gives it up."""
    room, tapes = collections.Counter(), []
    step, truncate = Batch.step, lf.Sequence.truncate

    def replayed_step(batch, rows, layer, *arguments):
        assert batch.rows == rows
        for row in _parts(rows, layer):
            assert room[row, layer] > 0, "a replay without room"
            room[row, layer] -= 1
        with mock.patch.object(Measurement, "take"):  # It is Python, which only the capture runs.
            return step(batch, layer, *arguments)

    def step_or_record(batch, layer, q, k, v, scores):
        if not tapes:
            for row in _parts(batch.rows, layer):
                room[row, layer] = 0
            return step(batch, layer, q, k, v, scores)
        assert all(room[row, layer] for row in _parts(batch.rows, layer)), "a capture without room"
        out = torch.zeros(len(q), 1, q.shape[1], v.shape[-1], dtype=q.dtype)
        tapes[0].calls.append((replayed_step, (batch, list(batch.rows), layer, q, k, v, scores), {}, out))
        batch._pass.measurement.take(layer, *(x.squeeze(2) for x in (q, k, v)), scores)
        return out

    def reserve(row, steps):
        for layer in range(8):
            room[row, layer] = steps

    class Recorder:
        def __init__(self, device):
            self.device = device

        def record(self, work):
            tapes.append(tape := _Tape())
            try:
                with tape:
                    return tape.replay, work()
            finally:
                tapes.clear()

    monkeypatch.setattr(Batch, "step", step_or_record)
    monkeypatch.setattr(lf.Sequence, "reserve", reserve)
    monkeypatch.setattr(lf.Sequence, "truncate", lambda row, length: (truncate(row, length), reserve(row, 0))[0])
    monkeypatch.setattr(_graphs, "Recorder", Recorder)
    monkeypatch.setattr(_capturable, "has_graphs", lambda device: True)
