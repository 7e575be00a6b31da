"""The plug-in gives a basis format the model's RoPE and token ids.

Before RoPE, the keys of a first layer depend on the token id alone, so those of frequent ids are stored almost exactly.
"""

import pytest
import torch
from array_kinds import relative_error
from tiny_models import tiny_model
from transformers import DynamicCache

from longfold.transformers import enable

# A row in bf16 leaves 0.002 of a token, and tq4 a tenth of that. A token without its row loses 0.09.
ALMOST_EXACT = 1e-3

# Each page has one frequent id, and a rare one at every fourth place.
TOKENS = torch.where(torch.arange(192) % 4 > 0, torch.arange(192) // 64, torch.arange(192) + 3)[None]
FREQUENT = TOKENS[0] < 3

_SHORT = {"factor": 4.0, "original_max_position_embeddings": 256}
ROPES = {
    "linear": {"factor": 4.0},
    "llama3": _SHORT | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _SHORT,
    "proportional": {"partial_rotary_factor": 0.5},
    "dynamic": {"factor": 4.0},
    "longrope": _SHORT | {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8},
}
_ATTENTION_FIRST = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def llama_with(rope_type):
    return tiny_model(rope_parameters={"rope_type": rope_type, "rope_theta": 500.0, **ROPES[rope_type]})


def basis_cache(model, name="basis-tq4"):
    return enable(model, name, hot_tokens=0, exact_prefix=0, dtype="f32", device="cpu")


def true_cache(model, tokens=TOKENS):
    cache = DynamicCache(config=model.config)
    model(tokens, past_key_values=cache)
    return cache


def key_error(model, cache, row=0, tokens=TOKENS):
    """Of the frequent ids in the first layer."""
    true = true_cache(model, tokens).layers[0].keys[0].transpose(0, 1)
    return relative_error(cache._batch.rows[row].read(0)[0][: len(FREQUENT)][FREQUENT], true[FREQUENT])


@pytest.mark.parametrize(
    "make_model",
    [
        *(pytest.param(lambda name=name: tiny_model(name), id=name) for name in ("llama", "qwen3", "cohere", "phi")),
        *(pytest.param(lambda kind=kind: llama_with(kind), id=kind) for kind in list(ROPES)[:4]),
        *(
            pytest.param(lambda name=name: tiny_model(name, **_ATTENTION_FIRST), id=name)
            for name in ("qwen3-next", "qwen3.5")
        ),
        pytest.param(lambda: tiny_model().to(torch.bfloat16).float(), id="rounded frequencies"),
    ],
)
def test_the_models_rope_is_undone(make_model):
    model = make_model()
    cache = basis_cache(model)
    for chunk in TOKENS.split([100, 1, 91], dim=1):
        model(chunk, past_key_values=cache)
    assert key_error(model, cache) < ALMOST_EXACT


def test_gpt2_has_no_rope():
    model = tiny_model("gpt2")
    model.transformer.wpe.weight.zero_()
    cache = basis_cache(model)
    model(TOKENS, past_key_values=cache)
    assert key_error(model, cache) < ALMOST_EXACT


def test_each_layer_type_has_its_own_rope():
    kinds = {"sliding_attention": 100.0, "full_attention": 10_000.0}
    parameters = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in kinds.items()}
    model = tiny_model("gemma3_text", head_dim=4, layer_types=list(kinds), rope_parameters=parameters)
    assert [rope.frequencies for rope in basis_cache(model)._batch.recipe.ropes] == [
        pytest.approx((1, 0.1)),
        pytest.approx((1, 0.01)),
    ]


def test_ids_follow_padded_rows_and_beams():
    model = tiny_model()
    cache = basis_cache(model)
    other = (TOKENS + 40) % 256
    prompts = torch.cat([other[:, :100], torch.nn.functional.pad(TOKENS[:, :90], (10, 0))])
    mask = (torch.arange(202) >= torch.tensor([[0], [10]])).long()
    positions, order = (mask.cumsum(1) - 1).clamp(min=0), torch.tensor([1, 0, 1])
    model(prompts, attention_mask=mask[:, :100], position_ids=positions[:, :100], past_key_values=cache)
    cache.reorder_cache(order)
    rest = torch.cat([TOKENS[:, 90:], torch.nn.functional.pad(other[:, 100:], (0, 10)), TOKENS[:, 90:]])
    model(rest, attention_mask=mask[order], position_ids=positions[order, 100:], past_key_values=cache)
    for row, tokens in enumerate([TOKENS, other, TOKENS]):
        assert key_error(model, cache, row, tokens) < ALMOST_EXACT


def test_embeddings_have_no_ids():
    model = tiny_model()
    cache = basis_cache(model)
    model(inputs_embeds=model.model.embed_tokens(TOKENS), past_key_values=cache)
    assert ALMOST_EXACT < key_error(model, cache) < 0.1


def test_ids_may_come_with_keys_that_are_not_attended():
    model = tiny_model()
    cache = basis_cache(model)
    cache._batch.append([(layer.keys, layer.values) for layer in true_cache(model).layers], TOKENS)
    assert key_error(model, cache) < ALMOST_EXACT


@pytest.mark.parametrize("architecture", ["qwen3-sliding", "qwen3.5-multimodal"])
def test_attention_reads_a_basis_format(architecture):
    model = tiny_model(architecture)
    cache = basis_cache(model, "basis-int8")
    model(TOKENS[:, :188], past_key_values=cache)
    assert relative_error(model(TOKENS[:, 188:], past_key_values=cache).logits, model(TOKENS).logits[:, 188:]) < 0.03


@pytest.mark.parametrize("rope_type", ["dynamic", "longrope"])
def test_a_rope_that_changes_with_length_is_refused_only_for_basis_keys(rope_type):
    model = llama_with(rope_type)
    for options in ({"format": "basis-tq4"}, {"keys": ["int4", "basis-tq2"]}):
        with pytest.raises(ValueError, match=f"'{rope_type}' changes with the length"):
            enable(model, **options)
        assert "forward" not in vars(model.base_model)
    cache = enable(model, values=["int4", "basis-tq4"])
    model(TOKENS, past_key_values=cache)
    assert cache.get_seq_length() == 192
