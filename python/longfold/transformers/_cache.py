"""The Transformers `Cache` that stands in front of Longfold's pages."""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

import longfold as lf
from longfold.transformers._attention import active_batch
from longfold.transformers._batch import Batch
from longfold.transformers._geometry import Geometry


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
        if active_batch.get() is not self._batch:
            raise ValueError("this cache works only inside a model prepared by longfold.transformers.enable(model)")
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self._batch.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._batch.length + query_length, 0

    def get_max_length(self) -> int:
        return -1


class CompressedCache(Cache):
    """What `enable` returns: pass it to the model as `past_key_values`.

    `copy.deepcopy` gives an independent cache that shares its pages, and so its `nbytes`, with the original.
    """

    def __init__(self, pages: lf.Cache, geometry: Geometry) -> None:
        self._geometry = geometry
        self._batch = Batch(pages)
        super().__init__(layers=[_Layer(self._batch, window) for window in geometry.windows])

    @property
    def nbytes(self) -> int:
        """The bytes in use: pages, scales, means and exact tokens."""
        return self._batch.pages.nbytes

    @property
    def reserved_bytes(self) -> int:
        """The bytes taken from the devices, in use or not."""
        return self._batch.pages.reserved_bytes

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
            self._batch.select(torch.arange(len(self._batch.rows))[indices].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedCache":
        copy = CompressedCache(self._batch.pages, self._geometry)
        copy._batch.copy_from(self._batch)
        return copy

    def __repr__(self) -> str:
        return f"CompressedCache(sequences={len(self._batch.rows)}, tokens={self._batch.length}, nbytes={self.nbytes})"
