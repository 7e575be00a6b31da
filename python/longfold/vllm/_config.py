"""What a server that asks for Longfold changes in vLLM's configuration, and what it refuses."""

from collections.abc import Callable, Iterator
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from longfold._formats import PAGE_TOKENS
from longfold._sizes import format_bytes

logger = init_logger("vllm.longfold")

OTHER_CACHE = "Use --kv-cache-dtype auto or fp8 for this model"
_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": "longfold.vllm._worker.Worker",
    "vllm.v1.worker.cpu_worker.CPUWorker": "longfold.vllm._cpu_worker.Worker",
}


def refusal(cache_dtype: str, fault: str, remedy: str) -> ValueError:
    return ValueError(f"--kv-cache-dtype {cache_dtype} does not serve {fault}. {remedy}.")


def configure(arguments: Any, create: Callable[[], Any]) -> Any:
    """`create` makes vLLM's configuration from the user's `arguments`, and fills in their defaults."""
    names_requests = arguments.max_num_seqs is not None
    for fault in _faults_of_arguments(arguments):
        raise refusal(arguments.kv_cache_dtype, *fault)
    config = create()
    for fault in _faults_of_config(config):
        raise refusal(arguments.kv_cache_dtype, *fault)
    parallel, scheduler = config.parallel_config, config.scheduler_config
    parallel.worker_cls = _WORKERS[parallel.worker_cls]
    # Under an external launcher each rank has a scheduler of its own, and all must admit the same requests.
    if names_requests or parallel.distributed_executor_backend == "external_launcher":
        scheduler.max_num_active_seqs = scheduler.max_num_active_seqs or scheduler.max_num_seqs
    return config


def _faults_of_arguments(arguments: Any) -> Iterator[tuple[str, str]]:
    for flag, size in (("--block-size", arguments.block_size), ("--prefix-match-unit", arguments.prefix_match_unit)):
        if size is not None and size % PAGE_TOKENS != 0:
            yield f"{flag} {size}", f"Leave the flag out, or give a multiple of {PAGE_TOKENS}"
    if arguments.kv_transfer_config is not None or arguments.kv_offloading_size is not None:
        yield (
            "a KV connector, which would move blocks without their exact tokens",
            "Leave out --kv-transfer-config and --kv-offloading-size",
        )
    if arguments.attention_backend is not None or arguments.attention_config.backend is not None:
        yield "another attention back end", "Leave out --attention-backend"
    if arguments.decode_context_parallel_size > 1 or arguments.prefill_context_parallel_size > 1:
        yield "context parallelism", "Use --tensor-parallel-size or --pipeline-parallel-size"
    if arguments.kv_sharing_fast_prefill:
        yield "prompts that skip layers", "Leave out --kv-sharing-fast-prefill"
    if envs.VLLM_BATCH_INVARIANT:
        yield "batch invariance", "Unset VLLM_BATCH_INVARIANT"


def _faults_of_config(config: Any) -> Iterator[tuple[str, str]]:
    parallel, drafts = config.parallel_config, config.speculative_config
    if config.device_config.device_type not in ("cuda", "cpu"):
        yield f"the device {config.device_config.device_type}", "Use an NVIDIA GPU or the CPU"
    if parallel.worker_cls not in _WORKERS:
        yield f"the worker {parallel.worker_cls}", "Use --worker-extension-cls in place of --worker-cls"
    if parallel.use_ubatching:
        yield "microbatches that overlap", "Leave out --enable-dbo and --ubatch-size"
    if parallel.enable_elastic_ep:
        yield "elastic expert parallelism", "Leave out --enable-elastic-ep"
    if config.model_config.use_mla:
        yield "latent attention (MLA)", OTHER_CACHE
    # The layers of these models look causal. Only a step's metadata says which tokens see later ones.
    if config.diffusion_config is not None or "PrefixLM" in str(config.scheduler_config.scheduler_cls):
        yield "attention that is not causal", OTHER_CACHE
    if drafts is not None and (drafts.parallel_drafting or config.num_reprefillable_tokens > 0):
        yield f"drafts by this kind of {drafts.method} model", "Use the method ngram"


def set_pools_aside(executor: Any, available: list[int]) -> list[int]:
    """Settles how many requests may run at once, and returns the bytes that each worker has left for vLLM's blocks."""
    scheduler, cache_dtype = executor.vllm_config.scheduler_config, executor.vllm_config.cache_config.cache_dtype
    plans = executor.collective_rpc("plan_exact_pool")
    if not any(plan.layers for plan in plans):
        raise refusal(cache_dtype, "any attention layer of this model", "Use --kv-cache-dtype auto")
    workers = list(zip(plans, available, strict=True))
    requests = scheduler.max_num_active_seqs or min(
        plan.requests_within(budget, scheduler.max_num_seqs) for plan, budget in workers
    )
    taken = [plan.pool_bytes(requests) + plan.workspace_bytes for plan in plans]
    for size, budget in zip(taken, available, strict=True):
        if size >= budget:
            raise ValueError(
                f"Longfold's exact pool and workspace take {format_bytes(size)} for {requests} running requests, but "
                f"the whole cache has {format_bytes(budget)}. Lower --max-num-seqs or --max-model-len, or give the "
                "cache more memory."
            )
    logger.info(
        "Longfold's exact pool and workspace take %s of the cache's %s. Up to %d requests run at once; "
        "--max-num-seqs sets that number.",
        format_bytes(taken[0]),
        format_bytes(available[0]),
        requests,
    )
    scheduler.max_num_active_seqs = requests
    executor.collective_rpc("size_exact_pool", args=(requests,))
    return [budget - size for size, budget in zip(taken, available, strict=True)]
