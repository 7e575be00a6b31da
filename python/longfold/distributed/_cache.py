"""The sharded cache and its sequences, with the verbs of `longfold.Cache` and `longfold.Sequence`."""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import longfold as lf
from longfold import _options
from longfold._cache import LayerStep, Scores, _PerLayer
from longfold._formats import EXACT_FORMATS, Tiers
from longfold.distributed._layer import Layout, Pair, Shard
from longfold.distributed._ranks import Proposal, Ranks

_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Cache:
    """`longfold.Cache`, sharded over `group`, by default all ranks. It takes PyTorch's tensors.

    A layer with a window is small, so every rank holds all of it. The basis formats are refused.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        *,
        group: Any = None,
        value_dim: int | None = None,
        keys: _PerLayer[str] = "int4",
        values: _PerLayer[str] = "int4",
        dtype: Any = "f16",
        hot_tokens: int = 128,
        exact_prefix: int = 4,
        window: _PerLayer[int | None] = None,
        seed: int = 0,
        device: _PerLayer[lf.Device | str] = "auto",
    ) -> None:
        common: dict[str, Any] = {"value_dim": value_dim, "dtype": _options.dtype_name(dtype), "seed": seed}
        by_layer: dict[str, Any] = {"keys": keys, "values": values, "window": window}
        tiers = Tiers(hot_tokens, exact_prefix)
        self._whole = lf.Cache(layers, kv_heads, head_dim, device=device, **common, **by_layer, **vars(tiers))
        gpus = [device.id for device in map(self._whole.device, range(layers)) if device.backend == "cuda"]
        self._ranks = Ranks(group, torch.device(gpus[0]) if gpus else None)
        by_layer = {name: _options.per_layer(name, value, layers) for name, value in by_layer.items()}
        self._options = repr((kv_heads, head_dim, common, by_layer, tiers))
        self._layouts: list[Layout | None] = []
        self._shards: weakref.WeakSet[Shard] = weakref.WeakSet()
        for layer, (key_format, value_format, size) in enumerate(zip(*by_layer.values(), strict=True)):
            if "basis-" in key_format + value_format:
                raise ValueError("a sharded cache does not serve the basis formats, whose rows all pages share")
            if size is not None:
                self._layouts.append(None)
                continue
            options = {"keys": key_format, "values": value_format, "device": self._whole.device(layer), **common}
            key_type, value_type = (
                _TYPES.get(x, _TYPES[_options.dtype_name(dtype)]) for x in (key_format, value_format)
            )
            self._layouts.append(
                Layout(
                    lf.Cache(1, kv_heads, head_dim, hot_tokens=0, exact_prefix=0, **options),
                    self._ranks,
                    Tiers(0, 0) if {key_format, value_format} <= set(EXACT_FORMATS) else tiers,
                    (key_type, value_type),
                    ((kv_heads, head_dim), (kv_heads, value_dim or head_dim)),
                )
            )

    def sequence(self) -> "Sequence":
        """A new, empty sequence."""
        shards = tuple(Shard.empty(layout) if layout else None for layout in self._layouts)
        return Sequence(self, _State(self._whole.sequence(), shards))

    @property
    def nbytes(self) -> int:
        """The bytes in use on this rank."""
        return sum(cache.nbytes for cache in self._caches()) + self._exact_bytes()

    @property
    def reserved_bytes(self) -> int:
        """The bytes that this rank has taken from its devices."""
        return sum(cache.reserved_bytes for cache in self._caches()) + self._exact_bytes()

    def check(self) -> None:
        """As `longfold.Cache.check`, for this rank."""
        for cache in self._caches():
            cache.check()

    def measure_error(self, *arguments: Any, **options: Any) -> float:
        """As `longfold.Cache.measure_error`. It sends nothing."""
        return self._whole.measure_error(*arguments, **options)

    def _prepare_steps(self, sequences: list["Sequence"], counts: list[int], token_ids: list[int]) -> LayerStep:
        """`step` for a ragged batch, one sequence after the other."""
        shares = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]

        def step_layer(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> torch.Tensor:
            options: dict[str, Any] = {"scale": scores[0], "softcap": scores[1], "sink_logits": scores[2] or None}
            return torch.cat(
                [
                    sequence.step(layer, q[rows], k[rows], v[rows], token_ids=token_ids[rows], **options)
                    for sequence, rows in zip(sequences, shares, strict=True)
                ]
            )

        return step_layer

    def _require_same(self, facts: object, complaint: str) -> None:
        """Raise ValueError on every rank, unless all have the same facts."""
        self._ranks.turns.take(lambda: self._ranks.agree(lambda: Proposal(None, facts), complaint))

    def _caches(self) -> list[lf.Cache]:
        return [self._whole, *(layout.pages for layout in self._layouts if layout)]

    def _exact_bytes(self) -> int:
        return sum(x.nbytes for shard in self._shards for x in shard.exact)


@dataclass(frozen=True)
class _State:
    """Of a sequence. It never changes, so that a call is one assignment, which an interrupt comes before or after."""

    whole: lf.Sequence  # The layers with a window.
    shards: tuple[Shard | None, ...]
    history: int = 0  # The name that the ranks gave the last call that added tokens. Lengths tell what was cut since.


class Sequence:
    """From `Cache.sequence`. `append`, `attend` and `step` succeed on all ranks, or change nothing on any."""

    def __init__(self, cache: Cache, state: _State) -> None:
        self.cache, self._state = cache, state

    def append(self, layer: int, k: torch.Tensor, v: torch.Tensor, *, token_ids: Iterable[int] | None = None) -> None:
        """`token_ids` only serve to notice ranks that have drifted apart."""
        self._call(layer, None, (k, v), token_ids, {})

    def attend(self, layer: int, q: torch.Tensor, *, return_lse: bool = False, **scores: Any) -> Any:
        """For the queries of the newest tokens, which must all but one be exact. `scores` are as for `step`."""
        result = self._call(layer, q, None, None, scores)
        return result if return_lse else result[0]

    def step(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        token_ids: Iterable[int] | None = None,
        return_lse: bool = False,
        **scores: Any,
    ) -> Any:
        """As `longfold.Sequence.step`. `scores` are `scale`, `softcap` and `sink_logits`."""
        result = self._call(layer, q, (k, v), token_ids, scores)
        return result if return_lse else result[0]

    def read(self, layer: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The keys and values on this rank, decoded: the prefix, its own cold pages, and the hot tier."""
        shard = self._shard(layer)
        if shard is None:
            return self._state.whole.read(layer)
        keys, values = (
            np.insert(exact.float().cpu().numpy(), min(shard.layout.prefix_tokens, len(exact)), cold, axis=0)
            for exact, cold in zip(shard.exact, shard.cold.read(0), strict=True)
        )
        return keys, values

    def length(self, layer: int = 0) -> int:
        """The number of tokens on all ranks."""
        shard = self._shard(layer)
        return shard.length if shard else self._state.whole.length(layer)

    def fork(self) -> "Sequence":
        """An independent sequence that shares this one's pages. Like `truncate`, it sends nothing."""
        return Sequence(self.cache, self._state)

    def __copy__(self) -> "Sequence":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequence":
        return self.fork()

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens of every layer."""
        self.cache._ranks.turns.take(lambda: self._truncate(length))

    def _truncate(self, length: int) -> None:
        state, layers = self._state, range(len(self._state.shards))
        longest = max(map(self.length, layers))
        if not 0 <= _options.integer("length", length, 64) <= longest:
            raise ValueError(f"truncate: length must be from 0 to the sequence's {longest}, not {length}")
        whole, shards = state.whole.fork(), tuple(shard and shard.truncated(length) for shard in state.shards)
        whole.truncate(min(length, max(map(whole.length, layers))))
        self.cache._shards.update(filter(None, shards))
        self._state = replace(state, whole=whole, shards=shards)

    def _shard(self, layer: int) -> Shard | None:
        self._state.whole.length(layer)  # It refuses a wrong index.
        return self._state.shards[layer]

    def _call(
        self, layer: int, q: Any, chunk: Pair | None, token_ids: Iterable[int] | None, scores: dict[str, Any]
    ) -> Any:
        ranks = self.cache._ranks

        def call() -> Any:
            (state, result, cold_part), name = ranks.agree(
                lambda: self._propose(layer, q, chunk, token_ids, scores),
                "made another call, or made it on a sequence with another history,",
            )
            if result and cold_part:
                outs, lses = ranks.share(*cold_part)
                result = lf.merge([result[0], *outs], [result[1], *lses])
            if chunk:
                self.cache._shards.update(filter(None, [state.shards[layer]]))
                self._state = replace(state, history=name)
            return result

        return ranks.turns.take(call)

    def _propose(
        self, layer: int, q: Any, chunk: Pair | None, token_ids: Iterable[int] | None, scores: dict[str, Any]
    ) -> Proposal[tuple[_State, Pair | None, Pair | None]]:
        """This rank's part of a call: the next state, and attention over the exact tokens and over its own pages."""
        if unknown := set(scores) - {"scale", "softcap", "sink_logits"}:
            raise TypeError(f"a sharded sequence takes no option {min(unknown)!r}")
        state, shard, result, cold_part = self._state, self._shard(layer), None, None
        if shard is None:
            state = replace(state, whole=state.whole.fork())
            result = _call_whole(state.whole, layer, q, chunk, scores)
        else:
            if chunk:
                shards = *state.shards[:layer], shard.appended(*chunk), *state.shards[layer + 1 :]
                state = replace(state, shards=shards)
            if q is not None:
                _require_exact_queries(shard, q, chunk)
                result = shard.attend_exact(q, chunk, scores)
                cold_part = shard.attend_cold(q, scores) if shard.cold_tokens else None
        tensors = tuple(torch.as_tensor(x) for x in (q, *(chunk or ())) if x is not None)
        facts = [self.cache._options, state.history, layer, self.length(layer), shard and shard.cold_tokens]
        facts += [
            [(x.shape, x.dtype) for x in tensors],
            None if token_ids is None else _options.integers("token_ids", token_ids),
        ]
        facts += [_options.optional_number(name, scores.get(name)) for name in ("scale", "softcap")]
        facts.append(_options.numbers("sink_logits", scores.get("sink_logits")))
        return Proposal((state, result, cold_part), facts, tensors)


def _call_whole(whole: lf.Sequence, layer: int, q: Any, chunk: Pair | None, scores: dict[str, Any]) -> Any:
    if chunk is None:
        return whole.attend(layer, q, return_lse=True, **scores)
    if q is None:
        return whole.append(layer, *chunk)
    return whole.step(layer, q, *chunk, return_lse=True, **scores)


def _require_exact_queries(shard: Shard, q: torch.Tensor, chunk: Pair | None) -> None:
    """A cold page has no positions of its own, so every query must see all of them."""
    if not isinstance(q, torch.Tensor):
        raise TypeError("a sharded cache takes PyTorch's tensors, but q is not one")
    if chunk and len(q) != len(chunk[0]):
        raise ValueError(f"step: q has {len(q)} tokens and k {len(chunk[0])}, but each token needs one query")
    most = shard.hot_tokens + 1 if shard.cold_tokens else shard.length
    if not chunk and len(q) > most:
        raise ValueError(f"attend: a sharded sequence can now take {most} queries, not {len(q)}; use step")
