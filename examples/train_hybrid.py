"""Train a small Qwen3.5-style hybrid on Python's language reference, with and without Longfold, and compare the losses.

Both models start from the same weights and read the same batches of bytes.
"""

import argparse
import copy
import time
from pydoc_data.topics import topics

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

import longfold.transformers


def make_model() -> Qwen3_5ForCausalLM:
    config = Qwen3_5TextConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        layer_types=["linear_attention", "linear_attention", "linear_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
    )
    return Qwen3_5ForCausalLM(config)


def make_batches(steps: int, rows: int, tokens: int) -> torch.Tensor:
    """Random stretches of the text: [steps, rows, tokens]."""
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    return text[torch.randint(len(text) - tokens, (steps, rows, 1)) + torch.arange(tokens)]


def train(model: Qwen3_5ForCausalLM, batches: torch.Tensor) -> tuple[list[float], float]:
    """The loss of each step, and the seconds that a step took."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    start = time.perf_counter()
    for batch in batches:
        loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, (time.perf_counter() - start) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--tokens", type=int, default=256, help="bytes in a sequence")
    parser.add_argument("--device", default="auto", help="where Longfold's kernels run")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.tokens - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --tokens at least 2")

    torch.manual_seed(0)
    batches = make_batches(args.steps, args.batch, args.tokens)
    plain = make_model()
    enabled = copy.deepcopy(plain)
    longfold.transformers.enable(enabled, device=args.device)  # The cache that it returns is for generation only.

    theirs, their_seconds = train(plain, batches)
    ours, our_seconds = train(enabled, batches)

    print(f"{'Step':>6} {'Transformers':>13} {'Longfold':>9}")
    for step in sorted({1, *(-(-args.steps * tenth // 10) for tenth in range(1, 11))}):
        print(f"{step:6} {theirs[step - 1]:13.4f} {ours[step - 1]:9.4f}")
    print(f"The losses differ by at most {max(abs(a - b) for a, b in zip(theirs, ours, strict=True)):.1e}.")
    print(f"A step takes {their_seconds:.2f} s with Transformers' own code, and {our_seconds:.2f} s with Longfold.")


if __name__ == "__main__":
    main()
