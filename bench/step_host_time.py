"""Times what a decoding `step` costs the host, for each layer of a cache with 32 query heads on 8 KV heads of 128.

A time is the mean over all layers and tokens, so it includes each token's planning and the turnover of pages. The GPU
is waited for between tokens, outside the timing, so its queue of launches never fills. One more step is then checked.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable

import torch

import longfold as lf

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 64
WARM_UP_TOKENS = 4
MOST_ERROR = 5e-3


def normal(tokens: int, heads: int, device: str) -> torch.Tensor:
    return torch.randn(tokens, heads, DIM, device=device, dtype=torch.float16)


def checked_error(step: Callable[..., torch.Tensor], layer: int, sequences: list[lf.Sequence], device: str) -> float:
    """Of one step, in the first and the last row, against float64 attention over what the cache holds."""
    held = {row: sequences[row].read(layer) for row in (0, len(sequences) - 1)}
    q, k, v = (normal(len(sequences), heads, device) for heads in (HEADS, KV_HEADS, KV_HEADS))
    out, errors = step(layer, q=q, k=k, v=v).cpu(), []
    for row, stored in held.items():
        keys, values = (
            torch.cat([torch.from_numpy(old), new[row, None].cpu()]).double().transpose(0, 1)
            for old, new in zip(stored, (k, v), strict=True)
        )
        scores = q[row].cpu().double().view(KV_HEADS, -1, DIM) @ keys.mT * DIM**-0.5
        want = (scores.softmax(dim=-1) @ values).flatten(0, 1)
        errors.append(float(((out[row] - want).norm() / want.norm()).nan_to_num(torch.inf)))
    return max(errors)


def measure(args: argparse.Namespace, lengths: list[int], is_batch: bool) -> tuple[list[float], float]:
    """Each token's microseconds for a layer, and the error."""
    cache = lf.Cache(args.layers, KV_HEADS, DIM, keys=args.format, values=args.format, device=args.device)
    sequences = [cache.sequence() for _ in lengths]
    k, v = (normal(sum(lengths), KV_HEADS, args.device) for _ in range(2))
    for layer in range(args.layers):
        cache.append(layer, sequences, k, v, counts=lengths)

    times = []
    for _ in range(WARM_UP_TOKENS + args.tokens):
        q, k, v = (normal(len(lengths), heads, args.device) for heads in (HEADS, KV_HEADS, KV_HEADS))
        if q.is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for layer in range(args.layers):
            if is_batch:
                cache.step(layer, sequences, q, k, v)
            else:
                sequences[0].step(layer, q, k, v)
        times.append((time.perf_counter() - start) / args.layers * 1e6)
    step: Callable[..., torch.Tensor] = sequences[0].step
    if is_batch:
        step = functools.partial(cache.step, sequences=sequences)
    error = checked_error(step, args.layers - 1, sequences, args.device)
    cache.check()
    return times[WARM_UP_TOKENS:], error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--length", type=int, default=1024, help="of each row at the start")
    parser.add_argument("--tokens", type=int, default=2 * PAGE)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{'call':<14}{'rows':>5}  {'lengths':<10}{'mean µs':>9}{'median':>9}{'worst':>9}{'error':>9}")
    is_right = True
    for rows in args.rows:
        cases = [
            ("Cache.step", "equal", 0),
            ("Sequence.step", "equal", 0) if rows == 1 else ("Cache.step", "staggered", 1),
        ]
        for call, kind, stagger in cases:
            lengths = [args.length + stagger * row % PAGE for row in range(rows)]
            times, error = measure(args, lengths, is_batch=call == "Cache.step")
            figures = "".join(f"{summary(times):9.1f}" for summary in (statistics.fmean, statistics.median, max))
            print(
                f"{call:<14}{rows:5}  {kind:<10}{figures}{error:9.1e}{'' if error <= MOST_ERROR else ' WRONG'}",
                flush=True,
            )
            is_right &= error <= MOST_ERROR
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
