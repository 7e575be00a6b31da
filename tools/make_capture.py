"""Record the queries, keys and values that a real model's attention receives.

    python tools/make_capture.py

The result, tests/data/smollm2_qkv.npz, lets tests and the demo measure formats on real activations with
NumPy alone. Its arrays, all taken after RoPE and rounded to f16:

    q       [layers, 64, heads, dim]          the queries of the last 64 tokens
    k, v    [layers, tokens, kv_heads, dim]
    layers  [layers]                          which of the model's layers these are
    model   the model's name
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 10, 20, 29)
TOKENS = 1152  # 18 pages: the most that keeps four layers under 4 MB.
QUERIES = 64
OUTPUT = Path(__file__).resolve().parent.parent / "tests" / "data" / "smollm2_qkv.npz"


def record_attention_inputs() -> dict[int, list[torch.Tensor]]:
    """Return each layer's q, k and v as [tokens, heads, dim]."""
    recorded: dict[int, list[torch.Tensor]] = {}

    def attention(
        module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        recorded[module.layer_idx] = [x[0].transpose(0, 1) for x in (q, k, v)]
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    AttentionInterface.register("recording", attention)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="recording")
    token_ids = AutoTokenizer.from_pretrained(MODEL)(topics["compound"], return_tensors="pt", verbose=False).input_ids
    with torch.inference_mode():
        model(token_ids[:, :TOKENS], use_cache=False)
    return recorded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=OUTPUT)
    output = parser.parse_args().output

    recorded = record_attention_inputs()
    q, k, v = (torch.stack([recorded[layer][i] for layer in LAYERS]).half().numpy() for i in range(3))
    np.savez_compressed(output, q=q[:, -QUERIES:], k=k, v=v, layers=np.array(LAYERS), model=np.array(MODEL))
    print(f"Wrote {output}: {output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
