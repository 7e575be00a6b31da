"""Times `generate` on a CUDA GPU, for a model of Llama-3.1-8B's shape with random weights.

Every cache is filled with the same random keys and values, and every row of the table is made to generate the same
text. So the logits of the timed steps can be compared with those of a run without graphs or compilation. A rate is of
a whole call of `generate`, with its capture of a graph. 4 x 65536 needs 80 GB, and a static row a minute to compile.
"""

import argparse
import gc
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

import longfold.transformers
from longfold.transformers._calls import cache_arguments

CHUNK = 4096
WARM_UP_TOKENS = 8
CHECKED_TOKENS = 24  # Of a run that is made only to be compared with.
MOST_ERROR = 2e-2  # Of any step's logits, between runs over the same format.


@dataclass(frozen=True)
class Row:
    cache: str  # One of Longfold's formats, "dynamic" or "static".
    options: dict[str, Any] = field(default_factory=dict)  # Of `enable`.
    attention: str = "sdpa"
    backend: SDPBackend | None = None

    @property
    def is_peer(self) -> bool:
        return self.cache in ("dynamic", "static")

    @property
    def is_eager(self) -> bool:
        return self.cache == "dynamic" or self.options.get("cuda_graphs") is False

    @property
    def format(self) -> str:
        return "f16" if self.is_peer else self.cache


ROWS = {
    "int4": Row("int4"),
    "f16": Row("f16"),
    "int4-eager": Row("int4", {"cuda_graphs": False}),
    "f16-eager": Row("f16", {"cuda_graphs": False}),
    "dynamic": Row("dynamic"),
    "dynamic-flash": Row("dynamic", backend=SDPBackend.FLASH_ATTENTION),
    "static": Row("static"),
    "static-flex": Row("static", attention="flex_attention"),
}


@dataclass(frozen=True)
class Result:
    rate: float
    nbytes: int
    logits: torch.Tensor  # [steps, rows, vocabulary]


def make_model(device: str, is_toy: bool) -> Any:
    hidden, layers, vocabulary = (512, 2, 1000) if is_toy else (4096, 32, 128_256)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=hidden // 512,
        max_position_embeddings=1 << 20,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


class Workload:
    def __init__(self, model: Any, rows: int, tokens: int, new_tokens: int) -> None:
        self.model, self.tokens = model, tokens
        shape = rows, model.config.num_key_value_heads, tokens, model.config.head_dim
        self.k, self.v = (torch.randn(shape, device=model.device, dtype=model.dtype) for _ in range(2))
        length = tokens + 1 + WARM_UP_TOKENS + new_tokens
        self.text = torch.randint(model.config.vocab_size, (rows, length), device=model.device)

    def filled_cache(self, row: Row) -> Any:
        config = self.model.config
        if row.is_peer:
            longfold.transformers.disable(self.model)  # Its wrappers would break up the compiled graph.
            room = -(-self.text.shape[1] // 128) * 128
            peer = DynamicCache() if row.cache == "dynamic" else StaticCache(config, room)
            for layer in range(config.num_hidden_layers):
                peer.update(self.k, self.v, layer)
            return peer
        cache = longfold.transformers.enable(self.model, row.cache, **row.options)
        pieces = (
            self.k.split(CHUNK, dim=2),
            self.v.split(CHUNK, dim=2),
            self.text[:, : self.tokens].split(CHUNK, dim=1),
        )
        for k, v, token_ids in zip(*pieces, strict=True):
            cache._batch.append([(k, v)] * config.num_hidden_layers, token_ids)
        return cache

    def generate(self, cache: Any, prompt_tokens: int, **limits: Any) -> tuple[torch.Tensor, ...]:
        def follow_the_text(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.scatter(1, self.text[:, so_far.shape[1], None], torch.inf)

        prompt = self.text[:, :prompt_tokens]
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        logits: tuple[torch.Tensor, ...] = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            logits_processor=[follow_the_text],
            **options | limits | cache_arguments(self.model, cache),
        ).logits
        wait()
        return logits

    def run(self, row: Row, **limits: Any) -> Result:
        gc.collect()
        wait()
        torch.cuda.empty_cache()
        self.model.set_attn_implementation(row.attention)
        cache = self.filled_cache(row)
        with sdpa_kernel(row.backend) if row.backend else nullcontext():
            self.generate(cache, self.tokens + 1, max_new_tokens=WARM_UP_TOKENS)
            start = time.perf_counter()
            logits = self.generate(cache, self.tokens + 1 + WARM_UP_TOKENS, **limits)
            rate = len(logits) * len(self.text) / (time.perf_counter() - start)
        nbytes = sum(2 * layer.keys.nbytes for layer in cache.layers) if row.is_peer else cache.nbytes
        return Result(rate, nbytes, torch.stack(logits))


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def worst_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    found, expected = found[: len(expected)], expected[: len(found)]
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf).max())


def report(workload: Workload, names: list[str], **limits: Any) -> bool:
    """Prints a line for each row, and returns whether all were right."""
    rates: dict[str, float] = {}
    eager: dict[str, tuple[str, torch.Tensor]] = {}  # By format: the run to compare with.
    is_right = True
    for name in sorted(names, key=lambda name: not ROWS[name].is_eager):
        row = ROWS[name]
        try:
            if row.format not in eager:
                other = "dynamic" if row.format == "f16" and name != "dynamic" else f"{row.format}-eager"
                if other != name:
                    eager[row.format] = other, workload.run(ROWS[other], max_new_tokens=CHECKED_TOKENS).logits
            result = workload.run(row, **limits)
        except Exception as error:  # The other rows are still of use.
            print(f"  {name:<14} failed: {type(error).__name__}: {str(error)[:400]}", flush=True)
            is_right = False
            continue
        other, expected = eager.setdefault(row.format, (name, result.logits))
        error_found = worst_error(result.logits, expected)
        check = f"{min(len(expected), len(result.logits))} steps within {error_found:.1e} of {other}"
        print(
            f"  {name:<14} {result.rate:7.1f} tokens/s over {len(result.logits):3} steps  "
            f"{result.nbytes / 1e9:6.2f} GB  "
            f"{'the reference' if other == name else check}{'' if error_found <= MOST_ERROR else ': WRONG'}",
            flush=True,
        )
        is_right &= error_found <= MOST_ERROR
        rates[name] = result.rate
        if row.is_eager and len(result.logits) > len(expected):
            eager[row.format] = name, result.logits
    if len(eager) == 2:
        print(f"  int4's logits are within {worst_error(eager['int4'][1], eager['f16'][1]):.1e} of f16's")
    if "int4" in rates:
        print("  int4 over", ", ".join(f"{name} {rates['int4'] / rates[name]:.2f}" for name in rates if name != "int4"))
    return is_right


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["4x65536", "1x1024"], metavar="BATCHxTOKENS")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[name for name in ROWS if name != "f16-eager"])
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=6, help="cuts a slow row's generation short")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try the script out")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, is_right = make_model(args.device, args.toy), True
    print(torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else args.device)
    for shape in args.shapes:
        print(shape, flush=True)
        rows, tokens = map(int, shape.split("x"))
        torch.compiler.reset()  # Each shape gets code of its own.
        workload = Workload(model, rows, tokens, max(args.new_tokens, CHECKED_TOKENS))
        is_right &= report(workload, args.rows, max_new_tokens=args.new_tokens, max_time=args.seconds)
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
