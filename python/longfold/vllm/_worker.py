"""vLLM's worker, with an exact pool. It alone sees which requests have finished, and which only sit out a step."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm.utils.gpu_sync_debug import with_gpu_sync_check
from vllm.v1.worker import gpu_worker

from longfold._formats import PAGE_TOKENS
from longfold._paged import PagedKernels
from longfold.vllm._backend import Attention, Memory, check_built_layer, kernels_for, offer_to_platform
from longfold.vllm._config import logger
from longfold.vllm._pool import ExactPool, PoolPlan, SlotTables, Workspace
from longfold.vllm._slots import NEWEST_TOKENS, ExactSlots, Reach

# CUDA decodes the history of the prompts of a step into the workspace. It has room for one request, or for this many
# tokens if that is more.
_LEAST_PREFILL_TOKENS = 32_768


class _Group(NamedTuple):
    """Those of vLLM's layers that share a block table."""

    number: int  # Among all of vLLM's groups.
    block_pages: int
    slots: ExactSlots
    tables: SlotTables

    def pages(self, blocks: Iterable[int]) -> list[int]:
        return [block * self.block_pages + page for block in blocks for page in range(self.block_pages)]

    def prepare(self, step: Any) -> None:
        """Brings the tables up to date for a `SchedulerOutput`."""
        slots, counts, running = self.slots, step.num_scheduled_tokens, step.scheduled_cached_reqs
        for request in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            slots.finish(request)
        slots.forget(self.pages(copy.dst_block_id for copy in step.kv_cache_block_copies or ()))
        for request, begin, blocks in zip(
            running.req_ids, running.num_computed_tokens, running.new_block_ids, strict=True
        ):
            if blocks is not None:
                slots.extend(request, self.pages(blocks[self.number]))
            slots.write(request, begin, begin + counts[request])
        for new in step.scheduled_new_reqs:
            slots.start(new.req_id, self.pages(new.block_ids[self.number]))
            slots.write(new.req_id, new.num_computed_tokens, new.num_computed_tokens + counts[new.req_id])
        self.tables.apply(slots.end_step())


class Worker(gpu_worker.Worker):
    _requests = 0
    _groups: tuple[_Group, ...] = ()
    _is_serving = False

    def init_device(self) -> None:
        offer_to_platform()
        super().init_device()

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            check_built_layer(layer)

    def plan_exact_pool(self) -> PoolPlan:
        config, scheduler = self.vllm_config, self.scheduler_config
        length = self.model_config.max_model_len
        unit_bytes = workspace_bytes = 0
        for layer in self._layers().values():
            kernels = _kernels_of(layer)
            unit_bytes = max(unit_bytes, layer.num_kv_heads * kernels.exact_head_bytes)
            size = kernels.workspace_bytes(
                heads=layer.num_heads,
                rows=scheduler.max_num_seqs,
                row_pages=(length + 2 * self.cache_config.block_size) // PAGE_TOKENS + 1,  # vLLM pads its tables.
                queries=scheduler.max_num_batched_tokens,
                prefill_tokens=max(length, _LEAST_PREFILL_TOKENS),
            )
            workspace_bytes = max(workspace_bytes, size)
        # The scheduler takes the drafts of all steps in flight as accepted.
        doubtful = config.uniform_decode_query_len * (config.max_concurrent_batches + 1)
        reach = Reach(max(NEWEST_TOKENS, doubtful), config.num_lookahead_tokens)
        return PoolPlan(len(self._owners()), unit_bytes, workspace_bytes, scheduler.max_num_batched_tokens, reach)

    def size_exact_pool(self, requests: int) -> None:
        self._requests = requests

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        layers, owners, plan = self._layers(), self._owners(), self.plan_exact_pool()
        with self._maybe_get_memory_pool_context(tag="kv_cache"):  # A server that sleeps gives this memory back.
            pool = ExactPool(plan, self._requests, self.device)
            workspace = Workspace(plan.workspace_bytes, self.device)
        super().initialize_from_config(kv_cache_config)  # Afterwards, since it looks at how much memory is free.
        for number, group in enumerate(self.model_runner.kv_cache_config.kv_cache_groups):
            names = [name for name in group.layer_names if name in layers]
            if not names:
                continue
            tables = SlotTables(pool, len(layers[names[0]].kv_cache), self.device)
            block_pages = group.block_size // PAGE_TOKENS
            self._groups += (_Group(number, block_pages, ExactSlots(pool.slots, plan.reach, block_pages), tables),)
            for name in names:
                layer, kernels = layers[name], _kernels_of(layers[name])
                pages = layer.kv_cache.flatten(2)[..., : kernels.head_bytes]  # From [pages, heads, 64, bytes].
                owner = owners.index(layer.kv_sharing_target_layer_name or name)
                exact_pages = pool.view(owner, layer.num_kv_heads, kernels.exact_head_bytes)
                layer.impl.memory = Memory(kernels, pages, exact_pages, tables, workspace, list(layers).index(name))
                if kernels.kernel(heads=layer.num_heads, queries=1, dtype=layer.dtype) == "general":
                    logger.warning_once(
                        "Longfold has only its slow kernel for %s with heads of %d in %s. See its docs/cuda.md.",
                        *(layer.kv_cache_dtype, layer.head_size, layer.dtype),
                    )

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        for group in self._groups:
            group.tables.clear(group.block_pages)
        self._is_serving = True
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._is_serving:  # The steps of the warm-up heed no limit on requests.
            _prepare(self._groups, scheduler_output)
        return super().execute_model(scheduler_output)

    def shutdown(self) -> None:
        for layer in self._layers().values():  # They may outlive the worker.
            layer.impl.memory = None
        self._groups = ()
        super().shutdown()

    def _layers(self) -> dict[str, Any]:
        layers = self.vllm_config.compilation_config.static_forward_context
        return {name: layer for name, layer in layers.items() if isinstance(getattr(layer, "impl", None), Attention)}

    def _owners(self) -> list[str]:
        """The layers that store tokens. The others read the cache of one of these."""
        return [name for name, layer in self._layers().items() if layer.kv_sharing_target_layer_name is None]


@with_gpu_sync_check  # type: ignore[untyped-decorator]  # VLLM_GPU_SYNC_CHECK then covers this part of a step too.
def _prepare(groups: Iterable[_Group], step: Any) -> None:
    for group in groups:
        group.prepare(step)


def _kernels_of(layer: Any) -> PagedKernels:
    return kernels_for(layer.kv_cache_dtype, layer.num_kv_heads, layer.head_size, layer.head_size_v, layer.dtype)
