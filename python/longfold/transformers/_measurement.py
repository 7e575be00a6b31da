"""Measures the longest row of a batch in stretches of whole pages, each before the cache compresses it.

A stretch is compressed in a scratch cache, and its last queries attend over it there and exactly. A prompt is measured
in each layer, while its tensors are at hand. A decoding step only notes them, and copies them to the backlog at its
end, so a CUDA graph holds nothing of this. No call here waits for a GPU.
"""

import functools
from dataclasses import replace
from typing import Any, TypeAlias

import torch

import longfold as lf
from longfold._cache import Scores
from longfold._formats import PAGE_TOKENS, Tiers
from longfold.transformers._backlog import Backlog, Name, Piece, joined
from longfold.transformers._columns import NewColumns
from longfold.transformers._damage import Damage, Finding
from longfold.transformers._recipe import Recipe

_LEAST_STRETCH = 2 * PAGE_TOKENS  # Shorter ones would take more of decoding's time, and longer ones more memory.
_QUERIES = 16

# By layer: q, k and v as [tokens, heads, dim], and the options of the scores.
LayerInputs: TypeAlias = dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor, Scores]]


class Measurement:
    """Of one forward pass."""

    def __init__(self, damage: Damage, recipe: Recipe, new: NewColumns, columns: int, inputs: LayerInputs) -> None:
        """The cache has `columns` with the new ones. `inputs` is empty, and receives what the backlog is to copy."""
        self._damage, self._recipe, self._inputs = damage, recipe, inputs
        self._is_decoding = new.is_decoding
        row = new.padding.index(min(new.padding))
        length, prefix = columns - new.padding[row], recipe.tiers.compressed(0).start
        count = min(new.counts[row], max(length - prefix, 0))  # The exact prefix is never compressed.
        end = sum(new.counts[: row + 1])
        self._tokens = slice(end - count, end)  # Among the packed ones.
        self._token_ids: list[int] = new.ids[self._tokens]
        self._has_compressed = damage.has_compressed or length >= recipe.first_compression

        waiting = damage.backlog.tokens + count
        least = min(_LEAST_STRETCH, (recipe.first_compression - prefix) // PAGE_TOKENS * PAGE_TOKENS)
        self._start = columns - waiting
        self._stretch = waiting - waiting % PAGE_TOKENS if waiting >= least else 0
        self._left = waiting - self._stretch if self._stretch else count  # The new tokens that go to the backlog.
        self._sides = "qkv" if waiting - self._stretch > least - _QUERIES else "kv"
        self._errors: dict[int, torch.Tensor] = {}
        self._scratch = damage.scratch

    def take(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> None:
        """The packed tokens of the pass, once the layer has stored them."""
        if self._is_decoding:
            self._inputs[layer] = q, k, v, scores
        elif layer in self._recipe.lossy_layers:
            if self._stretch:
                self._measure(layer, q, k, v, scores)
            if self._left:
                left = slice(self._tokens.stop - self._left, self._tokens.stop)
                self._inputs[layer] = q[left].clone(), k[left].clone(), v[left].clone(), scores

    @torch.no_grad()
    def finish(self) -> Damage:
        """After the last layer."""
        findings, backlog = self._damage.findings, self._damage.backlog
        inputs = {layer: x for layer, x in self._inputs.items() if layer in self._recipe.lossy_layers}
        if not inputs and not self._errors:  # No layer is lossy, or the tokens were added without attention.
            return replace(self._damage, has_compressed=self._has_compressed)
        if self._stretch:
            for layer, each in inputs.items() if self._is_decoding else ():
                self._measure(layer, *each)
            findings += (Finding(self._start, torch.tensor(self._stretch_ids), self._errors),)
            backlog = Backlog()
        if self._left:
            places = [(side, "qkv".index(side)) for side in self._sides]
            tensors: dict[Name, Any] = {(side, layer): x[at] for side, at in places for layer, x in inputs.items()}
            tokens = self._tokens if self._is_decoding else slice(None)
            backlog = backlog.extended(Piece.copy_of(self._token_ids[-self._left :], tensors, tokens))
        return Damage(findings, backlog, self._has_compressed, self._damage.judged, self._scratch)

    @functools.cached_property
    def _earlier(self) -> dict[Name, torch.Tensor]:
        return self._damage.backlog.tensors()

    @functools.cached_property
    def _stretch_ids(self) -> list[int]:
        return (self._damage.backlog.token_ids() + self._token_ids)[: self._stretch]

    def _measure(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> None:
        def after_backlog(side: str, x: torch.Tensor) -> torch.Tensor:
            return joined([self._earlier[side, layer], x], 0) if (side, layer) in self._earlier else x

        own = slice(self._tokens.start, self._tokens.stop - self._left)
        q = after_backlog("q", q[own][-_QUERIES:])[-_QUERIES:]
        k, v = after_backlog("k", k[own]), after_backlog("v", v[own])
        scale, softcap, sinks = scores
        options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sink_logits": sinks if len(sinks) else None}

        if self._scratch is None:  # Host tensors are measured on the host, wherever the cache is.
            devices = self._recipe.devices if q.is_cuda else ("cpu",) * len(self._recipe.devices)
            self._scratch = replace(
                self._recipe.plain(), tiers=Tiers(0, 0), devices=devices, capacity=None, group=None
            ).make_pages()
        has_ids = self._recipe.formats[layer].has_basis and min(self._stretch_ids) >= 0
        sequence = self._scratch.sequence()
        sequence.append(layer, k, v, token_ids=self._stretch_ids if has_ids else None)
        found = sequence.attend(layer, q, **options).float()
        window = self._recipe.geometry.windows[layer]
        exact = lf.attention(q, k, v, layout="shd", causal=True, window=window, device=str(q.device), **options).float()
        self._errors[layer] = (torch.dist(found, exact) / exact.norm()).nan_to_num()
