"""How the rows of a forward pass attend in a layer: in one call, in runs, or again over tokens that are stored already.

A layer that shares another's keys, and the tokens of a picture that see each other, come after the pages have taken the
new tokens, and may have compressed or dropped them. Their queries attend over the pages as they were before, and over
the pass's own keys and values, and the two results are merged.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

import longfold as lf
from longfold._cache import LayerStep, Scores
from longfold._formats import PAGE_TOKENS
from longfold.transformers._columns import NewColumns
from longfold.transformers._contents import Contents
from longfold.transformers._marks import UNKNOWN

Tensors: TypeAlias = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # q, k and v as [rows, heads, columns, dim]
_Stretch: TypeAlias = tuple[slice, lf.Sequence | None]  # Some of a row's new tokens, and the row before them.


@dataclass(frozen=True)
class _Run:
    row: int
    tokens: slice  # Among the row's new tokens,
    packed: slice  # and among those of all rows.
    step: LayerStep


class Part:
    """The rows that the layers take at once. That is all of them, unless a pass goes row by row."""

    def __init__(
        self, after: Contents, new: NewColumns, rows: list[lf.Sequence], pasts: Sequence[Any], scored: int
    ) -> None:
        """`pasts` are the rows before the pass, or None. The caller sees the predictions of `scored` columns."""
        self.new, self.rows, self.pasts = new, rows, pasts
        self._recipe, self._pages = after.recipe, after.pages
        self._step = after.pages._prepare_steps(rows, new.counts, new.packed_ids)
        self._runs = _runs(after, new, rows, scored)
        self._stretches: dict[tuple[int, int], list[_Stretch]] = {}  # By shared layer and row: those of its runs.
        # Whether the keys of some token depend on a later one, other than within a whole picture.
        self.has_seen_ahead = False

    def step(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> Any:
        """Attends causally, and appends. The tensors are packed."""
        if layer in self._recipe.latent_layers:  # The values are the start of the keys.
            return self._step_in_runs(layer, q, k, v[..., :0], scores)[..., : v.shape[2]]
        return self._step_in_runs(layer, q, k, v, scores) if self._runs else self._step(layer, q, k, v, scores)

    def _step_in_runs(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> Any:
        if not (self._runs and self._recipe.compresses_what_it_sees(layer)):
            return self._step(layer, q, k, v, scores)
        outs = []
        for run in self._runs:
            if layer in self._recipe.geometry.sources:
                self._stretches.setdefault((layer, run.row), []).append((run.tokens, self.rows[run.row].fork()))
            outs.append(run.step(layer, q[run.packed], k[run.packed], v[run.packed], scores))
        return torch.cat(outs)

    def attend_shared(self, layer: int, tensors: Tensors, scores: Scores) -> torch.Tensor:
        """Over what `layer` has stored. The queries may be those of the last columns alone."""
        (q, _, v), new = tensors, self.new
        if new.width == 1:  # The token is the newest of its row.
            own = new.pack(q).to(self._device_of(layer, q))
            return new.unpack(self._pages.attend(layer, self.rows, own, counts=new.counts, **_options(scores))).to(q)
        out = q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3])
        for row, past in enumerate(self.pasts):
            for stretch in self._stretches.get((layer, row), [(slice(0, new.counts[row]), past)]):
                self._attend_again(layer, row, stretch, None, tensors, scores, out)
        return out

    def attend_blocks(
        self, layer: int, tensors: Tensors, scores: Scores, sees_next: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Replaces the outputs of each block of tokens that see each other. `sees_next` is [rows, last columns]."""
        sees_next = F.pad(sees_next.cpu(), (self.new.width - sees_next.shape[1], 0))
        for row, past in enumerate(self.pasts):
            columns = self.new.columns_of(row)
            for first, last in F.pad(sees_next[row, columns].int(), (1, 1)).diff().nonzero().view(-1, 2).tolist():
                if self._recipe.group is not None or self._recipe.geometry.has_chunks:
                    raise ValueError("a sharded cache and chunked attention do not serve tokens that see later ones")
                end = min(last + 1, len(columns))
                is_picture = bool((self.new.token_ids[row, columns[first:end]] < UNKNOWN).all())
                self.has_seen_ahead |= not is_picture or end == len(columns)  # The pass may end within the picture.
                self._attend_again(layer, row, (slice(0, end), past), first, tensors, scores, out)

    def _attend_again(
        self,
        layer: int,
        row: int,
        stretch: _Stretch,
        block_start: int | None,
        tensors: Tensors,
        scores: Scores,
        out: torch.Tensor,
    ) -> None:
        """Fills `out` for the tokens of the stretch, or for those of the block that ends it."""
        (tokens, past), columns = stretch, self.new.columns_of(row)
        asked = columns[block_start or tokens.start : tokens.stop] - (self.new.width - out.shape[1])
        if not len(asked := asked[asked >= 0]):
            return
        q, k, v = (x[row].transpose(0, 1) for x in tensors)
        seen = tokens if self.new.is_token is None else columns[tokens]
        q, k, v = (x.to(self._device_of(layer, x)) for x in (q[asked], k[seen], v[seen]))
        window, first = self._recipe.geometry.windows[layer], len(k) - len(q)
        visible: dict[str, Any] = {"causal": True, "window": window}
        if block_start is not None:
            places = torch.arange(len(k), device=k.device)
            visible = {"mask": places > places[first:, None] - window} if window else {}
        own, lse = lf.attention(q, k, v, layout="shd", return_lse=True, **visible, **_options(scores))
        if past is not None and (held := past.length(layer)):
            options: dict[str, Any] = _options(scores) | {"sink_logits": None}
            earlier, earlier_lse = past.attend(layer, q, query_position=held + first, return_lse=True, **options)
            own, _ = lf.merge([own, earlier], [lse, earlier_lse])
        out[row, asked] = own.to(out)

    def _device_of(self, layer: int, x: torch.Tensor) -> torch.device:
        """A layer that shares another's pages may lie on another GPU."""
        return torch.device(str(self._recipe.devices[layer])) if x.is_cuda else x.device


def _options(scores: Scores) -> dict[str, Any]:
    scale, softcap, sinks = scores
    return {"scale": scale, "softcap": softcap, "sink_logits": sinks if len(sinks) else None}


def _runs(after: Contents, new: NewColumns, rows: list[lf.Sequence], scored: int) -> list[_Run]:
    """The tokens of a pass in runs, or none if each row is one run.

    The tokens up to the first scored one are a prompt, which attends over itself exactly. Each later token must find
    the same tokens compressed as in decoding, so a run ends wherever a page is compressed.
    """
    # A capacity has room for two hot tiers. Runs hold two, and the way back to earlier tokens would hold a third.
    if scored < 2 or (after.recipe.capacity and after.length > new.width):
        return []
    runs, offset, first = [], 0, after.recipe.first_compression
    for row, (count, padding) in enumerate(zip(new.counts, new.padding, strict=True)):
        end = after.length - padding
        start, prompt_end = end - count, end - max(new.tokens_in_last(row, scored) - 1, 0)
        cuts = {max(length, prompt_end) for length in range(first, end, PAGE_TOKENS) if length > start}
        for low, high in itertools.pairwise(sorted({start, *cuts, end})):
            runs.append((row, slice(low - start, high - start), slice(offset + low - start, offset + high - start)))
        offset += count
    if len(runs) == len(new.counts) - new.counts.count(0):
        return []
    prepare, ids = after.pages._prepare_steps, new.packed_ids
    return [_Run(row, own, run, prepare([rows[row]], [own.stop - own.start], ids[run])) for row, own, run in runs]
