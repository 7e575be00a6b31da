"""Longfold's decode: the default hot tier and the merge included, with the query already on the device."""

import math
import statistics
import time

from longfold import Cache, Device, Rope, Sequence, _core
from longfold._bench.timing import Timing, median_seconds
from longfold._bench.workload import Workload, checked_error, copies_to_rotate
from longfold._device import open_device

_ERROR_BOUND = 2e-3  # For float16 queries.
_GPU_CALLS_PER_ROUND = 24


def time_decode(inputs: Workload, format_name: str, device: Device, chunk: int, warm_up_seconds: float) -> Timing:
    native = open_device(device)
    cache, sequence = _fill(inputs, format_name, device, chunk, layers=1)
    size = cache.nbytes
    layers = copies_to_rotate(size)
    cache, sequence = _fill(inputs, format_name, device, chunk, layers)
    query = native.upload(inputs.q)

    def attend(layer: int) -> _core.Tensor:
        return sequence._native.attend(layer, query, True, None, (None, None, [], False))[0]

    decoded = Workload(inputs.q, *sequence.read(layers - 1))
    error = checked_error(format_name, attend(layers - 1).numpy(), decoded, _ERROR_BOUND)

    on_gpu = device.backend != "cpu"
    calls = layers * (math.ceil(_GPU_CALLS_PER_ROUND / layers) if on_gpu and not device.is_software else 1)
    host_seconds = []

    def one_round() -> None:
        for call in range(calls):
            start = time.perf_counter()
            attend(call % layers)
            host_seconds.append(time.perf_counter() - start)

    seconds, clock = median_seconds(lambda: native.time(one_round) / calls, warm_up_seconds, on_gpu)
    host = 1e6 * statistics.median(host_seconds) if on_gpu else None
    return Timing(format_name, 1e6 * seconds, size, error, host, clock)


def _fill(inputs: Workload, format_name: str, device: Device, chunk: int, layers: int) -> tuple[Cache, Sequence]:
    tokens, kv_heads, head_dim = inputs.k.shape
    # Without a RoPE, the kernel of a basis format would skip its angles.
    cache = Cache(layers, kv_heads, head_dim, keys=format_name, values=format_name, rope=Rope(), device=device)
    sequence = cache.sequence()
    for first in range(0, tokens, chunk):
        for layer in range(layers):
            sequence.append(layer, inputs.k[first : first + chunk], inputs.v[first : first + chunk])
    return cache, sequence
