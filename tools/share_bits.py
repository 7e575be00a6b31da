"""Share a budget of bits among the keys and values of a model's layers, and print the result for `longfold eval`.

    python tools/share_bits.py book.txt --model HuggingFaceTB/SmolLM2-135M-Instruct --bits 2.1

A small change d of one layer's attention output adds E[(g . d)^2] / 2 to the KL divergence, where g is the gradient
there of the log-probability of a token drawn from the model's own prediction. Each side of each layer is put into each
format in turn, to find its d for the last queries of the text. Bits then go where they take the most off that sum.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import longfold as lf
from longfold._evaluation.settings import PAGE_TOKENS, Formats, LayerFormats
from longfold.cli.documents import python_reference, read_document
from longfold.cli.models import Checkpoint
from longfold.cli.options import DEFAULT_MODEL
from longfold.transformers._calls import cache_arguments, read_prompt
from longfold.transformers._geometry import Geometry
from longfold.transformers._rope import layer_rope

FORMATS = ("basis-tq1", "basis-tq2", "basis-tq3", "basis-tq4")  # Each has one bit more.
SIDES = ("keys", "values")
QUERIES = 1024
DRAWS = 2


@dataclass
class Layer:
    """Each tensor is [tokens, heads, dim]. Queries, outputs and gradients are those of the last tokens."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    gradients: list[torch.Tensor]  # One for each draw.
    scale: float
    rope: lf.Rope | None


def record_layers(model: PreTrainedModel, token_ids: Sequence[int]) -> list[Layer]:
    layers, outputs = [], []

    def attention(
        module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, None]:
        out, _ = sdpa_attention_forward(module, q, k, v, mask, **options)
        outputs.append(out)
        q, k, v = (x[0].detach().transpose(0, 1) for x in (q, k, v))
        rope = layer_rope(model.base_model, module.layer_idx)
        layers.append(Layer(q, k, v, out[0].detach(), [], options["scaling"], rope))
        return out, None

    cache = DynamicCache()
    model.set_attn_implementation("sdpa")
    read_prompt(model, token_ids[:-QUERIES], cache, lambda _: None)
    AttentionInterface.register("recording", attention)
    AttentionMaskInterface.register("recording", sdpa_mask)
    model.set_attn_implementation("recording")
    logits = model(torch.tensor([token_ids[-QUERIES:]]), **cache_arguments(model, cache)).logits[0]
    random = torch.Generator().manual_seed(0)
    for _ in range(DRAWS):
        drawn = torch.multinomial(logits.detach().softmax(dim=-1), 1, generator=random)[:, 0]
        loss = torch.nn.functional.cross_entropy(logits, drawn, reduction="sum")
        for layer, gradient in zip(layers, torch.autograd.grad(loss, outputs, retain_graph=True), strict=True):
            layer.gradients.append(gradient[0])
    return layers


def added_divergence(layer: Layer, token_ids: Sequence[int], side: str, name: str) -> float:
    """In nats a token, if only this side of this layer is compressed."""
    _, kv_heads, dim = layer.k.shape
    formats: dict[str, Any] = {"keys": "f16", "values": "f16", side: name}
    sequence = lf.Cache(1, kv_heads, dim, rope=layer.rope, device="cpu", **formats).sequence()
    first = len(token_ids) - QUERIES
    sequence.append(0, layer.k[:first], layer.v[:first], token_ids=token_ids[:first])
    parts = []
    for start in range(0, QUERIES, PAGE_TOKENS):
        q, new = layer.q[start : start + PAGE_TOKENS], slice(first + start, first + start + PAGE_TOKENS)
        parts.append(sequence.step(0, q, layer.k[new], layer.v[new], scale=layer.scale, token_ids=token_ids[new]))
    change = torch.cat(parts) - layer.out
    return (torch.stack(layer.gradients) * change).sum(dim=(2, 3)).square().mean().item() / 2


def measure(model: PreTrainedModel, token_ids: Sequence[int]) -> NDArray[np.float64]:
    """Added divergences, as [layers, sides, formats]."""
    layers = record_layers(model, token_ids)
    return np.array(
        [[[added_divergence(layer, token_ids, side, name) for name in FORMATS] for side in SIDES] for layer in layers]
    )


def share_bits(divergences: NDArray[np.float64], mean_bits: float) -> LayerFormats:
    gains = -np.diff(divergences, append=np.inf)
    # A bit counts for at least as much as any later one, or one unlucky query could bar the way to those.
    gains = np.maximum.accumulate(gains[..., ::-1], axis=-1)[..., ::-1]
    chosen = np.zeros(divergences.shape[:2], dtype=int)
    for _ in range(round(mean_bits * chosen.size) - chosen.size):
        chosen.flat[np.take_along_axis(gains, chosen[..., None], axis=-1).argmax()] += 1
    groups = defaultdict(list)
    for layer, (keys, values) in enumerate(chosen):
        groups[Formats(FORMATS[keys], FORMATS[values])].append(layer)
    base, *others = sorted(groups, key=lambda formats: -len(groups[formats]))
    return LayerFormats(base, tuple((formats, tuple(groups[formats])) for formats in others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, nargs="?", help="a text file (default: Python's language reference)")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[2048, 4096], help="measure at these lengths (default: %(default)s)"
    )
    parser.add_argument("--bits", type=float, nargs="+", required=True, help="the mean width of a code, from 1 to 4")
    args = parser.parse_args()
    if not all(1 <= bits <= len(FORMATS) for bits in args.bits):
        parser.error(f"--bits must be from 1 to {len(FORMATS)}")

    checkpoint = Checkpoint(args.model)
    if any(Geometry.of(checkpoint.config).windows):
        parser.error(f"{args.model} has sliding windows, which are not measured")
    text = read_document(args.file, None) if args.file else python_reference()
    token_ids = checkpoint.start_of_text() + checkpoint.encode(text)
    most = min(len(token_ids), checkpoint.context_length)
    if not all(2 * QUERIES <= tokens <= most for tokens in args.tokens):
        parser.error(f"--tokens must be at least {2 * QUERIES}, and this text and model allow at most {most}")
    model = checkpoint.load("float32")
    divergences = np.sum([measure(model, token_ids[:tokens]) for tokens in args.tokens], axis=0)
    for bits in args.bits:
        print(share_bits(divergences, bits))


if __name__ == "__main__":
    main()
