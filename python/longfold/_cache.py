"""The paged KV cache and its sequences."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from longfold import _core, _options
from longfold._arrays import Array, from_native, results_like, to_native
from longfold._device import Device, describe, open_device
from longfold._rope import Rope, native_rope

_MAX_LAYERS = 4096

Scores: TypeAlias = tuple[float | None, float | None, list[float]]  # The scale, the softcap and the sink logits.
LayerStep: TypeAlias = Callable[[int, Array, Array, Array, Scores], Array]  # Takes layer, q, k, v and those.

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_T = TypeVar("_T")
_PerLayer: TypeAlias = _T | list[_T] | tuple[_T, ...]


class Sequence:
    """The keys and values of one stream of tokens, from `Cache.sequence`. A call that fails changes nothing.

    Keys are [tokens, kv_heads, head_dim], after RoPE; values [tokens, kv_heads, value_dim]; queries
    [queries, heads, head_dim]. Results have the queries' kind and type, and carry no gradient.
    Ctrl-C takes effect after a call, not within it.
    """

    def __init__(self, native: _core.Sequence) -> None:
        self._native = native

    def append(self, layer: int, k: Array, v: Array, *, token_ids: Iterable[int] | None = None) -> None:
        """Adds tokens, and compresses those that leave the hot tier.

        `token_ids` has an integer for each token. A basis format gives frequent ids rows of their own.
        """
        arrays = to_native("k", k), to_native("v", v)
        self._native.append(_options.integer("layer", layer), *arrays, _options.token_ids(token_ids, k))

    def attend(
        self,
        layer: int,
        q: Array,
        *,
        causal: bool = True,
        query_position: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """Attention over the stored tokens: the output, or with `return_lse` also the float32 log-sum-exp.

        The queries are those of the newest tokens, unless `query_position` gives the position of the first.
        """
        result = self._native.attend(
            _options.integer("layer", layer),
            to_native("q", q),
            bool(causal),
            _options.optional_integer("query_position", query_position, 64),
            _options.scores(scale, softcap, sink_logits, return_lse),
        )
        return results_like(q, result, return_lse)

    def step(
        self,
        layer: int,
        q: Array,
        k: Array,
        v: Array,
        *,
        token_ids: Iterable[int] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """Attends causally over the stored tokens and this chunk at its full precision, then appends the chunk."""
        result = self._native.step(
            _options.integer("layer", layer),
            to_native("q", q),
            to_native("k", k),
            to_native("v", v),
            _options.scores(scale, softcap, sink_logits, return_lse),
            _options.token_ids(token_ids, k),
        )
        return results_like(q, result, return_lse)

    def read(self, layer: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The keys and values that attention sees, decoded. Under a window, those that are still stored."""
        keys, values = self._native.read(_options.integer("layer", layer))
        return keys.numpy(), values.numpy()

    def length(self, layer: int = 0) -> int:
        """The number of tokens appended, those that a window has dropped included."""
        return self._native.length(_options.integer("layer", layer))

    def fork(self) -> "Sequence":
        """An independent sequence that shares this one's pages."""
        return Sequence(self._native.fork())

    def __copy__(self) -> "Sequence":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequence":
        return self.fork()

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens of every layer."""
        self._native.truncate(_options.integer("length", length, 64))

    def reserve(self, steps: int) -> None:
        """On CUDA, sets pages aside so that a `step` of one token, captured in a graph, can be replayed `steps` times.

        Calling it again gives the same graph new room. Any other change to a layer gives up what is left, and a replay
        without room stores nothing, outputs NaN and makes `Cache.check` raise.
        """
        self._native.reserve(_options.integer("steps", steps, 64))

    def save(self, path: Path) -> None:
        """Writes a safetensors file, which takes the place of any at `path` only once it is whole."""
        self._native.save(os.fsencode(path), {})

    @property
    def cache(self) -> "Cache":
        """The cache that holds this sequence."""
        cache = Cache.__new__(Cache)
        cache._native = self._native.cache()
        return cache


class Cache:
    """The formats and the memory that its sequences share.

    `keys` and `values` are names from `FORMATS`. They, `window`, `rope` and `device` may be lists with an entry for
    each layer. `rope` is what has turned the keys, each by its position in the sequence; a basis format undoes it.
    A quantized format keeps at least the first `exact_prefix` tokens and the newest `hot_tokens` exact, in `dtype`.
    By default that is bf16 if the first tokens come in bf16, and otherwise f16.
    With `value_dim=0` no values are stored: `v` is [tokens, kv_heads, 0], and each key is its own value. WebGPU does
    not serve that.
    With `max_tokens`, the cache takes only the memory that `max_sequences` of that length need: see `max_bytes`.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        keys: _PerLayer[str] = "int4",
        values: _PerLayer[str] = "int4",
        dtype: Any = None,
        hot_tokens: int = 128,
        exact_prefix: int = 4,
        window: _PerLayer[int | None] = None,
        rope: _PerLayer[Rope | None] = None,
        seed: int = 0,
        device: _PerLayer[Device | str] = "auto",
        max_tokens: int | None = None,
        max_sequences: int = 1,
    ) -> None:
        if max_tokens is None and max_sequences != 1:
            raise ValueError("Cache: max_sequences needs max_tokens")
        layers = _options.integer("layers", layers)
        if not 1 <= layers <= _MAX_LAYERS:
            raise ValueError(f"Cache: layers must be from 1 to {_MAX_LAYERS}, not {layers}")
        layer_options = zip(
            [_options.text("keys", name) for name in _options.per_layer("keys", keys, layers)],
            [_options.text("values", name) for name in _options.per_layer("values", values, layers)],
            [_options.optional_integer("window", size, 64) for size in _options.per_layer("window", window, layers)],
            [open_device(name) for name in _options.per_layer("device", device, layers)],
            [native_rope(each) for each in _options.per_layer("rope", rope, layers)],
            strict=True,
        )
        self._native = _core.Cache(
            list(layer_options),
            _options.integer("kv_heads", kv_heads),
            _options.integer("head_dim", head_dim),
            _options.optional_integer("value_dim", value_dim),
            None if dtype is None else _options.dtype_name(dtype),
            _options.integer("hot_tokens", hot_tokens, 64),
            _options.integer("exact_prefix", exact_prefix, 64),
            _options.seed(seed),
            _options.optional_integer("max_tokens", max_tokens, 64),
            _options.integer("max_sequences", max_sequences),
        )

    def sequence(self) -> Sequence:
        """A new, empty sequence."""
        return Sequence(self._native.sequence())

    def load(self, path: Path) -> Sequence:
        """Reads a sequence that a cache with the same options has saved, on whatever devices."""
        return Sequence(self._native.load(os.fsencode(path))[0])

    def append(
        self,
        layer: int,
        sequences: Iterable[Sequence],
        k: Array,
        v: Array,
        *,
        counts: Iterable[int] | None = None,
        token_ids: Iterable[int] | None = None,
    ) -> None:
        """`Sequence.append` for a ragged batch: sequence i takes the next `counts[i]` rows, by default one."""
        arrays = to_native("k", k), to_native("v", v)
        self._native.append(*_batch(layer, sequences, counts), *arrays, _options.token_ids(token_ids, k))

    def attend(
        self,
        layer: int,
        sequences: Iterable[Sequence],
        q: Array,
        *,
        counts: Iterable[int] | None = None,
        causal: bool = True,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """`Sequence.attend` for a ragged batch, whose rows are divided as in `append`."""
        scores = _options.scores(scale, softcap, sink_logits, return_lse)
        result = self._native.attend(*_batch(layer, sequences, counts), to_native("q", q), bool(causal), scores)
        return results_like(q, result, return_lse)

    def step(
        self,
        layer: int,
        sequences: Iterable[Sequence],
        q: Array,
        k: Array,
        v: Array,
        *,
        counts: Iterable[int] | None = None,
        token_ids: Iterable[int] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """`Sequence.step` for a ragged batch, whose rows are divided as in `append`."""
        scores = _options.scores(scale, softcap, sink_logits, return_lse)
        arrays = to_native("q", q), to_native("k", k), to_native("v", v)
        result = self._native.step(*_batch(layer, sequences, counts), *arrays, scores, _options.token_ids(token_ids, k))
        return results_like(q, result, return_lse)

    def measure_error(
        self,
        layer: int,
        q: Array,
        k: Array,
        v: Array,
        *,
        token_ids: Iterable[int] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Array | None = None,
    ) -> float:
        """What a layer's formats do to attention over a sample, which is not stored.

        `q` are the queries of the sample's newest tokens. The result is the relative error of their output, with every
        whole page after the exact prefix compressed.
        """
        arrays = to_native("q", q), to_native("k", k), to_native("v", v)
        scores, ids = _options.scores(scale, softcap, sink_logits, False), _options.token_ids(token_ids, k)
        return self._native.measure_error(_options.integer("layer", layer), *arrays, scores, ids)

    def _prepare_steps(self, sequences: list[Sequence], counts: list[int], token_ids: list[int]) -> LayerStep:
        """`step` for one batch of PyTorch's tensors in layer after layer, without checks that they need not have."""
        step, natives = self._native.step, [sequence._native for sequence in sequences]
        dlpack = sys.modules["torch"].utils.dlpack
        to_dlpack, from_dlpack = dlpack.to_dlpack, dlpack.from_dlpack

        def step_layer(layer: int, q: Array, k: Array, v: Array, scores: Scores) -> Array:
            if q.is_cpu:
                arrays = to_dlpack(q), to_dlpack(k), to_dlpack(v)
                out = step(layer, natives, counts, *arrays, (*scores, False), token_ids)[0]
                return from_dlpack(out.dlpack().__dlpack__())
            arrays = to_native("q", q), to_native("k", k), to_native("v", v)
            return from_native(step(layer, natives, counts, *arrays, (*scores, False), token_ids)[0], q)

        return step_layer

    @property
    def nbytes(self) -> int:
        """The bytes in use: codes, scales, means, bases and exact tokens."""
        return self._native.nbytes

    @property
    def reserved_bytes(self) -> int:
        """The bytes that the cache has taken from its devices."""
        return self._native.reserved_bytes

    def max_bytes(self, layer: int) -> int | None:
        """The most that a layer adds to `reserved_bytes`, if the cache has `max_tokens`."""
        return self._native.max_bytes(_options.integer("layer", layer))

    def device(self, layer: int = 0) -> Device:
        """Where a layer lives; this tells what "auto" chose."""
        return describe(self._native.device(_options.integer("layer", layer)).info)

    def check(self) -> None:
        """Raises if keys or values that came in GPU memory were not finite. Host arrays are refused at once instead."""
        self._native.check()


def load(path: Path, *, device: Device | str = "auto") -> Sequence:
    """Reads a saved sequence into a new cache with the file's options."""
    return Sequence(_core.load(os.fsencode(path), open_device(device))[0])


def _batch(
    layer: int, sequences: Iterable[Sequence], counts: Iterable[int] | None
) -> tuple[int, list[_core.Sequence], list[int]]:
    try:
        natives = [member._native for member in sequences]
    except (AttributeError, TypeError):
        raise TypeError("sequences must be a list of sequences from Cache.sequence()") from None
    rows = [] if counts is None else _options.integers("counts", counts)
    if counts is not None and len(rows) != len(natives):
        raise ValueError(f"counts has {len(rows)} entries for {len(natives)} sequences")
    return _options.integer("layer", layer), natives, rows
