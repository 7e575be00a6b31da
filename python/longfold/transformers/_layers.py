"""The layers of the Transformers `Cache`. They hold nothing, and answer for the batch."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from longfold.transformers._attention import active_batch
from longfold.transformers._batch import Batch


def _require_active(batch: Batch) -> None:
    if active_batch.get() is not batch:
        raise ValueError("this cache works only inside a model prepared by longfold.transformers.enable(model)")


class AttentionLayer(CacheLayerMixin):
    """Answers Transformers' questions about one layer. Its `keys` and `values` stay None."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, batch: Batch, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._batch = batch
        self.is_sliding = window is not None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Pages are taken as tokens arrive, so there is nothing to prepare."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Hand the new tokens on: the attention function stores them, in the call that attends over them."""
        _require_active(self._batch)
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self._batch.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._batch.length + query_length, 0

    def get_max_length(self) -> int:
        return -1


class LinearLayer(LinearAttentionCacheLayerMixin):
    """Shows Transformers one layer of the batch's states, each as the only entry of a dictionary."""

    is_compileable = False

    def __init__(self, batch: Batch, index: int) -> None:  # The base class would make states of its own.
        self._batch = batch
        self._index = index

    @property
    def record_past(self) -> bool:  # type: ignore[override]
        return self._batch.draft_tokens is not None

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return self.record_past

    @property
    def recurrent_states_to_keep(self) -> int:  # type: ignore[override]
        return self._batch.draft_tokens or 0

    @property
    def conv_states(self) -> dict[int, torch.Tensor | None]:  # type: ignore[override]
        _require_active(self._batch)  # Whoever gets this state writes to it.
        return {0: self._batch.states.convolution.get(self._index)}

    @property
    def recurrent_states(self) -> dict[int, torch.Tensor | None]:  # type: ignore[override]
        return {0: self._batch.states.recurrent.get(self._index)}

    @property
    def has_previous_state(self) -> dict[int, bool]:  # type: ignore[override]
        return {0: self._index in self._batch.states.recurrent}

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The first tokens make the states."""

    def update_conv_state(  # type: ignore[override]
        self, conv_states: torch.Tensor, state_idx: int = 0, *, conv_kernel_size: int, **kwargs: Any
    ) -> torch.Tensor:
        """Take the convolution's new inputs, and return them behind those that came before."""
        earlier = self.conv_states[0]
        if earlier is None:
            earlier = conv_states.new_zeros(*conv_states.shape[:2], conv_kernel_size)
        inputs = torch.cat([earlier, conv_states], dim=2)
        states, drafts = self._batch.states, min(self.recurrent_states_to_keep, conv_states.shape[2])
        *before, last = inputs[:, :, -conv_kernel_size - drafts :].unfold(2, conv_kernel_size, 1).unbind(2)
        states.convolution[self._index] = last.clone(memory_format=torch.contiguous_format)
        states.earlier_convolution[self._index] = [x.clone(memory_format=torch.contiguous_format) for x in before]
        return inputs

    def update_recurrent_state(
        self, recurrent_states: torch.Tensor | list[torch.Tensor], state_idx: int = 0, **kwargs: Any
    ) -> torch.Tensor:
        """During assisted decoding, Transformers gives the state after each of the last tokens."""
        states, drafts = self._batch.states, self.recurrent_states_to_keep
        *before, last = recurrent_states if isinstance(recurrent_states, list) else [recurrent_states]
        if drafts and self._index in states.recurrent:
            before.insert(0, states.recurrent[self._index])
        states.recurrent[self._index], states.earlier_recurrent[self._index] = last, before[-drafts:]
        return last

    def increase_count(self, state_idx: int) -> None:
        """The batch counts the tokens."""

    def get_seq_length(self) -> int:
        return self._batch.length
