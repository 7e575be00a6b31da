"""Times vLLM on a CUDA GPU with each kind of cache, for a model of Llama-3.1-8B's shape with random weights.

Every row has the same 24 GiB of cache, full CUDA graphs for decode, and a process of its own. A rate is of the steps in
which all the requests decode, and the first layer's attention in one of them is checked against float64. Needs
`longfold[vllm]` and 60 GB; FlashInfer compiles for some minutes the first time.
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
from vllm_check import FirstAttention, draw_weights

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
    "rms_norm_eps": 1e-5,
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
# A bound on each cache's relative error. Random values cancel in the output while their errors do not, so it is large.
MOST_ERROR = {"auto": 0.04, "fp8": 0.15, "int8": 0.04, "int4": 0.3, "tq4": 0.3, "tq3": 0.5, "tq2": 0.9}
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
    error: float


def start(row: str, folder: Path) -> Any:
    from vllm import LLM

    (folder / "config.json").write_text(json.dumps(MODEL))
    cache_dtype, attention = ROWS[row]
    engine = LLM(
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
    engine.apply_model(draw_weights)
    return engine


def serve(engine: Any, attention: FirstAttention, requests: int, tokens: int, steps: int = STEPS) -> Timing:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=requests + steps, ignore_eos=True, detokenize=False)
    for request, prompt in enumerate(
        np.random.default_rng(0).integers(0, MODEL["vocab_size"], (requests, tokens)).tolist()
    ):
        engine.add_request(f"{requests} x {tokens}: {request}", {"prompt_token_ids": prompt}, sampling)
    began, ends, finished = time.perf_counter(), [], []
    while len(ends) < steps - UNTIMED_STEPS:
        if not engine.has_unfinished_requests():
            raise RuntimeError(f"{requests} requests of {tokens:,} tokens did not decode together")
        if len(engine.step()) == requests:
            ends.append(time.perf_counter())
    step = attention.latest(requests)
    while engine.has_unfinished_requests():
        finished += [output for output in engine.step() if output.finished]
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in finished]
    (error,) = engine.apply_model(lambda model: attention.largest_error(model, step, texts))
    return Timing(ends[0] - began, requests / statistics.mean(np.diff(ends)[UNTIMED_STEPS:]), error)


def measure(row: str, folder: Path) -> str:
    attention = FirstAttention(MODEL, MOST_REQUESTS)
    engine = start(row, folder)
    cache = engine.vllm_config.cache_config
    held = cache.num_gpu_blocks * cache.block_size
    fitting = min(MOST_REQUESTS, held // (LONG + 320))
    serve(engine, attention, 1, LONG, 3 * UNTIMED_STEPS)  # To warm up.
    one, short, full = (serve(engine, attention, *x) for x in [(1, LONG), (MOST_REQUESTS, SHORT), (fitting, LONG)])
    error = max(one.error, short.error, full.error)
    if error > MOST_ERROR[ROWS[row][0].removeprefix("longfold_")]:
        raise RuntimeError(f"the attention of {row} is wrong: its relative error is {error:.2f}")
    rates = f"{one.rate:.1f} | {one.first_token:.2f} s | {full.rate:,.0f}, for {fitting} | {short.rate:,.0f}"
    return f"{held:,} | {rates} | {error:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=[row for row in ROWS if "_" not in row or "int4" in row]
    )
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)  # Makes this the process of one row.
    arguments = parser.parse_args()
    if arguments.into:
        arguments.into.write_text(measure(arguments.rows[0], arguments.into.parent))
        return

    print("Rates are in tokens a second.\n")
    print(f"| Cache | Tokens held | One request | First token | Cache full | {MOST_REQUESTS} requests of 1k | Error |")
    print("|---|---:|---:|---:|---:|---:|---:|", flush=True)
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            cells = Path(folder) / "cells"
            command = [sys.executable, __file__, "--rows", row, "--into", str(cells)]
            subprocess.run(command, env=os.environ | VARIABLES, stdout=sys.stderr, check=False)
            print(f"| {row} | {cells.read_text() if cells.exists() else 'failed: see its log | | | | |'} |", flush=True)


if __name__ == "__main__":
    main()
