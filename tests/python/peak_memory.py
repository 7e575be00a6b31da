"""Print, as JSON, the peak memory of a process that reads a long text into one kind of cache. Linux only.

python tests/python/peak_memory.py int4 --tokens 8192
"""

import argparse
import json
import re
from pathlib import Path

import torch
from transformers import DynamicCache

from longfold.cli.documents import python_reference
from longfold.cli.models import Checkpoint
from longfold.cli.options import DEFAULT_MODEL
from longfold.transformers import enable
from longfold.transformers._calls import cache_arguments


def peak_resident_bytes() -> int:
    """Not `getrusage`, whose peak starts from the parent process's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", help='a format, or "transformers"')
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--dtype", default="f32")
    parser.add_argument("--chunk", type=int, default=256, help="generate's prefill_chunk_size")
    args = parser.parse_args()

    checkpoint = Checkpoint(DEFAULT_MODEL)
    prompt = torch.tensor([checkpoint.encode(python_reference())[: args.tokens]])
    model = checkpoint.load(args.dtype)
    peak_while_loading = peak_resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak: converting weights briefly holds two copies.

    cache = DynamicCache(config=model.config) if args.cache == "transformers" else enable(model, args.cache)
    model.generate(prompt, max_new_tokens=1, prefill_chunk_size=args.chunk, **cache_arguments(model, cache))
    cache_bytes = getattr(cache, "nbytes", None) or sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)
    print(json.dumps({"cache": cache_bytes, "peak": peak_resident_bytes(), "peak_while_loading": peak_while_loading}))


if __name__ == "__main__":
    main()
