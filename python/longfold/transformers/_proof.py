"""Proves that a decoder gives the same results over Longfold's cache as with its own attention and no cache.

Every module that takes a cache is compared, and then goes on with its true output. So rounding does not build up from
layer to layer, and a large model in 16 bits is judged as sharply as a small one.
"""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from longfold.transformers._active import cache_parameter, parameter_names
from longfold.transformers._cache import CompressedCache
from longfold.transformers._observation import UnservedError

ROWS, COLUMNS = 3, 10
_PADDING, _PROMPT, _TAKEN_BACK = 2, 6, 2  # In columns. The second row has the padding.
# Of a module's output for most tokens. Transformers' eager attention rounds its scores to the model's type, and a
# GPU may round the products of float32.
_BOUND_IN_16_BITS, _BOUND_IN_32_BITS = 0.2, 0.01


class Proof:
    def __init__(self, decoder: Any, tokens: torch.Tensor) -> None:
        """Runs the model's own attention on `tokens`, which are [ROWS, COLUMNS]."""
        self._decoder, self._tokens, self._thread = decoder, tokens, threading.get_ident()
        self._mask = torch.ones_like(tokens)
        self._mask[1, :_PADDING] = 0
        self._expected: defaultdict[str, list[torch.Tensor]] = defaultdict(list)  # By module, for each of its calls.
        self._run(self._keep, list(range(ROWS)), slice(0, COLUMNS), use_cache=False)

    def check(self, cache: CompressedCache) -> None:
        """Two passes whose last tokens are taken back, as a draft's are, and then one token. Raises UnservedError."""
        rows = list(range(ROWS))
        for end in (_PROMPT, COLUMNS - 1):
            cache.activate_past_recording(recurrent_states_to_keep=_TAKEN_BACK)
            self._compare(cache, rows, end)
            if cache._batch.contents.states.can_go_back(_TAKEN_BACK):
                cache.crop(-_TAKEN_BACK)
            rows = rows[1:] + rows[:1]  # A state that the model keeps for itself would not follow.
            cache.batch_select_indices(torch.arange(ROWS).roll(-1))
        cache._batch.draft_tokens = None
        self._compare(cache, rows, cache.get_seq_length() + 1)

    def _compare(self, cache: CompressedCache, rows: list[int], end: int) -> None:
        columns, batch = slice(cache.get_seq_length(), end), cache._batch
        bound = _BOUND_IN_32_BITS if self._decoder.dtype == torch.float32 else _BOUND_IN_16_BITS
        calls: Counter[tuple[object, ...]] = Counter()

        def compare(name: str, found: torch.Tensor) -> torch.Tensor | None:
            piece = batch.piece or (slice(None), slice(None))
            own_rows, own_columns = torch.tensor(rows)[piece[0]], torch.arange(COLUMNS)[columns][piece[1]]
            calls[call := (name, *own_rows.tolist(), *own_columns.tolist())] += 1
            whole = next(iter(self._expected[name][calls[call] - 1 :]), None)
            if whole is None or (axis := _rows_axis(whole)) is None:
                return None
            expected = whole.movedim((axis, axis + 1), (0, 1))[own_rows][:, own_columns]
            is_token = self._mask[own_rows][:, own_columns].bool().to(found.device)
            ours, theirs = (x[is_token].flatten(1).float() for x in (found.movedim((axis, axis + 1), (0, 1)), expected))
            if not theirs.isfinite().all():
                raise UnservedError(f"its own {name} gives NaN or inf in {self._decoder.dtype}")
            errors[name].append((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-20))
            return expected.movedim((0, 1), (axis, axis + 1)).contiguous()

        errors: defaultdict[str, list[torch.Tensor]] = defaultdict(list)  # Of each token.
        self._run(compare, rows, columns, **{str(cache_parameter(self._decoder)): cache})
        for name, each in errors.items():
            if not (error := float(torch.cat(each).quantile(0.6, interpolation="lower"))) <= bound:
                raise UnservedError(f"its {name} gives other results over a cache than without one, by {error:.0%}")

    def _keep(self, name: str, output: torch.Tensor) -> None:
        self._expected[name].append(output.clone())

    def _run(
        self, watch: Callable[[str, torch.Tensor], Any], rows: list[int], columns: slice, **arguments: Any
    ) -> None:
        """`watch` gets each module's name and output, and may return another."""

        def hook(name: str, module: Any, inputs: Any, output: Any) -> Any:
            first = output[0] if isinstance(output, tuple | dict) else output
            if threading.get_ident() != self._thread or not isinstance(first, torch.Tensor):
                return None
            other = watch(name, first)
            if other is None or isinstance(output, dict):
                return None
            return (other, *output[1:]) if isinstance(output, tuple) else other

        mask = self._mask[rows, : columns.stop]
        if "position_ids" in parameter_names(self._decoder):
            arguments["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, columns]
        with ExitStack() as hooks:
            for name, module in self._decoder.named_modules():
                if cache_parameter(module):
                    hooks.enter_context(module.register_forward_hook(functools.partial(hook, name or "decoder")))
            self._decoder(input_ids=self._tokens[rows, columns], attention_mask=mask, **arguments)


def _rows_axis(x: torch.Tensor) -> int | None:
    """The columns follow it."""
    return next((axis for axis in range(x.ndim - 2) if x.shape[axis : axis + 2] == (ROWS, COLUMNS)), None)
