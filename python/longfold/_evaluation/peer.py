"""Another library's quantizer, held to the same tiers as Longfold.

As shipped, llama.cpp quantizes every token, and `QuantizedCache` quantizes its own output again whenever its exact tail
fills. Here each gets just the tokens that Longfold compresses, each of them once, and in 16 bits so that its scales are
no larger than they need be. The model then attends over a decoded copy, which is why no speed is reported.
"""

import copy
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig, QuantizedCache

from longfold._evaluation.settings import Peer
from longfold._formats import Tiers


class PeerCache(DynamicCache):
    """Holds the decoded copy. Call `compress_aged_tokens` after each forward pass."""

    def __init__(
        self,
        peer: Peer,
        tiers: Tiers,
        config: PreTrainedConfig,
        prefill: DynamicCache,
    ) -> None:
        """It starts from a copy of `prefill`."""
        super().__init__()
        self.layers = copy.deepcopy(prefill.layers)
        self._peer = peer
        self._tiers = tiers
        self._config = config
        self._dtype = torch.bfloat16 if keys_and_values_of(self)[0][0].dtype == torch.bfloat16 else torch.float16
        self._stored_tokens = 0
        self._compressed = tiers.compressed(0)
        self._compressed_bytes = 0
        self.compress_aged_tokens()

    @property
    def nbytes(self) -> int:
        """Codes, scales and zero points as the peer stores them, and the exact tokens in 16 bits, and any states."""
        numbers_per_token = sum(k[:, :, 0].numel() + v[:, :, 0].numel() for k, v in keys_and_values_of(self))
        exact_bytes = 2 * (self._stored_tokens - len(self._compressed)) * numbers_per_token
        return self._compressed_bytes + exact_bytes + state_bytes_of(self)

    def compress_aged_tokens(self) -> None:
        """Round the new tokens to 16 bits, and replace those that have left the hot tier by what the peer makes."""
        length = int(self.get_seq_length())  # A hybrid's is a tensor.
        compressed = self._tiers.compressed(length)
        new, aged = slice(self._stored_tokens, length), slice(self._compressed.stop, compressed.stop)
        for keys, values in keys_and_values_of(self):
            keys[:, :, new], values[:, :, new] = keys[:, :, new].to(self._dtype), values[:, :, new].to(self._dtype)
            if compressed != self._compressed:
                keys[:, :, aged], values[:, :, aged], nbytes = self._round_trip(keys[:, :, aged], values[:, :, aged])
                self._compressed_bytes += nbytes
        self._stored_tokens, self._compressed = length, compressed

    def _round_trip(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
        if self._peer.backend == "gguf":
            from longfold._evaluation import llama_cpp

            decoded_keys, decoded_values, nbytes = llama_cpp.round_trip(self._peer.name, keys.cpu(), values.cpu())
            return decoded_keys.to(keys.device), decoded_values.to(keys.device), nbytes

        key_axis, value_axis, group_size = self._peer.grouping
        quantized = QuantizedCache(
            self._peer.backend,
            self._config,
            nbits=self._peer.bits,
            axis_key=key_axis,
            axis_value=value_axis,
            q_group_size=group_size,
        )
        keys, values = keys.to(self._dtype), values.to(self._dtype)
        quantized.update(keys, values, 0)  # The first update quantizes; later ones return the decoded past.
        nbytes = _stored_bytes(vars(quantized.layers[0]))
        return *quantized.update(keys[:, :, :0], values[:, :, :0], 0), nbytes


def keys_and_values_of(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Of each layer of a `DynamicCache` that has them, as [1, kv_heads, tokens, dim]."""
    return [(layer.keys, layer.values) for layer in cache.layers if getattr(layer, "keys", None) is not None]


def state_bytes_of(cache: Any) -> int:
    """Of the convolutions and recurrences of a hybrid model."""
    names = ("conv_states", "recurrent_states")
    return _stored_bytes([getattr(layer, name, None) for layer in cache.layers for name in names])


def _stored_bytes(state: Any) -> int:
    """The bytes of the tensors in `state`. quanto nests them in tensor subclasses, and HQQ in tuples and dicts."""
    if isinstance(state, torch.Tensor):
        if not hasattr(state, "__tensor_flatten__"):
            return state.nbytes
        state = [getattr(state, name) for name in state.__tensor_flatten__()[0]]
    if isinstance(state, dict):
        state = list(state.values())
    return sum(map(_stored_bytes, state)) if isinstance(state, list | tuple) else 0
