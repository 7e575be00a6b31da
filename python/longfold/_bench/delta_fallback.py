"""Transformers' own delta rule, in plain PyTorch on the CPU, as a contestant."""

from collections.abc import Callable

from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule, torch_recurrent_gated_delta_rule
from transformers.utils import logging

from longfold._bench.delta_peer import Peer
from longfold._bench.timing import SHORT_WARM_UP_SECONDS, host_seconds


class Fallback(Peer):
    name = "Transformers"
    warm_up_seconds = SHORT_WARM_UP_SECONDS
    leeway = 1.0

    def __init__(self) -> None:
        logging.set_verbosity_error()  # It warns that it is the fallback.
        super().__init__("cpu", torch_chunk_gated_delta_rule, torch_recurrent_gated_delta_rule)

    def time(self, work: Callable[[], None]) -> float:
        return host_seconds(work)
