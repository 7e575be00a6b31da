"""`cache.errors` and the warning follow all the text."""

import copy

import pytest
import torch
from cuda_support import NEEDS_CUDA
from plug_in_support import feed, generate, left_padding
from tiny_models import random_tokens, tiny_model

import longfold as lf
from longfold.transformers import QualityWarning, enable
from longfold.transformers._measurement import Measurement

pytestmark = pytest.mark.filterwarnings("error::longfold.transformers.QualityWarning")

RUINOUS = 255  # The id of a token whose keys `fragile_model` makes huge.


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def fragile_model():
    """In layer 1, one token's keys are huge in too many channels to stand out, all of which the queries ignore."""
    model = tiny_model(head_dim=64, initializer_range=0.05)
    attention, ids = model.model.layers[1].self_attn, []
    is_huge = torch.arange(attention.q_proj.out_features) % 4 != 0
    attention.q_proj.weight.data[is_huge] = 0
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: ids.append(inputs[0]))

    def spoil(module, inputs, keys):
        keys += 2000 * (ids[-1] == RUINOUS)[..., None] * is_huge[: keys.shape[-1]].to(keys.device)

    attention.k_proj.register_forward_hook(spoil)
    return model


def text_with_ruin(at, tokens=700):
    text = random_tokens(1, tokens) % RUINOUS
    text[0, at : at + 4] = RUINOUS
    return text


@pytest.mark.parametrize("chunks", [[300], [250, *[1] * 50], [100] * 3], ids=len)
def test_errors_appear_when_the_first_page_is_compressed(chunks):
    model, tokens = tiny_model(num_hidden_layers=3, initializer_range=0.05), random_tokens(1, 300)
    cache = enable(model, keys=["f16", "int8", "tq3"], values=["f16", "int8", "tq3"])
    model(tokens[:, :255], past_key_values=cache)
    assert cache.errors == [None] * 3
    cache.reset()
    feed(model, cache, tokens, chunks)
    assert cache.errors[0] == 0 < 10 * cache.errors[1] < cache.errors[2] < 0.3


@pytest.mark.parametrize("name", ["tq3", "basis-tq3"])
@pytest.mark.parametrize("chunks", [[320], [1] * 320, [70, 110, 5, 1, 6, 100, 28]], ids=len)
def test_an_error_is_the_worst_that_measure_error_gives_a_stretch(name, chunks, monkeypatch):
    """The first layer's inputs do not depend on the cache. The second row is the longer."""
    model, tokens, mask = tiny_model(), random_tokens(2, 320) % 9, left_padding([1, 0], 320)
    inputs, take = [], Measurement.take
    monkeypatch.setattr(Measurement, "take", lambda *given: (inputs.append(given[2:5]), take(*given)))
    model.model(tokens[1:], past_key_values=enable(model, name))
    (q, k, v), cache, end = inputs[0], enable(model, name, device="cpu"), 0
    for count in chunks:
        model.model(tokens[:, end : end + count], mask[:, : (end := end + count)], past_key_values=cache)

    rope = lf.Rope(theta=model.config.rope_parameters["rope_theta"])
    alone = lf.Cache(1, *k.shape[1:], keys=name, values=name, exact_prefix=0, rope=rope, device="cpu")
    stretches = [slice(64, 320)] if chunks == [320] else [slice(64, 192), slice(192, 320)]
    expected = [alone.measure_error(0, q[s][-16:], k[s], v[s], token_ids=tokens[1, s]) for s in stretches]
    assert [each.errors()[0] for each in cache._batch.contents.damage.findings] == pytest.approx(expected, rel=0.02)
    assert cache.errors[0] == pytest.approx(max(expected), rel=0.02)


@pytest.mark.parametrize("chunks", [[180], [60] * 3, [1] * 180], ids=len)
def test_a_layer_that_is_ruined_late_is_named_once_with_a_remedy(chunks):
    model, text = fragile_model(), text_with_ruin(at=600)
    cache = enable(model, "int4")
    model.model(text[:, :530], past_key_values=cache)
    assert max(cache.errors) < 0.2
    with pytest.warns(QualityWarning, match=r"int4 changes the attention output of layer 1 by .* keys= and values="):
        feed(model, cache, torch.cat([text[:, 530:], text[:, :10]], dim=1), chunks)
    assert cache.errors[0] < 0.2 < 0.5 < cache.errors[1]
    model.model(text, past_key_values=cache)
    model.model(text, past_key_values=enable(model, keys=["int4", "f16"]))


def test_each_text_is_judged_alone():
    model, ruined = fragile_model(), text_with_ruin(at=600)
    cache = enable(model, "int4")
    for _ in range(2):
        with pytest.warns(QualityWarning):
            model.model(ruined, past_key_values=cache)
        cache.reset()
        assert cache.errors == [None, None]
        model.model(ruined[:, :500], past_key_values=cache)
        assert max(cache.errors) < 0.2
        cache.reset()


def test_a_crop_takes_back_what_was_measured_or_was_waiting_for_it():
    model, text = fragile_model(), text_with_ruin(at=330)
    cache = enable(model, "int4")
    feed(model, cache, text[:, :340], [320, 1, 4, 15])
    before, twin = cache.errors, copy.deepcopy(cache)
    with pytest.warns(QualityWarning):
        model.model(text[:, 340:], past_key_values=twin)
    twin.crop(320 - 700)
    assert twin.errors == cache.errors == before
    cache.crop(-10)
    model.model(text[:, 340:], past_key_values=cache)
    assert max(cache.errors) < 0.2


def test_tokens_that_came_without_queries_are_not_measured():
    model, x = tiny_model(), torch.randn(1, 2, 300, 16)
    cache = enable(model, "basis-tq4")
    cache._batch.append([(x, x)] * 2, random_tokens(1, 300))
    assert cache.errors == [None, None]
    model.model(random_tokens(1, 200), past_key_values=cache)
    assert min(cache.errors) > 0


def test_a_warning_that_raises_leaves_the_cache_as_it_was():
    model, text = fragile_model(), text_with_ruin(at=600)
    cache = enable(model, "int4")
    model.model(text[:, :400], past_key_values=cache)
    before = cache.errors
    with pytest.raises(QualityWarning):
        model.model(text[:, 400:], past_key_values=cache)
    assert (cache.get_seq_length(), cache.errors) == (400, before)


@NEEDS_CUDA
@pytest.mark.filterwarnings("error:generate goes on more slowly")
@pytest.mark.parametrize("graphs", [False, None])
def test_measuring_a_generation_waits_for_no_gpu(graphs, monkeypatch):
    finish, has_waited = Measurement.finish, []

    def finish_behind_a_slow_kernel(measurement):
        if not (measurement._stretch and measurement._is_decoding):
            return finish(measurement)
        torch.cuda._sleep(2_000_000_000)
        slow = torch.cuda.current_stream().record_event()
        damage = finish(measurement)
        has_waited.append(slow.query())
        return damage

    monkeypatch.setattr(Measurement, "finish", finish_behind_a_slow_kernel)
    model, prompt = tiny_model(head_dim=64, initializer_range=0.05).to("cuda", torch.float16), random_tokens(2, 300)
    cache = enable(model, "int4", cuda_graphs=graphs)
    generate(model, prompt.cuda(), cache, min_new_tokens=350, max_new_tokens=350)
    assert has_waited[1:] == [False, False]  # The first may load kernels, for which CUDA itself waits.
    assert all(0.02 < error < 0.3 for error in cache.errors)
