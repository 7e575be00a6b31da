"""Checks the attention of a Llama that vLLM is serving, in the very steps that are timed.

The first layer's queries, keys and values depend on the tokens alone, so its attention can be worked out again in
float64 from the weights. Its output is copied aside in every step, within the CUDA graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import rms_norm

WEIGHT_SPREAD = 0.02  # As at the start of training. With 4,096 channels, scores then have a spread of 1.6.


def draw_weights(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that attention is uniform, and that an fp8 cache holds only zeros."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.fill_(1)
        elif weight.dim() == 2:
            weight.data.normal_(0, WEIGHT_SPREAD)


@dataclass(frozen=True)
class Step:
    """The rows of a step in which every request decodes, in vLLM's order."""

    positions: torch.Tensor
    outputs: torch.Tensor


class FirstAttention:
    """Make it before the engine, which captures its graphs as it starts."""

    def __init__(self, config: dict[str, Any], most_rows: int) -> None:
        self._config = config
        self._positions = torch.zeros(most_rows, dtype=torch.int64, device="cuda")
        self._outputs = torch.zeros(most_rows, config["hidden_size"], dtype=torch.bfloat16, device="cuda")
        torch.nn.modules.module.register_module_forward_hook(self._copy_aside, with_kwargs=True)

    def latest(self, rows: int) -> Step:
        torch.accelerator.synchronize()
        return Step(self._positions[:rows].clone(), self._outputs[:rows].clone())

    def largest_error(self, model: torch.nn.Module, step: Step, texts: list[list[int]]) -> float:
        """Each request is compared with the row that fits it best. That of another request is off by more than 1."""
        weights = dict(model.named_parameters())
        errors = []
        for text in texts:
            exact = self._attend(weights, torch.tensor(text, device=step.positions.device), step.positions)
            errors.append(((step.outputs - exact).norm(dim=1) / exact.norm(dim=1)).min())
        return float(torch.stack(errors).max().nan_to_num(torch.inf))

    def _copy_aside(self, module: Any, _: object, keywords: dict[str, Any], output: Any) -> None:
        """vLLM runs Transformers' own Llama, with all of a step's tokens in one row of a batch."""
        if type(module).__name__ == "LlamaAttention" and module.layer_idx == 0:
            for aside, batch in ((self._positions, keywords["position_ids"]), (self._outputs, output[0])):
                rows = min(len(aside), batch.shape[1])
                aside[:rows] = batch[0, :rows]

    def _attend(self, weights: dict[str, torch.nn.Parameter], text: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        """The layer's output at each of the positions `at`."""
        heads, kv_heads = self._config["num_attention_heads"], self._config["num_key_value_heads"]
        dim = self._config["hidden_size"] // heads
        inward, outward = (weights[f"model.layers.0.self_attn.{x}_proj.weight"].data.double() for x in ("qkv", "o"))
        to_q, to_k, to_v = inward.split([heads * dim, kv_heads * dim, kv_heads * dim])
        x = weights["model.embed_tokens.weight"].data[text].double()
        x = rms_norm(x, x.shape[1:], eps=self._config["rms_norm_eps"])
        positions = torch.arange(len(text), device=text.device)
        q = self._turned((x[at] @ to_q.T).view(-1, heads, dim), at).unflatten(1, (kv_heads, -1))
        k = self._turned((x @ to_k.T).view(-1, kv_heads, dim), positions)
        v = (x @ to_v.T).view(-1, kv_heads, dim)
        scores = torch.einsum("rhgd,thd->hgrt", q, k).masked_fill(positions > at[:, None], -torch.inf) * dim**-0.5
        return torch.einsum("hgrt,thd->rhgd", scores.softmax(dim=-1), v).flatten(1) @ outward.T

    def _turned(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        pairs = torch.complex(*x.chunk(2, dim=-1))
        exponents = torch.arange(pairs.shape[-1], dtype=torch.float64, device=x.device) / pairs.shape[-1]
        pairs = pairs * torch.exp(1j * positions[:, None, None] / self._config["rope_theta"] ** exponents)
        return torch.cat([pairs.real, pairs.imag], dim=-1)
