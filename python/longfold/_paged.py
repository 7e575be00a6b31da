"""Attention over pools of pages and block tables that the caller owns."""

import json
import sys
from typing import Any, NamedTuple

import numpy as np

from longfold import _core, _options
from longfold._arrays import Array, is_torch, to_native, type_name
from longfold._device import Device, describe, open_device
from longfold._formats import PAGE_TOKENS
from longfold._tracing import is_traced

DeviceTensor = _core.Tensor


class PagedBatch(NamedTuple):
    """One layer's pools, and the tables of a ragged batch. All lie on the kernels' device.

    Token t of row r is in page `block_table[r][t // 64]`. The row's new tokens are its last
    `query_starts[r + 1] - query_starts[r]`, and are those rows of q, k and v. Attention reads a page's exact copy where
    it has one. A row with an entry that is out of range outputs NaN.
    """

    pages: Array  # uint8 [pages, kv_heads, head_bytes]
    block_table: Array  # int32 [rows, most pages of a row]
    lengths: Array  # int32 [rows], with the new tokens.
    query_starts: Array  # int32 [rows + 1]
    exact_pages: Array | None = None  # uint8 [slots, kv_heads, exact_head_bytes]
    exact_slots: Array | None = None  # int32 [pages]: each page's slot in `exact_pages`, or -1.


class PagedKernels:
    """Stores, encodes and attends over pages of one format. The calls keep no state and wait for nothing.

    `keys` and `values` are names from `FORMATS`, without a basis. `dtype` is the type of the exact pages.
    Arrays are NumPy's or PyTorch's on the CPU, PyTorch's on CUDA, or on any device those from `upload`.
    """

    PAGE_TOKENS = PAGE_TOKENS

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        keys: str = "int4",
        values: str = "int4",
        dtype: Any = "f16",
        seed: int = 0,
        device: Device | str = "auto",
    ) -> None:
        self._device = open_device(device)
        options: dict[str, Any] = {  # In the order that the native class takes them.
            "kv_heads": _options.integer("kv_heads", kv_heads),
            "head_dim": _options.integer("head_dim", head_dim),
            "value_dim": _options.optional_integer("value_dim", value_dim),
            "keys": _options.text("keys", keys),
            "values": _options.text("values", values),
            "dtype": _options.dtype_name(dtype),
            "seed": _options.seed(seed),
        }
        self._native = _core.PagedKernels(*options.values(), self._device)  # type: ignore[call-arg]
        self.device = describe(self._device.info)
        self.head_bytes = self._native.head_bytes  # The keys and values of one KV head of a page.
        self.exact_head_bytes = self._native.exact_head_bytes  # Zero if neither side is quantized.
        self.spec = json.dumps(options | {"device": self.device.id})  # Stands for this object in `longfold.ops`.

    def __reduce__(self) -> tuple[Any, ...]:
        return from_spec, (self.spec,)

    def workspace_bytes(
        self, *, heads: int, rows: int, row_pages: int, queries: int, prefill_tokens: int | None = None
    ) -> int:
        """What `attend` needs for a block table of up to [rows, row_pages], and up to `queries` in all rows together.

        `prefill_tokens` is the sum of the lengths of the rows that take the prefill kernel; by default a full row's.
        """
        return self._native.workspace_bytes(
            _options.integer("heads", heads),
            _options.integer("rows", rows, 64),
            _options.integer("row_pages", row_pages, 64),
            _options.integer("queries", queries, 64),
            _options.optional_integer("prefill_tokens", prefill_tokens, 64),
        )

    def kernel(self, *, heads: int, queries: int, dtype: Any) -> str:
        """The kernel that serves a row of so many queries.

        On CUDA it is "decode", "sliced", "prefill" or the slow "general".
        """
        counts = _options.integer("heads", heads), _options.integer("queries", queries, 64)
        return self._native.kernel(*counts, _options.dtype_name(dtype))

    def upload(self, array: Array) -> DeviceTensor:
        """A copy of an array on the kernels' device, which is how one gets to WebGPU. Its `numpy()` reads it back."""
        is_table = type_name(getattr(array, "dtype", None)) == "int32"
        return self._device.upload(to_native("array", array, "int32" if is_table else "uint8"))

    def store(self, batch: PagedBatch, k: Array, v: Array) -> None:
        """Writes the new tokens' keys, [tokens, kv_heads, head_dim], and values, [tokens, kv_heads, value_dim].

        In a quantized format they go to their page's exact copy. A page without one is encoded at once if the new
        tokens fill all of it, and is otherwise made NaN.
        """
        if is_traced(k):
            from longfold.ops import paged_store

            paged_store(self.spec, *batch, k.detach(), v.detach())
        else:
            self._store(batch, k, v)

    def encode(self, batch: PagedBatch) -> None:
        """Encodes, from its exact copy, each page whose last token is a new one. Its slot may then be given up.

        With drafts, pass the lengths and query starts of the tokens that were accepted.
        """
        if is_traced(_checked(batch).pages):
            from longfold.ops import paged_encode

            paged_encode(self.spec, *batch)
        else:
            self._encode(batch)

    def attend(
        self,
        batch: PagedBatch,
        q: Array,
        out: Array,
        workspace: Array,
        *,
        lse: Array | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        window: int | None = None,
        sink_logits: Array | None = None,
        max_queries: int | None = None,
        reuse_plan: bool = False,
    ) -> None:
        """Causal attention of the new tokens' queries, [queries, heads, head_dim], over their rows; it has no gradient.

        It fills `out`, a contiguous [queries, heads, value_dim] of q's type, and `lse`, a float32 [queries, heads].
        `workspace` is uint8 [at least `workspace_bytes`], and `sink_logits` an array of [heads] on the device.
        `max_queries` is the most new tokens that a row is expected to have; results do not depend on its being true.
        `reuse_plan` promises that the last call on this workspace had the same tables and shapes, as layers do.
        """
        options = scale, softcap, window, max_queries
        if is_traced(q):
            from longfold.ops import traced_paged_attend

            traced_paged_attend(self.spec, batch, q, out, workspace, lse, sink_logits, *options)
            return
        self._attend(batch, q, out, workspace, lse, sink_logits, *options, reuse_plan=bool(reuse_plan))
        if is_torch(out):  # Autograd may have saved what it held.
            sys.modules["torch"].autograd.graph.increment_version((out, lse) if is_torch(lse) else out)

    def _store(self, batch: PagedBatch, k: Array, v: Array) -> None:
        members = _members(batch, writes_pages=True, writes_exact_pages=True)
        self._native.store(members, _read("k", k), _read("v", v))

    def _encode(self, batch: PagedBatch) -> None:
        self._native.encode(_members(batch, writes_pages=True))

    def _attend(
        self,
        batch: PagedBatch,
        q: Array,
        out: Array,
        workspace: Array,
        lse: Array | None,
        sink_logits: Array | None,
        scale: float | None,
        softcap: float | None,
        window: int | None,
        max_queries: int | None,
        *,
        reuse_plan: bool,
    ) -> None:
        arrays = (
            _read("q", q),
            _written("out", out),
            _written("workspace", workspace, "uint8"),
            None if sink_logits is None else _read("sink_logits", sink_logits),
            None if lse is None else _written("lse", lse),
        )
        self._native.attend(
            _members(batch),
            arrays,
            _options.optional_number("scale", scale),
            _options.optional_number("softcap", softcap),
            _options.optional_integer("window", window, 64),
            _options.optional_integer("max_queries", max_queries, 64),
            reuse_plan,
        )


def from_spec(spec: str) -> PagedKernels:
    return PagedKernels(**json.loads(spec))


def _checked(batch: PagedBatch) -> PagedBatch:
    if not isinstance(batch, PagedBatch):
        raise TypeError(f"batch must be a PagedBatch, not {type(batch).__name__}")
    return batch


def _members(batch: PagedBatch, writes_pages: bool = False, writes_exact_pages: bool = False) -> tuple[object, ...]:
    pages, block_table, lengths, query_starts, exact_pages, exact_slots = _checked(batch)
    as_exact_pages = _written if writes_exact_pages else _read
    return (
        (_written if writes_pages else _read)("pages", pages, "uint8"),
        _read("block_table", block_table, "int32"),
        _read("lengths", lengths, "int32"),
        _read("query_starts", query_starts, "int32"),
        None if exact_pages is None else as_exact_pages("exact_pages", exact_pages, "uint8"),
        None if exact_slots is None else _read("exact_slots", exact_slots, "int32"),
    )


def _read(name: str, array: Array, dtype: str | None = None) -> object:
    """Floats, unless `dtype` names another type."""
    if isinstance(array, DeviceTensor):
        return array
    if dtype and (found := type_name(getattr(array, "dtype", dtype))) != dtype:
        raise TypeError(f"{name} must be {dtype}, not {found}")
    return to_native(name, array, dtype)


def _written(name: str, array: Array, dtype: str | None = None) -> object:
    """Refuses what must not be written to, and what `to_native` would copy."""
    if is_torch(array):
        if array.requires_grad or array.is_neg():
            raise ValueError(f"{name} is written in place, so it must not require a gradient or be a negated view")
    elif isinstance(array, np.ndarray):
        if not (array.flags.writeable and array.flags.aligned):
            fault = "not aligned" if array.flags.writeable else "read-only"
            raise ValueError(f"{name} is written in place, but is {fault}")
    elif not isinstance(array, DeviceTensor):
        raise TypeError(
            f"{name} is written in place, so it must be a NumPy array, a PyTorch tensor or a DeviceTensor, "
            f"not {type(array).__name__}"
        )
    return _read(name, array, dtype)
