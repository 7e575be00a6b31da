"""Times vLLM on a CUDA GPU with each kind of cache, for a model of Llama-3.1-8B's shape with random weights.

Every row has the same 24 GiB of cache, full CUDA graphs for decode, and a process of its own. A rate is of the steps in
which all the requests decode. Needs `longfold[vllm]` and 60 GB; FlashInfer compiles for some minutes the first time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LONG, SHORT, MOST_REQUESTS = 32_768, 1024, 32
STEPS, UNTIMED_STEPS = 120, 10
CACHE_BYTES = 24 << 30
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 5e5,
    "dtype": "bfloat16",
}
_WITHOUT_XQA = {"backend": "FLASHINFER", "use_trtllm_attention": False}
# Each row's cache type and attention options.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "bf16": ("auto", {"flash_attn_version": 3}),
    "fp8-flash3": ("fp8", {"flash_attn_version": 3}),
    "fp8-flash4": ("fp8", {"flash_attn_version": 4}),
    "fp8-flashinfer": ("fp8", _WITHOUT_XQA | {"disable_flashinfer_q_quantization": True}),
    "fp8-flashinfer-q8": ("fp8", _WITHOUT_XQA),  # Queries in fp8 too, which selects other kernels.
    "fp8-xqa": ("fp8", {"backend": "FLASHINFER"}),
    **{f"longfold_{name}": (f"longfold_{name}", {}) for name in ("int4", "int8", "tq4", "tq3", "tq2")},
}
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Or vLLM asks NVIDIA's server for some, and without an answer leaves XQA out.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


class Timing(NamedTuple):
    first_token: float  # Seconds until every request had one.
    rate: float  # Tokens a second.


def start(row: str, folder: Path) -> Any:
    from vllm import LLM

    (folder / "config.json").write_text(json.dumps(MODEL))
    cache_dtype, attention = ROWS[row]
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        kv_cache_dtype=cache_dtype,
        attention_config=attention,
        block_size=64,
        kv_cache_memory_bytes=CACHE_BYTES,
        gpu_memory_utilization=0.1,  # It is only checked to be free.
        max_model_len=LONG + 256,
        max_num_batched_tokens=LONG + 256,
        max_num_seqs=MOST_REQUESTS,
        enable_prefix_caching=False,
        enable_flashinfer_autotune=False,  # This model calls none of the kernels that it tunes.
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    ).llm_engine


def serve(engine: Any, requests: int, tokens: int, steps: int = STEPS) -> Timing:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=requests + steps, ignore_eos=True, detokenize=False)
    for request, prompt in enumerate(
        np.random.default_rng(0).integers(0, MODEL["vocab_size"], (requests, tokens)).tolist()
    ):
        engine.add_request(f"{requests} x {tokens}: {request}", {"prompt_token_ids": prompt}, sampling)
    began, ends = time.perf_counter(), []
    while engine.has_unfinished_requests():
        if len(engine.step()) == requests:
            ends.append(time.perf_counter())
    step = statistics.mean(np.diff(ends)[UNTIMED_STEPS:-UNTIMED_STEPS])
    return Timing(ends[0] - began, requests / step)


def measure(engine: Any) -> str:
    cache = engine.vllm_config.cache_config
    held = cache.num_gpu_blocks * cache.block_size
    fitting = min(MOST_REQUESTS, held // (LONG + 320))
    serve(engine, 1, LONG, 3 * UNTIMED_STEPS)  # To warm up.
    one, short, full = serve(engine, 1, LONG), serve(engine, MOST_REQUESTS, SHORT), serve(engine, fitting, LONG)
    return f"{held:,} | {one.rate:.1f} | {one.first_token:.2f} s | {full.rate:,.0f}, for {fitting} | {short.rate:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=[row for row in ROWS if "_" not in row or "int4" in row]
    )
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)  # Makes this the process of one row.
    arguments = parser.parse_args()
    if arguments.into:
        engine = start(arguments.rows[0], arguments.into.parent)
        arguments.into.write_text(measure(engine))
        return

    print("Rates are in tokens a second.\n")
    print(f"| Cache | Tokens held | One request | First token | Cache full | {MOST_REQUESTS} requests of 1k |")
    print("|---|---:|---:|---:|---:|---:|", flush=True)
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            cells = Path(folder) / "cells"
            command = [sys.executable, __file__, "--rows", row, "--into", str(cells)]
            subprocess.run(command, env=os.environ | VARIABLES, stdout=sys.stderr, check=False)
            print(f"| {row} | {cells.read_text() if cells.exists() else 'failed: see its log | | | |'} |", flush=True)


if __name__ == "__main__":
    main()
