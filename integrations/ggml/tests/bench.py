"""Times ggml's attention and Longfold's in turns, on 32 query heads and 8 KV heads of 128. Run `./dev llama` first."""

import argparse
import math
import os
import statistics
import time
from dataclasses import replace

import numpy as np
from driver import Ggml, Graph, Problem, Side, causal_mask, relative_error

# As in llama.cpp, whose cache is not in huge pages unless the system gives those to all memory.
np._core.multiarray._set_madvise_hugepage(False)  # type: ignore[attr-defined]

_WORKS = {"decode": (1, 32768), "prefill": (2048, 2048)}  # Queries and keys.
_ROTATED_BYTES = 2**28  # Decode goes round this much memory, as it goes round a model's layers.
_DISTINCT_TOKENS = 2048


def _problem(queries: int, keys: int, type_name: str) -> Problem:
    random = np.random.default_rng(0)

    def side() -> Side:
        few = Side.of(type_name, random.standard_normal((1, _DISTINCT_TOKENS, 8, 128), np.float32))
        return replace(few, stored=few.stored[:, random.integers(_DISTINCT_TOKENS, size=keys)])

    return Problem(
        random.standard_normal((1, queries, 32, 128), np.float32), side(), side(), causal_mask(queries, keys)
    )


def _milliseconds(ggml: Ggml, problem: Problem, rounds: int) -> list[float]:
    """The median times of ggml and of Longfold, whose results are checked first."""
    size = problem.k.stored.nbytes + problem.v.stored.nbytes
    graphs = [Graph(ggml, problem) for _ in range(math.ceil(_ROTATED_BYTES / size) if problem.q.shape[1] == 1 else 1)]
    times: dict[int, list[float]] = {ggml.stock: [], ggml.longfold: []}
    want = problem.in_float64(0, 5)
    for backend, bound in ((ggml.stock, 2e-2), (ggml.longfold, 1e-4)):
        if not (error := relative_error(graphs[-1].compute(backend)[0, :, 5], want)) < bound:
            raise SystemExit(f"a result is wrong by {error:.1e}")
    for _ in range(rounds):
        for backend, own in times.items():
            for graph in graphs:
                start = time.perf_counter()
                graph.compute(backend)
                own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=_WORKS, default=list(_WORKS))
    parser.add_argument("--types", nargs="+", default=["f16", "bf16", "q8_0", "q4_0"])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--head-major", action="store_true", help="lay each head's tokens side by side")
    arguments = parser.parse_args()
    ggml = Ggml()
    ggml.set_threads(arguments.threads)
    for work in arguments.works:
        for type_name in arguments.types:
            problem = replace(_problem(*_WORKS[work], type_name), is_head_major=arguments.head_major)
            stock, ours = _milliseconds(ggml, problem, arguments.rounds)
            print(
                f"{work:8}{type_name:5} ggml {stock:8.2f} ms  Longfold {ours:7.2f} ms  {stock / ours:5.1f}x", flush=True
            )


if __name__ == "__main__":
    main()
