"""The Transformers `Cache` that stands in front of Longfold's pages."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from transformers.cache_utils import Cache

import longfold as lf
from longfold._cache import Path
from longfold._turns import Turns
from longfold.transformers import _files, _planning
from longfold.transformers._active import active
from longfold.transformers._batch import Batch
from longfold.transformers._budget import Budget, Planner
from longfold.transformers._contents import Contents
from longfold.transformers._damage import Damage
from longfold.transformers._graphs import StepGraphs
from longfold.transformers._identity import Look, model_digest, row_adapters
from longfold.transformers._layers import NOT_ENABLED, layers_for

_P = ParamSpec("_P")
_T = TypeVar("_T")

caches: weakref.WeakValueDictionary[int, "CompressedCache"] = weakref.WeakValueDictionary()  # By their batch's handle.


@dataclass
class Generation:
    """One call of `generate`."""

    decoder: torch.nn.Module
    maker: str  # The decoder's digest. It is checked as the call starts and ends, which costs its steps nothing.
    prompts: int = 1
    columns: int = 0  # Of its prompt, the cached ones included.
    marked_prompt: torch.Tensor | None = None  # If it has pictures: [prompts, columns] of ids and their marks.
    fitted: Contents | None = None  # Until the call starts: what the cache keeps of its prompt.
    # What the cache goes back to at the end. Before the first pass that is all it had. The live beams need not include
    # the text that a beam search returns, so that leaves only its prompts behind.
    way_back: Contents | None = None
    has_begun: bool = False
    graphs: StepGraphs | None = None


def _takes_a_turn(
    method: Callable[Concatenate["CompressedCache", _P], _T],
) -> Callable[Concatenate["CompressedCache", _P], _T]:
    @functools.wraps(method)
    def call(self: "CompressedCache", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._in_turn(lambda: method(self, *args, **kwargs))

    return call


class CompressedCache(Cache):
    """What `enable` returns: pass it to the model as `cache`.

    `copy.deepcopy` gives an independent cache that shares its pages, and so its `nbytes`, with the original.
    Threads take turns: each forward pass, each call of `generate` and each change is whole before the next begins.
    """

    def __init__(self, batch: Batch, decoder: torch.nn.Module | None, budget: Budget | None = None) -> None:
        """A cache that comes from `pickle` has no decoder until its first forward pass."""
        self._batch, self._decoder, self._budget = batch, decoder, budget
        self._generation: Generation | None = None
        self._turns = Turns()
        self._reused_tokens = 0
        caches[id(batch)] = self
        super().__init__(layers=layers_for(batch))

    @property
    def reused_tokens(self) -> int:
        """How much of its prompt the latest call of `generate` found in the cache, and did not read. Padding counts."""
        return self._reused_tokens

    @property
    def formats(self) -> list[tuple[str, str] | None]:
        """Of each layer's keys and values. None where it stores none, and while a memory budget awaits its prompt."""
        recipe = self._batch.recipe
        is_settled = self._budget is None or recipe.capacity is not None
        return [
            (formats.keys, formats.values) if is_settled and recipe.geometry.heads[layer] else None
            for layer, formats in enumerate(recipe.formats)
        ]

    @property
    def errors(self) -> list[float | None]:
        """The relative error that its formats give each layer's attention, at its worst in the text so far.

        None where a layer stores no keys, and until the cache first compresses a token.
        """
        contents = self._batch.contents
        return (contents.damage or Damage()).errors(contents.recipe)

    @property
    def nbytes(self) -> int:
        """The bytes in use: pages, scales, means, bases and exact tokens, and the states of a hybrid model."""
        return self._batch.pages.nbytes + self._batch.contents.state_bytes

    @property
    def reserved_bytes(self) -> int:
        """The bytes taken from the devices, in use or not."""
        return self._batch.pages.reserved_bytes + self._batch.contents.state_bytes

    @property
    def batch_size(self) -> int:
        return len(self._batch.contents.rows) or -1

    @property
    def is_initialized(self) -> bool:
        return self._batch.length > 0

    @property
    def _is_user_defined(self) -> bool:
        return True

    @_is_user_defined.setter
    def _is_user_defined(self, value: bool) -> None:
        """Transformers' `generate` sets this as it starts, and then skips as many tokens as the cache holds."""
        if self._batch.length and not (self._generation and self._turns.is_mine):
            raise ValueError(
                "this generate cannot compare its prompt with the cached tokens, since it is not that of an enabled "
                "model; enable the model whose generate you call, and take model.generate only after that"
            )

    @_takes_a_turn
    def reset(self) -> None:
        """Drop every token, so that the cache can take a new prompt."""
        self._batch.contents = self._batch.contents.truncated(0)

    @_takes_a_turn
    def crop(self, tokens_to_remove: int) -> None:
        """Drop the newest tokens. As in Transformers, their number is negative: `crop(-3)` drops three."""
        count = -int(tokens_to_remove)
        if not 0 <= count <= self._batch.length:
            raise ValueError(
                f"crop takes minus the number of tokens to drop, from {-self._batch.length} to 0, not {-count}"
            )
        self._batch.contents = self._batch.contents.truncated(self._batch.length - count)

    @_takes_a_turn
    def save(self, path: Path) -> None:
        """Write the one sequence to a safetensors file, which takes the place of any at `path` once it is whole.

        Raises:
            ValueError: The model's weights or adapters have changed since it computed the tokens.
        """
        self._require_whole()
        if self._decoder is not None:
            self._require_maker(self._decoder, Look.WHOLE)
        _files.save(self._batch.contents, path)

    @_takes_a_turn
    def load(self, path: Path) -> None:
        """Replace the contents with a file's, which the same model must have saved with the same options.

        Under a memory budget, the cache takes the file's formats if they fit, and prints them.

        Raises:
            longfold.FileError: The file cannot be used, for the reason in its `cause`. The cache is left as it was.
        """
        self._require_whole()
        if self._decoder is None:
            raise ValueError("load: this cache came from pickle, and does not know its model; take one from enable")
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
        self._batch.contents = replace(loaded, damage=loaded.damage and loaded.damage.after_warning(recipe))

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **options: Any) -> None:
        """Transformers calls this as assisted decoding starts."""
        self._batch.draft_tokens = recurrent_states_to_keep

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Hand the new tokens on: the attention function stores them, in the call that attends over them."""
        if active() is not self._batch:
            raise ValueError(NOT_ENABLED)
        self._batch.updated = layer_idx, key_states, value_states
        return key_states, value_states

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """Masks cover the new columns alone."""
        return 0

    @_takes_a_turn
    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if (generation := self._generation) and generation.way_back is None:
            rows = len(self._batch.rows)
            generation.way_back = self._batch.contents.forked().selected(range(0, rows, rows // generation.prompts))
            self._batch.contents = replace(self._batch.contents, checkpoints=())
        self.batch_select_indices(beam_idx)

    @_takes_a_turn
    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._batch.rows:
            chosen = torch.arange(len(self._batch.rows))[torch.as_tensor(indices, device="cpu")].tolist()
            self._batch.contents = self._batch.contents.selected(chosen)

    @_takes_a_turn
    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def _in_turn(self, call: Callable[[], _T]) -> _T:
        if self._turns.is_mine:
            return call()

        def settle_and_call() -> _T:
            self._settle()
            try:
                return call()
            except BaseException:
                self._settle()
                raise

        return self._turns.take(settle_and_call)

    def _settle(self) -> None:
        """End the pass and the generation that were under way. If this is interrupted, the next turn finishes it."""
        self._batch.settle()
        if generation := self._generation:
            self._batch.draft_tokens = None
            if generation.way_back:
                self._batch.contents = generation.way_back
            if generation.graphs:
                generation.graphs.close()
            self._generation = None

    def _generate(self, generation: Generation, call: Callable[[], _T]) -> _T:
        """Within a turn, which settles a failure. A call that a custom loop of `generate` makes is part of that one."""
        assert generation.fitted is not None
        if outer := self._generation:
            self._batch.contents, outer.marked_prompt = generation.fitted, generation.marked_prompt
            outer.columns = generation.columns
            return call()
        generation.way_back = self._batch.contents
        generation.graphs = StepGraphs.if_wanted(self._batch, generation.decoder)
        self._generation = generation
        self._batch.contents, generation.fitted = generation.fitted, None
        result = call()
        self._settle()
        if not generation.has_begun:
            raise ValueError(
                "this way of calling generate has ignored Longfold's cache, and never gave it to the model"
            )
        if self._agreed_digest(generation.decoder, Look.GLANCE) != generation.maker:
            self.reset()
            raise ValueError("the model's weights or adapters changed during generate, so the cache has been emptied")
        return result

    def _begin_pass(self, decoder: torch.nn.Module) -> None:
        """Once a forward pass has been checked."""
        self._decoder = decoder
        if (generation := self._generation) and not generation.has_begun:
            generation.has_begun, generation.way_back = True, None
            self._reused_tokens = self._batch.length

    def _reads_padding(self) -> bool:
        """Within a pass: whether `generate` is about to take a row's prediction from a column of padding."""
        is_token, generation = self._batch.new.is_token, self._generation
        ends_prompt = generation is not None and generation.columns == self._batch.length + self._batch.new.width
        return ends_prompt and is_token is not None and not is_token[:, -1].all()

    def _require_maker(self, decoder: torch.nn.Module, look: Look) -> str:
        """The digest of the decoder, which must be that of the model that computed the cached tokens."""
        generation = self._generation
        if generation and generation.decoder is decoder and look is not Look.WHOLE:
            digest = generation.maker
        else:
            digest = self._agreed_digest(decoder, look)
        contents = self._batch.contents
        is_in_other_order = contents.adapters and row_adapters(decoder, len(contents.rows)) not in (
            [],
            contents.adapters,
        )
        if contents.maker not in (None, digest) or is_in_other_order:
            raise ValueError(
                "the cached tokens were computed by another model, or under other weights or adapters; "
                "go back to those, or call cache.reset() and read the text again"
            )
        return digest

    def _agreed_digest(self, decoder: torch.nn.Module, look: Look) -> str:
        digest = model_digest(decoder, look)
        self._batch.require_ranks_agree(lambda: (digest, self._batch.contents.maker), "has other weights or adapters")
        return digest

    def _forward(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Beams and drafts change the rows between steps, and each change would need a new graph."""
        generation = self._generation
        if generation and generation.graphs and not generation.way_back and self._batch.draft_tokens is None:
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
        assert self._decoder is not None
        planner = Planner(self._budget, self._batch.recipe, rows)
        recipe = _planning.plan(
            planner,
            self._batch.recipe,
            self._decoder,
            self._budget.head,
            prompt,
            lambda batch, inputs: read(CompressedCache(batch, self._decoder), inputs),
        )
        self._batch.contents = Contents(recipe, recipe.make_pages())
        print(planner.describe(recipe), file=sys.stderr)

    @_takes_a_turn
    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedCache":
        return CompressedCache(Batch(self._batch.contents.forked()), self._decoder, self._budget)

    @_takes_a_turn
    def __reduce__(self) -> tuple[Any, ...]:
        self._require_whole()
        budget = self._budget and replace(self._budget, head=None)
        return _unpickled, (*_files.packed(self._batch.contents), budget)

    def __repr__(self) -> str:
        return f"CompressedCache(sequences={len(self._batch.rows)}, tokens={self._batch.length}, nbytes={self.nbytes})"


def _unpickled(contents: Contents, rows: list[_files.PackedRow], budget: Budget | None) -> CompressedCache:
    return CompressedCache(Batch(_files.unpacked(contents, rows)), None, budget)


def cache_among(arguments: dict[str, Any]) -> CompressedCache | None:
    """It may come as `cache` or as `past_key_values`."""
    for value in arguments.values():
        if isinstance(value, CompressedCache):
            return value
    return None
