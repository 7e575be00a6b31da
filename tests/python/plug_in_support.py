"""What the tests of the Transformers plug-in share."""

from contextlib import contextmanager
from unittest import mock

import torch

from longfold.transformers import enable
from longfold.transformers._admission import text_decoder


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


@contextmanager
def columns_read(model):
    """A list of how many columns each forward pass has read. A new hook would make `generate` read them all."""
    decoder, widths = text_decoder(model), []
    first_block = (decoder.h if hasattr(decoder, "h") else decoder.layers)[0]
    call = first_block._call_impl

    def counted(hidden, *args, **kwargs):
        widths.append(hidden.shape[1])
        return call(hidden, *args, **kwargs)

    with mock.patch.object(first_block, "_call_impl", counted):
        yield widths


def left_padding(counts, tokens):
    return (torch.arange(tokens) >= torch.tensor(counts)[:, None]).long()
