"""Times CUDA on what `longfold bench` cannot describe: latents, values of another size, and keys with gains.

Each time is the device's own for `Cache.attend`, over enough layers to overflow L2. The output is checked against
float64 attention over what the first sequence holds.
"""

import argparse
import re
import sys
from dataclasses import dataclass, replace

import torch

import longfold as lf
from longfold._bench.contest import Contest
from longfold._bench.jobs import Job
from longfold._bench.timing import SHORT_WARM_UP_SECONDS, Rounds
from longfold._bench.workload import copies_to_rotate
from longfold._device import open_device

MOST_ERROR = 2e-3
PAGE = 64


@dataclass(frozen=True)
class Shape:
    batch: int = 8
    tokens: int = 32768
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None  # Zero for a latent.
    queries: int = 1
    gains: str = ""  # "same" on every page, or "changing": each page draws one of three for each large channel.
    large_channels: int = 4


LATENT = Shape(heads=16, kv_heads=1, head_dim=576, value_dim=0)
HEADS_OF_512 = Shape(batch=2, kv_heads=4, head_dim=512)
PROMPT = Shape(batch=1, tokens=8192, queries=8192)
SHAPES = {
    **{f"{rows}x{kibi}k": Shape(rows, 1024 * kibi) for rows, kibi in [(1, 2), (1, 8), (1, 32), (1, 128)]},
    **{f"{rows}x{kibi}k": Shape(rows, 1024 * kibi) for rows, kibi in [(8, 32), (64, 4), (256, 1)]},
    "4-queries": Shape(queries=4),
    "same-gains": Shape(gains="same"),
    "changing-gains": Shape(gains="changing"),
    **{f"heads-of-{dim}": Shape(head_dim=dim) for dim in (64, 80, 96, 192, 256)},
    "heads-of-192-and-128": Shape(head_dim=192, value_dim=128),
    "heads-of-512": HEADS_OF_512,
    "heads-of-512-changing-gains": replace(HEADS_OF_512, gains="changing"),
    "latent": LATENT,
    "latent-1-row": replace(LATENT, batch=1),
    "latent-128-heads": replace(LATENT, heads=128),
    "latent-changing-gains": replace(LATENT, gains="changing"),
    **{
        f"latent-{count}-changing-gains": replace(LATENT, gains="changing", large_channels=count) for count in (64, 128)
    },
    **{f"prompt-of-{dim}": replace(PROMPT, head_dim=dim) for dim in (80, 96, 128, 192)},
    "prompt-of-192-and-128": replace(PROMPT, head_dim=192, value_dim=128),
    "prompt-of-512": replace(PROMPT, kv_heads=4, head_dim=512),
    "prompt-latent": replace(PROMPT, heads=16, kv_heads=1, head_dim=576, value_dim=0),
    "prompt-latent-128-heads": replace(PROMPT, heads=128, kv_heads=1, head_dim=576, value_dim=0),
}


def tokens_of(shape: Shape, device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The queries of the batch, and the keys and values that each sequence holds."""
    value_dim = shape.head_dim if shape.value_dim is None else shape.value_dim
    q = torch.randn(shape.batch * shape.queries, shape.heads, shape.head_dim, device=device)
    k, v = (torch.randn(shape.tokens, shape.kv_heads, dim, device=device) for dim in (shape.head_dim, value_dim))
    if shape.gains:
        size = (shape.tokens // PAGE, shape.kv_heads, shape.large_channels)
        exponents = torch.randint(4, 7, size) if shape.gains == "changing" else torch.full(size, 5)
        k[..., : shape.large_channels] *= 2 ** exponents.to(device).repeat_interleave(PAGE, dim=0)
        q[..., : shape.large_channels] /= 64
    return q.half(), k.half(), v.half()


def error_of(out: torch.Tensor, q: torch.Tensor, sequence: lf.Sequence) -> float:
    """The worst of the sequence's first, middle and last queries."""
    k, v = (torch.from_numpy(x).to(q.device).double().transpose(0, 1) for x in sequence.read(0))
    errors = []
    for query in {0, len(q) // 2, len(q) - 1}:
        seen = k.shape[1] - len(q) + query + 1
        scores = q[query].double().view(len(k), -1, q.shape[2]) @ k[:, :seen].mT * q.shape[2] ** -0.5
        want = (scores.softmax(dim=-1) @ v[:, :seen]).flatten(0, 1)
        errors.append(float(((out[query] - want).norm() / want.norm()).nan_to_num(torch.inf)))
    return max(errors)


def operations_of(shape: Shape) -> float:
    """Two for each product, of the pairs of a query and a token that it sees."""
    pairs = shape.batch * shape.heads * shape.queries * (shape.tokens - (shape.queries - 1) / 2)
    return 2 * pairs * (shape.head_dim + (shape.value_dim or shape.head_dim))


def prepare(shape: Shape, name: str, device: str) -> Job:
    q, k, v = tokens_of(shape, device)

    def filled(layers: int, rows: int) -> tuple[lf.Cache, list[lf.Sequence]]:
        options = {"keys": name, "values": name, "value_dim": shape.value_dim, "device": device}
        cache = lf.Cache(layers, shape.kv_heads, shape.head_dim, **options)
        sequences = [cache.sequence() for _ in range(rows)]
        for layer in range(layers):
            for sequence in sequences:
                sequence.append(layer, k, v)
        return cache, sequences

    one, held = filled(1, 1)
    size = one.nbytes * shape.batch
    layers = copies_to_rotate(size + q.nbytes)
    cache, sequences = filled(layers, shape.batch)

    def attend(layer: int) -> torch.Tensor:
        out: torch.Tensor = cache.attend(layer, sequences, q, counts=[shape.queries] * shape.batch)
        return out

    error = error_of(attend(layers - 1)[: shape.queries], q[: shape.queries], held[0])
    return Job(size, error, Rounds(attend, layers, open_device(device).time))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default=".", metavar="PATTERN", help=f"among {', '.join(SHAPES)}")
    parser.add_argument("--formats", nargs="+", default=["f16", "int4"])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = lf.Cache(1, 1, 8, device=args.device).device()
    ceiling = Contest(device, lambda _: [], with_peers=False).read_bandwidth() or torch.nan
    print(f"{device.name} reads {ceiling:,.0f} GB/s")
    is_right = True
    for label, shape in SHAPES.items():
        for name in args.formats if re.search(args.shapes, label) else ():
            timing = prepare(shape, name, args.device).time(name, SHORT_WARM_UP_SECONDS, device.backend != "cpu")
            print(
                f"{label:<30}{name:<10}{timing.microseconds:9,.1f} µs{timing.gb_per_second / ceiling:6.0%} of that"
                f"{operations_of(shape) / timing.microseconds / 1e6:6,.0f} TFLOP/s"
                f"{timing.error:9.1e}{'' if timing.error <= MOST_ERROR else ' WRONG'}",
                flush=True,
            )
            is_right &= timing.error <= MOST_ERROR
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
