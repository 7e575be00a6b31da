"""Transformers' 4-bit `QuantizedCache`, held to the same tiers as Longfold.

As shipped, it quantizes the whole prompt, first tokens included, and quantizes its own output again whenever its
exact tail fills. Here it gets just the tokens that Longfold compresses, each of them once, and in 16 bits so that its
scales are no larger than they need be. The model then attends over a decoded copy, which is why no speed is reported.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig, QuantizedCache

from longfold._evaluation.settings import Peer, Tiers


class PeerCache:
    def __init__(
        self,
        peer: Peer,
        tiers: Tiers,
        config: PreTrainedConfig,
        keys_and_values: Sequence[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        self._peer = peer
        self._tiers = tiers
        self._config = config
        self._compressed = tiers.compressed(0)
        self._compressed_bytes = 0
        self.decoded: Any = DynamicCache()
        for layer, (keys, values) in enumerate(keys_and_values):
            self.decoded.update(keys.clone(), values.clone(), layer)
        self.compress_aged_tokens()

    @property
    def nbytes(self) -> int:
        """Codes, scales and zero points as the peer stores them, and the exact tokens in 16 bits."""
        exact_tokens = self.decoded.get_seq_length() - len(self._compressed)
        numbers_per_token = sum(x.keys[:, :, 0].numel() + x.values[:, :, 0].numel() for x in self.decoded.layers)
        return int(self._compressed_bytes + 2 * exact_tokens * numbers_per_token)

    def compress_aged_tokens(self) -> None:
        """Replace the tokens that have left the hot tier by what the peer makes of them."""
        compressed = self._tiers.compressed(self.decoded.get_seq_length())
        if compressed == self._compressed:
            return
        aged = slice(self._compressed.stop, compressed.stop)
        quantized = QuantizedCache(
            self._peer.backend,
            self._config,
            nbits=4,
            axis_key=self._peer.key_axis,
            axis_value=self._peer.value_axis,
            q_group_size=self._peer.group_size,
        )
        for index, layer in enumerate(self.decoded.layers):
            dtype = torch.bfloat16 if layer.keys.dtype == torch.bfloat16 else torch.float16
            keys, values = layer.keys[:, :, aged].to(dtype), layer.values[:, :, aged].to(dtype)
            quantized.update(keys, values, index)  # The first update quantizes; later ones return the decoded past.
            self._compressed_bytes += _stored_bytes(vars(quantized.layers[index]))
            layer.keys[:, :, aged], layer.values[:, :, aged] = quantized.update(keys[:, :, :0], values[:, :, :0], index)
        self._compressed = compressed


def _stored_bytes(state: Any) -> int:
    """The bytes of the tensors in `state`. quanto nests them in tensor subclasses, and HQQ in tuples and dicts."""
    if isinstance(state, torch.Tensor):
        if not hasattr(state, "__tensor_flatten__"):
            return state.nbytes
        state = [getattr(state, name) for name in state.__tensor_flatten__()[0]]
    if isinstance(state, dict):
        state = list(state.values())
    return sum(map(_stored_bytes, state)) if isinstance(state, list | tuple) else 0
