"""llama.cpp's `ggml_flash_attn_ext` as a peer on the CPU, with the tokens of each head side by side."""

from functools import partial

import numpy as np

from longfold import Device
from longfold._bench import ggml
from longfold._bench.cases import Answers, Case, Inputs, make_inputs
from longfold._bench.jobs import Entry, Job, UnsupportedError
from longfold._bench.timing import Rounds
from longfold._bench.workload import copies_to_rotate

_TYPES = ("f16", "q8_0", "q4_0")
_ERROR_BOUND = 2e-2  # It rounds the queries to 8 bits for a quantized cache.


def entries(case: Case, device: Device) -> list[Entry]:
    if device.backend != "cpu":
        return []
    ggml.library()
    return [(f"llama.cpp {name}", partial(_job, case, name)) for name in _TYPES]


def _job(case: Case, type_name: str) -> Job:
    dim, inputs = case.head_dim, make_inputs(case)
    if type_name != "f16" and dim % ggml.BLOCK:
        raise UnsupportedError(f"the head size is no multiple of {ggml.BLOCK}")
    codes, decoded = zip(*(ggml.quantized(x, type_name) for x in (inputs.k, inputs.v)), strict=True)
    heads = [x.swapaxes(0, 1)[case.streams] for x in codes]
    keys, values = (np.broadcast_to(x, (case.batch, *x.shape)) for x in heads)
    size = keys.nbytes + values.nbytes

    context = ggml.Context()
    queries = inputs.q.astype(np.float32).reshape(case.batch, case.queries, case.heads, dim)
    q, mask = context.tensor("f32", queries.swapaxes(1, 2), dim), _mask(context, case)
    out = ggml.aligned_copy(np.full_like(queries, np.nan))
    graphs = [
        context.attention(
            q, context.tensor(type_name, keys, dim), context.tensor(type_name, values, dim), mask, dim**-0.5, out
        )
        for _ in range(copies_to_rotate(size))
    ]
    context.compute(graphs[-1])
    error = Answers(case, Inputs(inputs.q, *decoded)).checked_error(out, _ERROR_BOUND)
    return Job(size, error, Rounds(lambda layer: context.compute(graphs[layer]), len(graphs)))


def _mask(context: ggml.Context, case: Case) -> int | None:
    if case.queries == 1:
        return None
    shape = 1, 1, case.queries, case.tokens
    hidden = np.triu(np.full(shape, -np.inf, np.float16), case.tokens - case.queries + 1)
    return context.tensor("f16", hidden, case.tokens)
