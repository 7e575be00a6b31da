"""The layers of the Transformers `Cache`. They hold nothing, and answer for the batch."""

from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from longfold.transformers._active import active
from longfold.transformers._batch import Batch
from longfold.transformers._states import States

NOT_ENABLED = "this cache works only inside a model prepared by longfold.transformers.enable(model)"


def layers_for(batch: Batch) -> list[Any]:
    geometry = batch.recipe.geometry
    with_states = {state.key[0] for state in geometry.states}
    return [
        (AttentionLayer if index not in with_states else HybridLayer if heads else StateLayer)(batch, index)
        for index, heads in enumerate(geometry.heads)
    ]


class AttentionLayer(CacheLayerMixin):
    """Answers Transformers' questions about one layer. Its `keys` and `values` stay None."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, batch: Batch, index: int) -> None:
        CacheLayerMixin.__init__(self)
        self._batch, self._index = batch, index
        heads = batch.recipe.geometry.heads[index]
        self.is_sliding = bool(heads and (heads.window or heads.chunk))

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Pages are taken as tokens arrive, so there is nothing to prepare."""

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("Longfold's cache takes keys and values through its own update, not through a layer's")

    def get_seq_length(self) -> int:
        return self._batch.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Masks cover the new columns alone."""
        return query_length, 0

    def get_max_length(self) -> int:
        return -1


class StateLayer(LinearAttentionCacheLayerMixin):
    """Shows Transformers one layer of the batch's states, by their index within the layer."""

    is_compileable = False

    def __init__(self, batch: Batch, index: int) -> None:  # The base class would make states of its own.
        self._batch, self._index = batch, index
        geometry = batch.recipe.geometry
        self._keys = sorted({state.key for state in geometry.states if state.key[0] == index})
        self._writes_states = geometry.writes_states

    @property
    def record_past(self) -> bool:  # type: ignore[override]
        return self._batch.draft_tokens is not None or bool(self._batch.recorded)

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return self._batch.draft_tokens is not None

    @property
    def recurrent_states_to_keep(self) -> int:  # type: ignore[override]
        return max(self._batch.recorded, default=0)

    @property
    def conv_states(self) -> dict[int, torch.Tensor | None]:  # type: ignore[override]
        return {key[1]: self._states().convolution.get(key) for key in self._keys}

    @property
    def recurrent_states(self) -> dict[int, torch.Tensor | None]:  # type: ignore[override]
        return {key[1]: self._states().recurrent.get(key) for key in self._keys}

    @property
    def has_previous_state(self) -> dict[int, bool]:  # type: ignore[override]
        states = self._states()
        return {key[1]: key in states.convolution or key in states.recurrent for key in self._keys}

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The first tokens make the states."""

    def update_conv_state(  # type: ignore[override]
        self, conv_states: torch.Tensor, state_idx: int = 0, *, conv_kernel_size: int, **kwargs: Any
    ) -> torch.Tensor:
        """Take the convolution's new inputs, and return them behind those that came before."""
        states, key, width = self._states(), (self._index, state_idx), conv_states.shape[-1]
        earlier = states.convolution.get(key)
        if earlier is None:
            earlier = conv_states.new_zeros(*conv_states.shape[:-1], conv_kernel_size)
        inputs = torch.cat([earlier, conv_states], dim=-1)
        for back in (0, *self._batch.recorded):
            if back <= width:
                window = inputs[..., width - back : width - back + conv_kernel_size]
                states.before(back).convolution[key] = window.clone(memory_format=torch.contiguous_format)
        return inputs

    def update_recurrent_state(
        self, recurrent_states: torch.Tensor | list[torch.Tensor], state_idx: int = 0, **kwargs: Any
    ) -> torch.Tensor:
        """While earlier states are recorded, Transformers gives the state after each of the last tokens."""
        states, key = self._states(), (self._index, state_idx)
        history = recurrent_states if isinstance(recurrent_states, list) else [recurrent_states]
        starts_at_the_first = len(history) == self._batch.width and key in self._batch.contents.states.recurrent
        if self._batch.recorded and starts_at_the_first:
            history = [self._batch.contents.states.recurrent[key], *history]
        for back in (0, *self._batch.recorded):
            if back < len(history):  # Another layer's state may be a view of all its activations.
                states.before(back).recurrent[key] = (
                    history[-1 - back].clone() if self._writes_states else history[-1 - back]
                )
        return history[-1]

    def increase_count(self, state_idx: int) -> None:
        """The batch counts the tokens."""

    def get_seq_length(self) -> int:
        return self._batch.length

    def _states(self) -> States:
        if active() is not self._batch:  # Whoever gets a state may write to it.
            raise ValueError(NOT_ENABLED)
        states: States = self._batch.states
        return states


class HybridLayer(StateLayer, AttentionLayer):  # type: ignore[override]
    """It has both attention and states."""

    def __init__(self, batch: Batch, index: int) -> None:
        AttentionLayer.__init__(self, batch, index)
        StateLayer.__init__(self, batch, index)
