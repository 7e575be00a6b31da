"""Times `generate` on a CUDA GPU, for a batch of long sequences and a model of Llama-3.1-8B's shape.

The weights are random. Every cache but int4 is filled with random keys and values; int4 reads its prompt in chunks.
A rate is of a whole call of `generate`, so it includes the capture of a graph. The defaults need 80 GB.
"""

import argparse
import gc
import time
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

import longfold.transformers
from longfold.transformers._calls import cache_arguments

CHUNK = 2048
NEW_TOKENS = 256
WARM_UP_TOKENS = 4
MOST_SECONDS = 9
ROOM = 2 * (WARM_UP_TOKENS + NEW_TOKENS) + 1


def make_model(tokens: int) -> Any:
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=tokens + ROOM,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def filled_cache(name: str, model: Any, prompt: torch.Tensor) -> Any:
    config, (rows, tokens) = model.config, prompt.shape
    shape = rows, config.num_key_value_heads, tokens, config.head_dim
    k, v = (torch.randn(shape, device=model.device, dtype=model.dtype) for _ in range(2))
    if name.endswith("Cache"):
        peer = DynamicCache() if name == "DynamicCache" else StaticCache(config, tokens + ROOM)
        for layer in range(config.num_hidden_layers):
            peer.update(k, v, layer)
        return peer
    cache = longfold.transformers.enable(model, name)
    for first in range(0, tokens, CHUNK):
        chunk = slice(first, first + CHUNK)
        if name == "int4":
            model.base_model(prompt[:, chunk], **cache_arguments(model, cache))
        else:
            cache._batch.append([(k[:, :, chunk], v[:, :, chunk])] * config.num_hidden_layers, prompt[:, chunk])
    return cache


def bytes_of(cache: Any) -> int:
    if isinstance(cache, longfold.transformers.CompressedCache):
        return cache.reserved_bytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def report(name: str, model: Any, cache: Any, prompt: torch.Tensor, compiles: bool = False) -> torch.Tensor:
    """Returns the prompt with all that was generated."""
    sizes: list[int] = []

    def look(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.isfinite().all():
            raise RuntimeError(f"{name} gives logits that are not finite")
        if not sizes:
            sizes.append(bytes_of(cache))
        return scores

    def generate(text: torch.Tensor, **limits: Any) -> Any:
        sizes.clear()
        options = {"do_sample": False, "eos_token_id": None, "disable_compile": not compiles, **limits}
        options |= {"attention_mask": torch.ones_like(text), "logits_processor": [look]}
        return model.generate(text, **options, **cache_arguments(model, cache))

    prompt = generate(prompt, max_new_tokens=WARM_UP_TOKENS)
    torch.cuda.synchronize()
    start = time.perf_counter()
    text: torch.Tensor = generate(prompt, max_new_tokens=NEW_TOKENS, max_time=MOST_SECONDS)
    torch.cuda.synchronize()
    rate = (text.numel() - prompt.numel()) / (time.perf_counter() - start)
    print(f"{name:<22} {rate:7.1f} tokens/s  {sizes[0] / 1e9:6.2f} GB", flush=True)
    return text


def report_variants(name: str, model: Any, prompt: torch.Tensor) -> None:
    cache = filled_cache(name, model, prompt[:, :-1])
    text = report(name, model, cache, prompt)
    if not name.endswith("Cache") and not name.startswith("basis-"):
        cache._batch.recipe = replace(cache._batch.recipe, cuda_graphs=True)  # So the prompt is read only once.
        report(f"{name}, cuda_graphs", model, cache, text)
    elif name == "StaticCache":
        report(f"{name}, compiled", model, cache, text, compiles=True)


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
        report_variants(name, model, prompt)
        gc.collect()
        torch.cuda.synchronize()  # Longfold's pool gives its memory back at a wait.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
