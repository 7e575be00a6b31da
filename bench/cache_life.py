"""Time what a cache does besides attention: forks, long histories, a million tokens, and files.

    python bench/cache_life.py --device cpu

It uses one layer of 8 KV heads of 128, with 32 query heads. Times are the host's, so on a GPU they include round trips.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import longfold as lf

RANDOM = np.random.default_rng(0)
QUERY = RANDOM.standard_normal((1, 32, 128)).astype(np.float16)
KEYS, VALUES = RANDOM.standard_normal((2, 4000, 8, 128)).astype(np.float16)
STEPS = 2000


def median_ms(*calls: Callable[[], object], rounds: int = 31) -> list[float]:
    """The calls take turns, so that a busy moment slows them all alike."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, seconds, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [1000 * statistics.median(times) for times in seconds]


def grown(sequence: lf.Sequence, length: int, chunk: int = len(KEYS)) -> lf.Sequence:
    while (count := min(chunk, length - sequence.length())) > 0:
        sequence.append(0, KEYS[:count], VALUES[:count])
    return sequence


def after_beams(sequence: lf.Sequence) -> lf.Sequence:
    beams = [sequence]
    for _ in range(STEPS):
        beams = [beams[index].fork() for index in RANDOM.integers(len(beams), size=4)]
        sequence.cache.append(0, beams, KEYS[:4], VALUES[:4])
    return beams[0]


def after_drafts(sequence: lf.Sequence) -> lf.Sequence:
    for _ in range(STEPS):
        sequence.append(0, KEYS[:6], VALUES[:6])
        sequence.truncate(sequence.length() - 5)
    return sequence


def report_histories(new: Callable[[], lf.Sequence]) -> None:
    sequences = {
        "straight appends": grown(grown(new(), 8192), 8192 + STEPS, chunk=1),
        "beam steps": after_beams(grown(new(), 8192)),
        "draft steps": after_drafts(grown(new(), 8192)),
    }
    times = median_ms(*(lambda each=each: each.attend(0, QUERY) for each in sequences.values()), rounds=301)
    for (name, sequence), ms in zip(sequences.items(), times, strict=True):
        cache = sequence.cache
        print(f"8,192 tokens, then {STEPS} {name}: {ms:.3f} ms, {cache.nbytes:,} bytes of {cache.reserved_bytes:,}")


def report_length(new: Callable[[], lf.Sequence], length: int, path: Path) -> None:
    start = time.perf_counter()
    sequence = grown(new(), length)
    append = 1000 * (time.perf_counter() - start)
    decode, fork = median_ms(lambda: sequence.attend(0, QUERY), sequence.fork)
    save, load = median_ms(lambda: sequence.save(path), lambda: sequence.cache.load(path), rounds=3)
    times = {"append": append, "decode": decode, "fork": fork, "save": save, "load": load}
    each = ", ".join(f"{name} {1e6 * ms / length:,.2f}" for name, ms in times.items())
    cache = sequence.cache
    print(f"{length:,} tokens, a token: {cache.nbytes / length:,.0f} bytes of {cache.reserved_bytes / length:,.0f}")
    print(f"  in ns: {each}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--format", default="int4", choices=lf.FORMATS)
    args = parser.parse_args()

    def new() -> lf.Sequence:
        return lf.Cache(1, 8, 128, keys=args.format, values=args.format, device=args.device).sequence()

    report_histories(new)
    with tempfile.TemporaryDirectory() as folder:
        for length in (100_000, 1_000_000):
            report_length(new, length, Path(folder, "sequence"))


if __name__ == "__main__":
    main()
