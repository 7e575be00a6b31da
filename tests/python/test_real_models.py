"""The claims that only a trained model can test. Skipped where the models cannot be downloaded."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fork_server import run_forked

from longfold._evaluation.comparison import Comparison, kl_divergence
from longfold._evaluation.reading import Reading
from longfold._evaluation.settings import LayerFormats, Outliers, Trial
from longfold._formats import Tiers
from longfold.cli.documents import python_reference
from longfold.cli.models import Checkpoint, ModelUnavailableError
from longfold.cli.options import DEFAULT_MODEL
from longfold.transformers import enable


@functools.lru_cache(maxsize=1)
def model_and_text(name):
    try:
        checkpoint = Checkpoint(name)
        return checkpoint.load("f32"), torch.tensor([checkpoint.encode(python_reference())])
    except ModelUnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("name", "device", "prompt_length", "scored"),
    [
        ("openai-community/gpt2", "cpu", 300, 16),
        ("ibm-granite/granite-4.0-350m", "cpu", 200, 4),
        (DEFAULT_MODEL, "cpu", 1000, 32),
        (DEFAULT_MODEL, "webgpu", 70, 4),
    ],
)
@torch.no_grad()
def test_an_f16_cache_gives_transformers_logits(name, device, prompt_length, scored):
    model, text = model_and_text(name)
    tokens = text[:, : prompt_length + scored]
    expected = model(tokens, logits_to_keep=scored).logits[0]
    cache = enable(model, "f16", device=device)
    model.base_model(tokens[:, :prompt_length], past_key_values=cache)
    found = [model(token, past_key_values=cache).logits[0, 0] for token in tokens[:, prompt_length:].split(1, dim=1)]
    assert np.mean(list(map(kl_divergence, expected, found))) < 1e-4


def test_int4_keeps_its_kl_divergence_whatever_the_scale_of_key_channels():
    """The bounds allow for the noise of 384 tokens, about a quarter, since each release of Python has another text.

    Once every pair has a random scale, the keys no longer tell which channels were large as trained. Gains then make
    all alike, which costs this model 2.3 times the divergence.
    """
    model, text = model_and_text(DEFAULT_MODEL)
    prompt, rest = text[0, :767].tolist(), text[0, 767:1152].tolist()
    comparison = Comparison(Reading(model, prompt, rest, Tiers(), lambda _: None))
    comparison.score_transformers(lambda _: None)
    plain, *scaled, random = (
        comparison.score_longfold(Trial(LayerFormats.parse("int4"), outliers=each), "cpu", lambda _: None).divergences
        for each in (None, *map(Outliers.parse, ("2:5:11:20:27x64", "5:20x8", "randomx64")))
    )
    assert plain.mean() == pytest.approx(1.7e-3, rel=0.4)
    assert np.median(plain) == pytest.approx(3.5e-4, rel=0.4)
    assert max(each.mean() for each in scaled) < 1.6 * plain.mean()
    assert random.mean() < 3 * plain.mean()


@pytest.mark.parametrize("name", ["int4", "tq4"])
def test_four_bits_hold_8192_tokens_in_31_percent_of_f16(name):
    model, _ = model_and_text(DEFAULT_MODEL)
    config = model.config
    x = torch.randn(1, config.num_key_value_heads, 8192, config.head_dim)
    cache = enable(model, name)
    cache._batch.append([(x, x)] * config.num_hidden_layers)
    assert cache.nbytes <= cache.reserved_bytes <= 0.31 * config.num_hidden_layers * 2 * x.half().nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_shows_the_saving():
    model_and_text(DEFAULT_MODEL)
    program = Path(__file__).with_name("peak_memory.py")

    def measure(cache):
        # Left to adapt its threshold, glibc keeps freed activations: tens of megabytes that differ from run to run.
        return json.loads(run_forked(program, cache, "--tokens", 3072, mmap_threshold=128 * 1024))

    f16, int4 = measure("f16"), measure("int4")
    assert f16["peak"] - int4["peak"] > 0.6 * (f16["cache"] - int4["cache"]) > 0
