"""vLLM's attention back end, on the paged operations."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from vllm.model_executor.layers import attention as vllm_layers
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.attention.backends.registry import register_backend
from vllm.v1.kv_cache_interface import KVCacheLayout, KVQuantMode

from longfold._formats import PAGE_TOKENS
from longfold._paged import PagedBatch, PagedKernels
from longfold.vllm import CACHE_DTYPES
from longfold.vllm._config import OTHER_CACHE, refusal
from longfold.vllm._pool import SlotTables, Workspace

_NAME = "LONGFOLD"


def kernels_for(cache_dtype: str, kv_heads: int, head_dim: int, value_dim: int, dtype: torch.dtype) -> PagedKernels:
    """On the device of this worker."""
    device = "cpu" if current_platform.is_cpu() else f"cuda:{torch.cuda.current_device()}"
    name = CACHE_DTYPES[cache_dtype]
    return PagedKernels(kv_heads, head_dim, value_dim=value_dim, keys=name, values=name, dtype=dtype, device=device)


@dataclass(eq=False)
class Metadata:
    """vLLM's own tables, which stay at their addresses, as a CUDA graph needs."""

    block_table: torch.Tensor
    lengths: torch.Tensor
    query_starts: torch.Tensor
    max_queries: int


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS  # A launch depends only on shapes.
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        step, rows = common_attn_metadata, common_attn_metadata.num_reqs
        return Metadata(
            step.block_table_tensor[:rows], step.seq_lens[:rows], step.query_start_loc[: rows + 1], step.max_query_len
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Nothing is derived from the tables, and vLLM updates those."""


class Memory(NamedTuple):
    """What the worker gives a layer, once vLLM has made its blocks."""

    kernels: PagedKernels
    pages: torch.Tensor
    exact_pages: torch.Tensor
    tables: SlotTables
    workspace: Workspace
    order: int  # Of the layer, in a pass through the model.


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        if alibi_slopes is not None or others:
            raise refusal(kv_cache_dtype, f"attention with {', '.join(others) or 'ALiBi'}", OTHER_CACHE)
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.kv_cache_dtype, self.scale, self.sinks = kv_cache_dtype, scale, sinks
        self.window, self.softcap = sliding_window, logits_soft_cap or None
        self.memory: Memory | None = None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> torch.Tensor:
        """`query` and `output` are [tokens, heads, dim], and may have rows of padding after the batch's."""
        step = attn_metadata
        if step is None or self.memory is None:  # vLLM is measuring its memory.
            return output.zero_()
        kernels, pages, exact_pages, tables, workspace, order = self.memory
        stores = layer.kv_sharing_target_layer_name is None
        slots = tables.with_passing if stores and step.max_queries >= PAGE_TOKENS else tables.lasting
        batch = PagedBatch(pages, step.block_table, step.lengths, step.query_starts, exact_pages, slots)
        if stores:
            kernels.store(batch, key, value)
        # Layers share a `Metadata` only if their heads and pools have the same shapes.
        call = (step, id(slots), self.window, layer.is_draft_layer, query.shape, query.stride())
        kernels.attend(
            batch,
            query,
            output,
            workspace.bytes,
            scale=self.scale,
            softcap=self.softcap,
            window=self.window,
            sink_logits=self.sinks,
            max_queries=step.max_queries,
            reuse_plan=workspace.follows(order, call),
        )
        if stores:
            kernels.encode(batch)
        return output


class Backend(AttentionBackend):
    """vLLM asks a class for the size of a page, so each cache type has its own subclass."""

    cache_dtype: ClassVar[str]

    @staticmethod
    def get_name() -> str:
        return _NAME

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_TOKENS]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)  # The 64 tokens of a head are then one run of bytes.

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:  # A layer that keeps vLLM's own cache.
            return spec
        kernels = kernels_for(cls.cache_dtype, spec.num_kv_heads, spec.head_size, spec.head_size_v, torch.float16)
        return replace(spec, state_content_bytes=-(-kernels.head_bytes // PAGE_TOKENS))


for _cache_dtype in CACHE_DTYPES:
    globals()[_cache_dtype] = type(_cache_dtype, (Backend,), {"cache_dtype": _cache_dtype, "__module__": __name__})


@functools.cache
def offer_to_platform() -> None:
    """A platform chooses among vLLM's own back ends only. This makes it choose ours for a layer with our cache type."""
    register_backend(_NAME, f"{__name__}.{Backend.__name__}")
    choose = current_platform.get_attn_backend_cls

    def get_attn_backend_cls(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> Any:
        cache_dtype = attn_selector_config.kv_cache_dtype
        if cache_dtype not in CACHE_DTYPES:
            return choose(selected_backend, attn_selector_config, num_heads)
        for fault in _faults_of_layer(attn_selector_config):
            raise refusal(cache_dtype, *fault)
        return f"{__name__}.{cache_dtype}"

    current_platform.get_attn_backend_cls = get_attn_backend_cls


def _faults_of_layer(layer: Any) -> Iterator[tuple[str, str]]:
    if layer.attn_type != AttentionType.DECODER or layer.use_non_causal:
        yield "attention that is not causal", OTHER_CACHE
    if layer.use_mm_prefix:
        yield "pictures whose tokens see each other", "Pass --language-model-only, or use --kv-cache-dtype auto or fp8"
    if layer.use_mla or layer.use_sparse or layer.use_rswa:
        yield "latent, sparse or reference-window attention", OTHER_CACHE
    if layer.head_size % 8 != 0:
        yield f"heads of {layer.head_size}, which is no multiple of 8", OTHER_CACHE


def check_built_layer(layer: Any) -> None:
    """A model may pass over the platform's choice of a back end, or wrap ours to change the mask or the tables."""
    if not isinstance(layer, vllm_layers.Attention) or layer.attn_type != AttentionType.DECODER:
        return
    is_chunked = isinstance(layer, vllm_layers.ChunkedLocalAttention)  # It only cuts rows apart, between pages.
    if layer.kv_cache_dtype in CACHE_DTYPES and layer.attn_backend.get_builder_cls() is not Builder and not is_chunked:
        fault = f"{layer.layer_name}, which has a mask or kernels of its own ({layer.attn_backend.__name__})"
        raise refusal(layer.kv_cache_dtype, fault, OTHER_CACHE)
