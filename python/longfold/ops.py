"""Importing this module registers Longfold's operators with PyTorch, as `torch.ops.longfold.*`.

The package's functions use them under torch.compile and torch.export. Import it yourself to call an operator, or to
load an exported program. An operator cannot return None, so a log-sum-exp that is not wanted has no elements.
"""

import atexit
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

import longfold._delta_rule.pytorch  # noqa: F401
from longfold import _attention, _options, _paged
from longfold._paged import PagedBatch

_kernels = functools.cache(_paged.from_spec)
atexit.register(_kernels.cache_clear)  # PyTorch's registry outlives the devices.

# An exported program that takes a batch is saved with the batch's type, and with an example of it.
torch.utils._pytree._register_namedtuple(PagedBatch, serialized_type_name="longfold.PagedBatch")
torch.serialization.add_safe_globals([PagedBatch])


def _batch_schema(pages: str = "Tensor", exact_pages: str = "Tensor") -> str:
    """`PagedKernels.spec`, and then the members of a `PagedBatch`."""
    return (
        f"str spec, {pages} pages, Tensor block_table, Tensor lengths, Tensor query_starts, "
        f"{exact_pages}? exact_pages, Tensor? exact_slots"
    )


_BATCH_MEMBERS = len(PagedBatch._fields)


@torch.library.custom_op(
    "longfold::paged_store",
    mutates_args=("pages", "exact_pages"),
    schema=f"({_batch_schema('Tensor(a!)', 'Tensor(b!)')}, Tensor k, Tensor v) -> ()",
)
def paged_store(spec: str, *arguments: Any) -> None:
    _kernels(spec)._store(PagedBatch(*arguments[:_BATCH_MEMBERS]), *arguments[_BATCH_MEMBERS:])


@torch.library.custom_op(
    "longfold::paged_encode", mutates_args=("pages",), schema=f"({_batch_schema('Tensor(a!)')}) -> ()"
)
def paged_encode(spec: str, *members: Any) -> None:
    _kernels(spec)._encode(PagedBatch(*members))


@torch.library.custom_op(
    "longfold::paged_attend",
    mutates_args=("out", "workspace", "lse"),
    schema=f"({_batch_schema()}, Tensor q, Tensor(a!) out, Tensor(b!) workspace, Tensor(c!)? lse, Tensor? sink_logits, "
    "float? scale, float? softcap, SymInt? window, SymInt? max_queries) -> ()",
)
def paged_attend(spec: str, *arguments: Any) -> None:
    # A compiler may hand each call its own copy of the workspace, so the operator always plans.
    _kernels(spec)._attend(PagedBatch(*arguments[:_BATCH_MEMBERS]), *arguments[_BATCH_MEMBERS:], reuse_plan=False)


for _in_place in (paged_store, paged_encode, paged_attend):
    _in_place.register_fake(lambda *arguments: None)


def traced_paged_attend(
    spec: str, batch: PagedBatch, q: Tensor, out: Any, workspace: Any, lse: Any, sink_logits: Any, *options: Any
) -> None:
    """`PagedKernels.attend` through its operator."""
    scale, softcap, window, max_queries = options
    options = *_factors(scale, softcap), _count(window), _count(max_queries)
    paged_attend(spec, *batch, q.detach(), out, workspace, lse, _tensor(sink_logits), *options)


# In the order of `_attention.attend`.
_ATTENTION_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sink_logits, Tensor? kv_lengths, Tensor?[] channels, "
    "str layout, bool causal, float? scale, SymInt? window, float? softcap, str device, bool return_lse) "
    "-> (Tensor, Tensor)"
)


def _attend(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    result = _attention.attend(q, *arguments)
    out, lse = result if isinstance(result, tuple) else (result, q.new_empty(0, dtype=torch.float32))
    return out.contiguous(), lse.contiguous()


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, return_lse = arguments
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)


attention = torch.library.custom_op("longfold::attention", _attend, mutates_args=(), schema=_ATTENTION_SCHEMA)
# The same, for a call with a tensor that the host reads. A CUDA graph would go on with the values that it first saw.
attention_uncaptured = torch.library.custom_op(
    "longfold::attention_uncaptured",
    _attend,
    mutates_args=(),
    schema=_ATTENTION_SCHEMA,
    tags=(torch.Tag.cudagraph_unsafe,),
)
attention.register_fake(_attention_shapes)
attention_uncaptured.register_fake(_attention_shapes)


def traced_attention(
    q: Tensor, k: Any, v: Any, mask: Any, sink_logits: Any, kv_lengths: Any, channels: list[Any], *options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """`_attention.attend` through an operator, for which numbers and lists become tensors."""
    k, v, mask, sink_logits = _tensor(k), _tensor(v), _tensor(mask), _tensor(sink_logits)
    kv_lengths, channels = _tensor(kv_lengths, torch.int64), [_tensor(x) for x in channels]
    is_on_device = all(x is None or x.device == q.device for x in (k, v, mask, sink_logits))
    operator = attention if is_on_device and all(x is None for x in (kv_lengths, *channels)) else attention_uncaptured
    layout, causal, scale, window, softcap, device, return_lse = options
    scale, softcap = _factors(scale, softcap)
    options = layout, causal, scale, _count(window), softcap, device, return_lse
    out, lse = operator(q.detach(), k, v, mask, sink_logits, kv_lengths, channels, *options)
    result: Tensor | tuple[Tensor, Tensor] = (out, lse) if return_lse else out
    return result


def _factors(scale: Any, softcap: Any) -> tuple[float | None, float | None]:
    """The compiler traces NumPy's scalars, such as `1 / np.sqrt(dim)`, as tensors. An operator wants numbers."""
    return _options.optional_number("scale", scale), _options.optional_number("softcap", softcap)


def _count(value: Any) -> Any:
    """Likewise for NumPy's integers. Any other value is left for the operator to take or refuse."""
    return value.item() if isinstance(value, (np.ndarray, np.generic)) else value


def _tensor(value: Any, dtype: torch.dtype = torch.float32) -> Tensor | None:
    """`dtype` is for a number or a list. An array keeps its type."""
    if value is None:
        return None
    if isinstance(value, (int, float, list, tuple)):
        return torch.tensor(value, dtype=torch.bool if isinstance(value, bool) else dtype, device="cpu")
    return torch.as_tensor(value).detach()


@torch.library.custom_op("longfold::merge", mutates_args=())
def merge(outs: list[Tensor], lses: list[Tensor], device: str) -> tuple[Tensor, Tensor]:
    out, lse = _attention.merge_parts(outs, lses, device)
    return out.contiguous(), lse.contiguous()


@merge.register_fake
def _merge_shapes(outs: list[Tensor], lses: list[Tensor], device: str) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), outs[0].new_empty(outs[0].shape[:-1], dtype=torch.float32)
