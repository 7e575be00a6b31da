"""The Transformers `Cache` that stands in front of Longfold's pages."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache

import longfold as lf
from longfold._cache import Path
from longfold.transformers import _files, _planning
from longfold.transformers._batch import Batch
from longfold.transformers._budget import Budget, Planner
from longfold.transformers._damage import warn_of_ruin
from longfold.transformers._graphs import StepGraphs
from longfold.transformers._layers import AttentionLayer, LinearLayer


@dataclass
class _Generation:
    prompts: int
    graphs: StepGraphs | None
    before_beams: Batch | None = None


class CompressedCache(Cache):
    """What `enable` returns: pass it to the model as `past_key_values`.

    `copy.deepcopy` gives an independent cache that shares its pages, and so its `nbytes`, with the original.
    """

    def __init__(self, batch: Batch, decoder: torch.nn.Module, budget: Budget | None = None) -> None:
        self._batch, self._decoder, self._budget = batch, decoder, budget
        self._generation: _Generation | None = None
        geometry = batch.recipe.geometry
        super().__init__(
            layers=[
                LinearLayer(batch, index) if index in geometry.linear_layers else AttentionLayer(batch, window)
                for index, window in enumerate(geometry.windows)
            ]
        )

    @property
    def formats(self) -> list[tuple[str, str] | None]:
        """Of each layer's keys and values. None for a linear layer, and while a memory budget awaits its prompt."""
        recipe = self._batch.recipe
        is_settled = self._budget is None or recipe.capacity is not None
        return [
            (formats.keys, formats.values) if is_settled and layer not in recipe.geometry.linear_layers else None
            for layer, formats in enumerate(recipe.formats)
        ]

    @property
    def errors(self) -> list[float | None]:
        """The relative error that its formats give each layer's attention, on the start of the first long text.

        None for a linear layer, and until the cache first compresses a token.
        """
        return list(self._batch.errors or [None] * len(self.layers))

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
        self._batch.truncate(self._batch.length - count)

    def save(self, path: Path) -> None:
        """Write the one sequence to a safetensors file, which takes the place of any at `path` once it is whole."""
        self._require_whole()
        _files.save(self._batch, self._decoder, path)

    def load(self, path: Path) -> None:
        """Replace the contents with a file's, which the same model must have saved with the same options.

        Under a memory budget, the cache takes the file's formats if they fit, and prints them.

        Raises:
            longfold.FileError: The file cannot be used, for the reason in its `cause`. The cache is left as it was.
        """
        self._require_whole()
        recipe, pages, planner = self._batch.recipe, self._batch.pages, None
        if self._budget and len(formats := _files.saved_formats(path)) == len(self.layers):
            planner = Planner(self._budget, recipe, rows=1)
            adopted = planner.adopt(formats)
            if adopted is None:
                raise lf.FileError(f"load: the formats of {os.fsdecode(path)} exceed the memory budget", "mismatched")
            recipe, pages = adopted, adopted.make_pages()
        too_long = lf.FileError(f"load: {os.fsdecode(path)} has more than max_tokens", "mismatched")
        try:
            loaded = _files.load(recipe, pages, self._decoder, path)
        except MemoryError as error:
            if self._budget is None or "capacity" not in str(error):
                raise
            raise too_long from error
        if self._budget and loaded.length > self._budget.max_tokens:
            raise too_long
        if planner:
            print(planner.describe(recipe), file=sys.stderr)
        warn_of_ruin(recipe, loaded.errors or ())
        self._batch.copy_from(loaded)

    def activate_past_recording(self, **options: int) -> None:
        """Transformers calls this as assisted decoding starts."""
        if self._batch.recipe.geometry.linear_layers and "recurrent_states_to_keep" not in options:
            raise ValueError("assisted decoding of a hybrid model needs a newer release of Transformers")
        self._batch.draft_tokens = options.get("recurrent_states_to_keep", 0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if (generation := self._generation) and generation.before_beams is None:
            rows = len(self._batch.rows)
            generation.before_beams = self._batch.fork()
            generation.before_beams.select(range(0, rows, rows // generation.prompts))
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._batch.rows:
            self._batch.select(torch.arange(len(self._batch.rows))[torch.as_tensor(indices, device="cpu")].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    @contextmanager
    def _generating(self, prompts: int) -> Iterator[None]:
        """The live beams need not include the text that a beam search returns, so it leaves only its prompts behind."""
        generation = _Generation(prompts, StepGraphs.if_wanted(self._batch, self._decoder))
        outer, self._generation = self._generation, generation
        try:
            yield
        finally:
            self._generation, self._batch.draft_tokens = outer, None
            if generation.before_beams:
                self._batch.copy_from(generation.before_beams)
            if generation.graphs:
                generation.graphs.close()

    def _forward(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Beams and drafts change the rows between steps, and each change would need a new graph."""
        generation = self._generation
        if generation and generation.graphs and not generation.before_beams and self._batch.draft_tokens is None:
            return generation.graphs.forward(decoder, arguments)
        return decoder(**arguments)

    def _require_whole(self) -> None:
        if self._batch.recipe.group is not None:
            raise ValueError("a sharded cache cannot be saved or loaded")

    def _require_room(self, length: int) -> None:
        if self._budget and length > self._budget.max_tokens:
            raise ValueError(
                f"the cache would hold {length:,} tokens, but its memory budget is for "
                f"max_tokens={self._budget.max_tokens}"
            )

    def _plan(self, rows: int, prompt: torch.Tensor, read: Callable[[Cache, torch.Tensor], torch.Tensor]) -> None:
        """Choose the formats of an empty cache that has a budget."""
        assert self._budget is not None
        planner = Planner(self._budget, self._batch.recipe, rows)
        recipe = _planning.plan(
            planner,
            self._batch.recipe,
            self._decoder,
            self._budget.head,
            prompt,
            lambda batch, inputs: read(CompressedCache(batch, self._decoder), inputs),
        )
        self._batch.copy_from(Batch(recipe, recipe.make_pages()))
        print(planner.describe(recipe), file=sys.stderr)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedCache":
        return CompressedCache(self._batch.fork(), self._decoder, self._budget)

    def __repr__(self) -> str:
        return f"CompressedCache(sequences={len(self._batch.rows)}, tokens={self._batch.length}, nbytes={self.nbytes})"


def cache_among(arguments: dict[str, Any]) -> CompressedCache | None:
    """Transformers' releases give the cache's parameter different names."""
    return next((value for value in arguments.values() if isinstance(value, CompressedCache)), None)
