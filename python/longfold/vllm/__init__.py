"""The plug-in behind `vllm serve MODEL --kv-cache-dtype longfold_int4`. See docs/vllm.md.

vLLM calls `register` in each of its processes, whether or not the server asks for Longfold. So this module imports
little, and the rest is loaded only for a server that does.
"""

import functools
import sys
from typing import Any

VLLM_RELEASE = "0.36.0"
# Each value of `--kv-cache-dtype`, with the format of its keys and values.
CACHE_DTYPES = {f"longfold_{name}": name for name in ("int8", "int4", "tq4", "tq3", "tq2")}


def register() -> None:
    """Adds the cache types to vLLM.

    vLLM has no hook by which a cache type chooses its back end or takes memory. So two of its methods are wrapped,
    and both wrappers only pass the call on for a server that names none of ours.
    """
    import vllm
    from vllm.engine.arg_utils import EngineArgs

    is_tested = vllm.__version__.partition("+")[0] == VLLM_RELEASE
    untested = (
        f"Longfold's cache has been tested with vLLM {VLLM_RELEASE} only, and this is vLLM {vllm.__version__}. "
        'Run `pip install "longfold[vllm]"`, which installs that release.'
    )
    # The parser of another release may reject the name before any configuration is made.
    if not is_tested and any(argument.rpartition("=")[2] in CACHE_DTYPES for argument in sys.argv):
        raise ValueError(untested)
    create_config = EngineArgs.create_engine_config

    @functools.wraps(create_config)
    def create_engine_config(arguments: Any, *rest: Any, **options: Any) -> Any:
        create = functools.partial(create_config, arguments, *rest, **options)
        if arguments.kv_cache_dtype not in CACHE_DTYPES:
            config = create()
            if is_tested and (name := getattr(config.speculative_config, "kv_cache_dtype", None)) in CACHE_DTYPES:
                raise ValueError(f"{name} does not serve a draft model alone. Pass it as --kv-cache-dtype too.")
            return config
        if not is_tested:
            raise ValueError(untested)
        from longfold.vllm._config import configure

        return configure(arguments, create)

    EngineArgs.create_engine_config = create_engine_config
    if is_tested:
        _register_cache_dtypes()
        _share_the_budget()


def _register_cache_dtypes() -> None:
    import torch
    from vllm.config.cache import register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    class Bytes:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> Any:
            return KVQuantMode.CUSTOM

    for name in CACHE_DTYPES:
        register_kv_cache_dtype(name)(type(name, (Bytes,), {"name": name}))


def _share_the_budget() -> None:
    from vllm.v1.executor.abstract import Executor

    measure = Executor.determine_available_memory

    @functools.wraps(measure)
    def determine_available_memory(executor: Any) -> Any:
        available = measure(executor)
        if executor.vllm_config.cache_config.cache_dtype not in CACHE_DTYPES:
            return available
        from longfold.vllm._config import set_pools_aside

        return set_pools_aside(executor, available)

    Executor.determine_available_memory = determine_available_memory
