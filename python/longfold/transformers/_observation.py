"""Reads a decoder's geometry from what its cache and its attention receive, in a pass over a few tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from longfold.transformers import _latent
from longfold.transformers._active import active, cache_parameter, call_with, parameter_names
from longfold.transformers._geometry import MAX_HEAD, Geometry, Heads, State, stored_size
from longfold.transformers._rope import Turn, find_turn, rotaries

_TOKENS = 4
_SHIFT = 5  # The second row has the first one's tokens, this many positions later.
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
_MASK_SETTINGS = ("sliding_window", "attention_chunk_size", "layer_types")
_NO_ATTENTION = "none of its layers attends over cached keys and values"

_Span = tuple[int | None, int | None]  # A window, or a chunk.


class UnservedError(ValueError):
    """Its text goes on from "the model is not served, because"."""


@dataclass(frozen=True)
class Observation:
    geometry: Geometry
    devices: tuple[torch.device | None, ...]  # Where each layer has its tensors, if it keeps any.
    turns: tuple[Turn | None, ...]  # Which of the model's RoPEs has turned each layer's keys.
    counts_from_zero: bool  # Whether a call without positions gives its tokens 0, 1, 2 and so on.
    mask_settings: dict[str, str]  # Those of the configuration at the time.


def mask_settings(decoder: Any) -> dict[str, str]:
    """A model makes its masks from these in every call, but pages keep the windows that they were made with."""
    return {name: repr(x) for name, x in vars(decoder.config).items() if name in _MASK_SETTINGS}


def observe(decoder: Any, tokens: torch.Tensor, writes_states: bool) -> Observation:
    """`tokens` are a row of ids on the decoder's device. Raises UnservedError."""
    tokens = tokens[:_TOKENS].repeat(2, 1)
    steps = torch.arange(_TOKENS, device=tokens.device)
    takes_positions = "position_ids" in parameter_names(decoder)
    seen = _Observer(decoder)
    seen.run(tokens, **({"position_ids": torch.stack([steps, steps + _SHIFT])} if takes_positions else {}))
    if not seen.heads:
        raise UnservedError(_NO_ATTENTION)
    seen.require_same_windows()

    layers, states = range(len(seen.layers)), seen.states()
    ropes = rotaries(decoder)
    turns = {layer: find_turn(ropes, keys[0], keys[1], _SHIFT) for layer, (keys, _) in seen.stored.items()}
    counts_from_zero = True
    if takes_positions and not ropes:
        (plain := _Observer(decoder)).run(tokens)
        first = min(seen.stored)
        counts_from_zero = torch.equal(plain.stored[first][0][0], seen.stored[first][0][0])
    devices = {state.key[0]: state.device for state in states} | seen.devices
    heads = tuple(map(seen.heads.get, layers))
    geometry = Geometry(heads, tuple(seen.shared.items()), states, seen.reads_length, writes_states)
    by_layer = tuple(map(devices.get, layers)), tuple(map(turns.get, layers))
    return Observation(geometry, *by_layer, counts_from_zero, mask_settings(decoder))


class _Observer(DynamicCache):
    """The model's own cache, and its attention. Each query gets its own token's value, whatever its position."""

    implementation = "longfold_observer"

    def __init__(self, decoder: Any) -> None:
        super().__init__(config=decoder.config)
        self._decoder = decoder
        self._masks: list[Callable[[], _Span]] = []  # A mask is filled with its index in these. Some go unused.
        self._updated: tuple[int, torch.Tensor, torch.Tensor] | None = None
        self.heads: dict[int, Heads] = {}
        self.devices: dict[int, torch.device] = {}
        self.stored: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # On the host.
        self.shared: dict[int, int] = {}
        self.reads_length = False

    def run(self, tokens: torch.Tensor, **arguments: Any) -> None:
        if self.layers and all(self.is_linear):
            raise UnservedError(_NO_ATTENTION)
        layers = list(self.layers)
        arguments[str(cache_parameter(self._decoder))] = self
        try:
            call_with(self, lambda: self._decoder(input_ids=tokens, use_cache=True, **arguments))
        except UnservedError:
            raise
        except (RuntimeError, ValueError):
            self._require_attended()  # Its own attention has stumbled over the mask.
            raise
        self._require_attended()
        if self.layers != layers:
            raise UnservedError("it adds layers of its own to the cache")

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.reads_length = True
        return 0

    def update(  # type: ignore[override]
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._require_attended()
        if layer_idx in self.heads:
            raise UnservedError(f"layer {layer_idx} stores keys twice in one pass")
        self._updated = layer_idx, keys, values
        return keys, values

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnservedError("it attends over tokens that an indexer chooses or a compressor merges")

    def mask(
        self, rows: int, width: int, rule: Callable[..., torch.Tensor], local_size: int | None, device: torch.device
    ) -> torch.Tensor:
        size = local_size or vars(self._decoder.config).get("sliding_window")
        self._masks.append(functools.cache(lambda: _span_of(rule, size, device)))
        return torch.full((rows, 1, width, 1), len(self._masks) - 1, dtype=torch.int32, device=device)

    def attend(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        for name, value in options.items():
            if isinstance(value, torch.Tensor) and name not in _KNOWN_TENSORS:
                raise UnservedError(f"its attention takes {name}")
        if mask is not None and (mask.dtype != torch.int32 or mask.shape[1::2] != (1, 1)):
            raise UnservedError("it makes a mask or a bias of its own for the scores")
        if not q.shape[2] == k.shape[2] == _TOKENS:
            raise UnservedError(f"its attention gets {q.shape[2]} queries and {k.shape[2]} keys for {_TOKENS} tokens")
        span = (None, None) if mask is None else self._masks[int(mask.flatten()[0])]()
        updated, self._updated = self._updated, None
        if updated is None:
            self._share(module, k.cpu(), v.cpu(), span)
        else:
            layer, latent, turned = updated
            is_latent = _latent.is_expanded_from(module, latent, turned, k, v)
            keys, values = (torch.cat([latent, turned], dim=-1), latent) if is_latent else (k, v)
            if (size := max(keys.shape[3], values.shape[3])) > MAX_HEAD:
                raise UnservedError(f"layer {layer} has heads of {size}, and pages hold up to {MAX_HEAD}")
            sizes = stored_size(keys.shape[3]), stored_size(values.shape[3])
            self.heads[layer] = Heads(keys.shape[1], *sizes, *span, is_latent)
            self.devices[layer], self.stored[layer] = q.device, (keys.cpu(), values.cpu())
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1).transpose(1, 2).contiguous()

    def states(self) -> tuple[State, ...]:
        return tuple(
            State(kind, (layer, index), tuple(x.shape[1:]), x.dtype, x.device)
            for layer, own in enumerate(self.layers)
            for kind, name in [("convolution", "conv_states"), ("recurrent", "recurrent_states")]
            for index, x in getattr(own, name, {}).items()
            if x is not None
        )

    def require_same_windows(self) -> None:
        """Transformers' cache drops old keys by the configuration. If the masks differ, neither can be trusted."""
        if not hasattr(type(self._decoder.config), "sliding_window"):
            return  # Any such entry is a stray one, which the model's code does not know.
        for layer, heads in self.heads.items():
            kept = getattr(self.layers[layer], "sliding_window", None)
            if kept is not None and kept < (heads.window or heads.chunk or kept + 1):
                raise UnservedError(
                    f"its configuration gives layer {layer} a window of {kept}, which its attention does not use"
                )

    def _share(self, module: Any, k: torch.Tensor, v: torch.Tensor, span: _Span) -> None:
        layer = getattr(module, "layer_idx", None)
        if layer in self.heads or layer in self.shared:
            raise UnservedError(f"layer {layer} attends twice in one pass")
        for source, (keys, values) in reversed(self.stored.items()):
            if isinstance(layer, int) and torch.equal(k, keys) and torch.equal(v, values):
                if span != (self.heads[source].window, None):
                    raise UnservedError(f"layer {layer} reads the keys of layer {source} under another mask")
                self.shared[layer] = source
                return
        raise UnservedError(f"{type(module).__name__} attends over keys that do not pass through the cache")

    def _require_attended(self) -> None:
        if self._updated is not None:
            raise UnservedError(
                f"layer {self._updated[0]} computes its attention itself, and not through Transformers' "
                "AttentionInterface"
            )


def _span_of(rule: Callable[..., torch.Tensor], size: int | None, device: torch.device) -> _Span:
    """Tries the mask's rule at near and far positions, and on both sides of each edge that `size` would make."""
    edges = [0, *(2**power for power in range(2, 24)), *([size, 2 * size] if size else [])]
    places = torch.tensor([max(edge + step, 0) for edge in edges for step in (-1, 0, 1)], device=device)
    q, k, zero = places[:, None], places[None], places[:1, None]
    visible, causal = rule(zero, zero, q, k).expand(len(places), -1), k <= q
    if torch.equal(visible, causal):
        return None, None
    if size and torch.equal(visible, causal & (k > q - size)):
        return size, None
    if size and torch.equal(visible, causal & (k // size == q // size)):
        return None, size
    if (visible & ~causal).any():
        raise UnservedError("its attention is bidirectional")
    raise UnservedError("its mask is neither causal nor a window nor chunks")


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    return active().attend(module, query, key, value, attention_mask, options), None


def _mask(
    batch_size: int, q_length: int, mask_function: Any, device: Any, local_size: int | None = None, **_: Any
) -> Any:
    return active().mask(batch_size, q_length, mask_function, local_size, device)


AttentionInterface.register(_Observer.implementation, _attend)
AttentionMaskInterface.register(_Observer.implementation, _mask)
