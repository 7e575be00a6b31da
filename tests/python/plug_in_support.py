"""What the tests of the Transformers plug-in share."""

import torch

from longfold.transformers import enable


def exact_cache(model, device="cpu"):
    """A cache that compresses and rounds nothing, so that any difference from Transformers is the plug-in's fault."""
    return enable(model, "int4", dtype="f32", hot_tokens=1024, device=device)


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def feed(model, cache, tokens, chunks):
    return torch.cat([model(chunk, past_key_values=cache).logits for chunk in tokens.split(chunks, dim=1)], dim=1)


def generate(model, tokens, cache=None, mask=None, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    options = {"max_new_tokens": 12, "pad_token_id": 0, "output_logits": True, **options}
    torch.manual_seed(0)
    return model.generate(tokens, attention_mask=mask, past_key_values=cache, return_dict_in_generate=True, **options)


def assert_same_generation(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_same_logits(torch.stack(found.logits), torch.stack(expected.logits))


def left_padding(counts, tokens):
    return (torch.arange(tokens) >= torch.tensor(counts)[:, None]).long()
