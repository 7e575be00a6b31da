"""JavaScript's results and files beside Python's, under Python's names in camel case."""

import base64

import numpy as np
import pytest
import torch
from web_support import camel, encode

import longfold as lf


def calls():
    """By name: the function, its arguments and options, the names of its results, and the bound of their error."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def codes(*shape):
        return torch.randint(-128, 128, shape, generator=generator, dtype=torch.int8)

    scores = {"scale": 0.2, "softcap": 9.0, "sink_logits": [0.5, -1, 2, 0], "return_lse": True}
    masked = {"causal": True, "window": 50, "kv_lengths": [90, 70], "mask": normal(5, 90) > -1, "layout": "bshd"}
    channels = {"q_bias": normal(4, 64), "k_bias": normal(2, 64), "v_bias": normal(2, 64)}
    channels |= {"k_scale": normal(2, 64) / 99, "v_scale": normal(2, 64) / 99}
    index = [[token % 9, token * 7 % 90, token * 11] for token in range(90)]
    basis = [normal(1, 4, 64), normal(9, 2, 64), codes(90, 2, 64), normal(9, 2, 64), codes(90, 2, 64), index]
    delta = [normal(1, 70, 2, 128), normal(1, 70, 2, 128), normal(1, 70, 2, 128), -normal(1, 70, 2).abs() / 9]
    delta.append(normal(1, 70, 2).sigmoid())
    packed = {"initial_state": normal(2, 2, 128, 128), "cu_seqlens": [0, 30, 70], "use_qk_l2norm_in_kernel": True}
    gated = packed | {"use_gate_in_kernel": True, "A_log": normal(2) - 2, "dt_bias": normal(2), "state_v_first": True}
    gated |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    both = ["out", "lse"]
    return {
        "attention": (
            lf.attention,
            [normal(2, 5, 4, 64), codes(2, 90, 2, 64), codes(2, 90, 2, 64)],
            scores | masked | channels,
            both,
            1e-4,
        ),
        "f16_of_odd_size": (lf.attention, [normal(1, 2, 9, 21).half() for _ in "qkv"], {}, ["out"], 2e-3),
        "merge": (
            lf.merge,
            [[normal(5, 3, 21).bfloat16() for _ in "ab"], [normal(5, 3) for _ in "ab"]],
            {},
            both,
            1e-2,
        ),
        "basis": (lf.basis_attention, basis, scores | {"k_scales": normal(90, 2) / 99, "window": 800}, both, 1e-4),
        "delta": (lf.gated_delta_rule, delta, packed | {"output_final_state": True}, ["out", "final_state"], 1e-4),
        "delta_backward": (
            lf.gated_delta_rule_backward,
            [*delta, normal(1, 70, 2, 128)],
            packed | {"grad_final_state": normal(2, 2, 128, 128), "scale": 0.3},
            ["q", "k", "v", "g", "beta", "initial_state"],
            1e-4,
        ),
        "gated_delta": (lf.gated_delta_rule, delta, gated | {"output_final_state": True}, ["out", "final_state"], 1e-4),
        "gated_delta_backward": (
            lf.gated_delta_rule_backward,
            [*delta, normal(1, 70, 2, 128)],
            gated | {"grad_final_state": normal(2, 2, 128, 128)},
            ["q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias"],
            1e-4,
        ),
    }


CALLS = calls()


@pytest.mark.parametrize("name", CALLS)
def test_an_operation(engine, name):
    function, arguments, options, parts, bound = CALLS[name]
    results = function(*arguments, **options, device="reference")
    want = dict(zip(parts, results if len(parts) > 1 else [results], strict=True))
    given = {"name": camel(function.__name__), "args": arguments, "options": options, "want": want, "bound": bound}
    engine("callsLikePython", encode(given))


def exchange_files(engine, formats, tmp_path):
    generator = torch.Generator().manual_seed(0)
    k, v = torch.randn(2, 400, 2, 128, generator=generator)
    k[:, 0, 3] *= 9  # One head gets gains.
    q = torch.randn(1, 8, 128, generator=generator)
    options = {"layers": len(formats), "kv_heads": 2, "head_dim": 128, "keys": formats, "values": formats, "seed": 7}
    options |= {"hot_tokens": 70, "exact_prefix": 2}
    rope = {"theta": 5e5, "interleaved": True}
    sequence = lf.Cache(**options, rope=lf.Rope(**rope), device="reference").sequence()
    layers = range(len(formats))
    for layer in layers:
        sequence.append(layer, k[:300], v[:300])
    path = tmp_path / "cache.safetensors"
    sequence.save(path)
    given = {"file": base64.b64encode(path.read_bytes()).decode(), "options": options | {"rope": rope}}
    given["stored"] = [[torch.as_tensor(side) for side in sequence.read(layer)] for layer in layers]
    given |= {"q": q, "out": [sequence.attend(layer, q) for layer in layers], "k": k[300:], "v": v[300:]}

    answer = engine("continuesPythonsFile", encode(given))
    path.write_bytes(base64.b64decode(answer["file"]))
    loaded = sequence.cache.load(path)
    read = np.frombuffer(base64.b64decode(answer["keys"]), np.float32).reshape(k.shape)
    np.testing.assert_allclose(loaded.read(layers[-1])[0], read, atol=1e-5)
    for layer in layers:
        sequence.append(layer, k[300:], v[300:])
        for got, own, exact in zip(loaded.read(layer), sequence.read(layer), (k.numpy(), v.numpy()), strict=True):
            assert np.linalg.norm(got - exact) <= 1.02 * np.linalg.norm(own - exact), formats[layer]


def test_files_of_every_format_pass_both_ways_on_the_cpu(node, tmp_path):
    exchange_files(node, list(lf.FORMATS), tmp_path)


def test_files_pass_both_ways_on_webgpu(chromium, tmp_path):
    exchange_files(chromium, ["f16", "basis-tq4", "int4"], tmp_path)
