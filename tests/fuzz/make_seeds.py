"""Write small saved sequences of one layer into a folder, for the fuzzer to start from."""

import itertools
import sys
from pathlib import Path

import numpy as np

import longfold as lf

random = np.random.default_rng(0)
for name, window in itertools.product(["f16", "int4", "tq3-qjl", "basis-tq2"], [None, 30]):
    tiers = {"hot_tokens": 3, "exact_prefix": 0 if window else 1}
    cache = lf.Cache(1, 1, 8, keys=name, values=name, window=window, rope=lf.Rope(), device="cpu", **tiers)
    sequence = cache.sequence()
    for tokens in (140, 80):
        x = random.standard_normal((tokens, 1, 8), np.float32)
        x[..., 2] *= 30  # So that the pages have gains.
        sequence.step(0, x, x, x, token_ids=random.integers(0, 3, tokens))
        sequence.truncate(sequence.length() - tokens // 7)
    sequence.save(Path(sys.argv[1], f"{name}-{window}.safetensors"))
