"""Times `generate` on a CUDA GPU, for a batch of long sequences and a model of Llama-3.1-8B's shape.

The weights are random. Every cache but int4 is filled with random keys and values; int4 reads its prompt in chunks.
Nothing is compiled. The defaults need 80 GB.
"""

import argparse
import gc
import itertools
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

import longfold.transformers
from longfold.transformers._calls import cache_arguments

CHUNK = 2048
NEW_TOKENS = 20
WARM_UP_TOKENS = 4


def make_model(tokens: int) -> Any:
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=tokens + NEW_TOKENS,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def filled_cache(name: str, model: Any, prompt: torch.Tensor) -> tuple[Any, int]:
    """The cache, and its bytes."""
    config, (rows, tokens) = model.config, prompt.shape
    shape = rows, config.num_key_value_heads, tokens, config.head_dim
    k, v = (torch.randn(shape, device=model.device, dtype=model.dtype) for _ in range(2))
    if name.endswith("Cache"):
        peer = DynamicCache() if name == "DynamicCache" else StaticCache(config, tokens + 1 + NEW_TOKENS)
        for layer in range(config.num_hidden_layers):
            peer.update(k, v, layer)
        return peer, sum(layer.keys.nbytes + layer.values.nbytes for layer in peer.layers)
    cache = longfold.transformers.enable(model, name)
    for first in range(0, tokens, CHUNK):
        chunk = slice(first, first + CHUNK)
        if name == "int4":
            model.base_model(prompt[:, chunk], **cache_arguments(model, cache))
        else:
            cache._batch.append([(k[:, :, chunk], v[:, :, chunk])] * config.num_hidden_layers, prompt[:, chunk])
    return cache, cache.reserved_bytes


def report(name: str, model: Any, prompt: torch.Tensor) -> None:
    clock = [time.perf_counter()]

    def note_time(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.isfinite().any():  # It also waits for the GPU.
            raise RuntimeError(f"{name} gives no finite logits")
        clock.append(time.perf_counter())
        return scores

    cache, nbytes = filled_cache(name, model, prompt[:, :-1])
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    mask = torch.ones_like(prompt)
    model.generate(
        prompt, attention_mask=mask, logits_processor=[note_time], **options, **cache_arguments(model, cache)
    )
    first, *steps = (end - start for start, end in itertools.pairwise(clock))
    rate = len(prompt) / statistics.median(steps[WARM_UP_TOKENS:])
    print(f"{name:<13} {rate:7.1f} tokens/s  {nbytes / 1e9:6.2f} GB  first token after {first:.1f} s")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=65_536)
    parser.add_argument("--caches", default="DynamicCache,StaticCache,f16,int4")
    args = parser.parse_args()
    model = make_model(args.tokens)
    prompt = torch.randint(model.config.vocab_size, (args.batch, args.tokens + 1), device=model.device)
    print(torch.cuda.get_device_name())
    for name in args.caches.split(","):
        report(name, model, prompt)
        gc.collect()
        torch.cuda.synchronize()  # Longfold's pool gives its memory back at a wait.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
