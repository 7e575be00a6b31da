"""The Transformers `Cache` that stands in front of Longfold's pages."""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

import longfold as lf
from longfold.transformers._attention import active_batch
from longfold.transformers._batch import Batch
from longfold.transformers._geometry import Geometry


def _require_active(batch: Batch) -> None:
    if active_batch.get() is not batch:
        raise ValueError("this cache works only inside a model prepared by longfold.transformers.enable(model)")


class _Layer(CacheLayerMixin):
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


class _LinearLayer(LinearAttentionCacheLayerMixin):
    """Shows Transformers one layer of the batch's states, each as the only entry of a dictionary."""

    is_croppable = False
    is_compileable = False
    record_past = False

    def __init__(self, batch: Batch, index: int) -> None:  # The base class would make states of its own.
        self._batch = batch
        self._index = index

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
        self._batch.states.convolution[self._index] = inputs[:, :, -conv_kernel_size:].clone()
        return inputs

    def update_recurrent_state(self, recurrent_states: torch.Tensor, state_idx: int = 0, **kwargs: Any) -> torch.Tensor:
        self._batch.states.recurrent[self._index] = recurrent_states
        return recurrent_states

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("Longfold's cache does not serve assisted decoding: a recurrent state cannot be cropped")

    def increase_count(self, state_idx: int) -> None:
        """The batch counts the tokens."""

    def get_seq_length(self) -> int:
        return self._batch.length


class CompressedCache(Cache):
    """What `enable` returns: pass it to the model as `past_key_values`.

    `copy.deepcopy` gives an independent cache that shares its pages, and so its `nbytes`, with the original.
    """

    def __init__(self, pages: lf.Cache, geometry: Geometry) -> None:
        self._geometry = geometry
        self._batch = Batch(pages)
        super().__init__(
            layers=[
                _LinearLayer(self._batch, index) if index in geometry.linear_layers else _Layer(self._batch, window)
                for index, window in enumerate(geometry.windows)
            ]
        )

    @property
    def nbytes(self) -> int:
        """The bytes in use: pages, scales, means, bases and exact tokens, and the states of linear layers."""
        return self._batch.pages.nbytes + self._batch.states.nbytes

    @property
    def reserved_bytes(self) -> int:
        """The bytes taken from the devices, in use or not."""
        return self._batch.pages.reserved_bytes + self._batch.states.nbytes

    @property
    def batch_size(self) -> int:
        return len(self._batch.rows) or -1

    @property
    def is_initialized(self) -> bool:
        return self._batch.length > 0

    def reset(self) -> None:
        """Drop every token, so that the cache can take a new prompt."""
        self._batch.truncate(0)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the newest tokens. As in Transformers, their number is negative: `crop(-3)` drops three."""
        count = -int(tokens_to_remove)
        if not 0 <= count <= self._batch.length:
            raise ValueError(
                f"crop takes minus the number of tokens to drop, from {-self._batch.length} to 0, not {-count}"
            )
        if count:
            self._batch.truncate(self._batch.length - count)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._batch.rows:
            self._batch.select(torch.arange(len(self._batch.rows))[torch.as_tensor(indices, device="cpu")].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedCache":
        copy = CompressedCache(self._batch.pages, self._geometry)
        copy._batch.copy_from(self._batch)
        return copy

    def __repr__(self) -> str:
        return f"CompressedCache(sequences={len(self._batch.rows)}, tokens={self._batch.length}, nbytes={self.nbytes})"


def cache_among(arguments: dict[str, Any]) -> CompressedCache | None:
    """Transformers' releases give the cache's parameter different names."""
    return next((value for value in arguments.values() if isinstance(value, CompressedCache)), None)
