"""`attention` against ONNX Runtime's GroupQueryAttention and MultiHeadAttention, run on its CPU provider."""

import numpy as np
import pytest
from array_kinds import normal, relative_error
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.parametrize("device", ["cpu", "webgpu"])

BATCH, HEADS, KV_HEADS, DIM, KEYS = 3, 4, 2, 16, 150
INPUTS = {
    "GroupQueryAttention": [
        *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
        *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale"),
    ],
    "MultiHeadAttention": ["query", "key", "value", "bias", "key_padding_mask", "attention_bias"],
}
SINKS = np.array([-2, 0.5, 3, 6], np.float32)


def run_operator(operator, outputs, **arguments):
    """Arrays among the `arguments` are the operator's inputs, and the rest its attributes."""
    inputs = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    attributes = {name: value for name, value in arguments.items() if name not in inputs}
    names = [name if name in inputs else "" for name in INPUTS[operator]]
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain="com.microsoft", **attributes)],
        operator,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return runtime.run(outputs, inputs)


def join_heads(x):
    return x.reshape(*x.shape[:2], -1)


def group_query_attention(q, lengths, past_key, past_value, **arguments):
    """The output, and the buffers once the operator has put the new tokens at the end of each row's live ones.

    All are [batch, tokens, heads, dim].
    """
    key, value = (normal(*q.shape[:2], KV_HEADS * DIM, seed=seed).astype(q.dtype) for seed in (4, 5))
    out, k, v = run_operator(
        "GroupQueryAttention",
        ["output", "present_key", "present_value"],
        query=join_heads(q),
        key=key,
        value=value,
        past_key=past_key,
        past_value=past_value,
        seqlens_k=np.array(lengths, np.int32) - 1,
        total_sequence_length=np.array(max(lengths), np.int32),
        num_heads=HEADS,
        kv_num_heads=KV_HEADS,
        **arguments,
    )
    return out.reshape(q.shape), k.swapaxes(1, 2), v.swapaxes(1, 2)


def past(dtype, batch=BATCH):
    return [normal(batch, KV_HEADS, KEYS, DIM, seed=seed).astype(dtype) for seed in (2, 3)]


GROUP_QUERY_OPTIONS = {
    "plain": ({}, {}),
    "scale": ({"scale": 0.4}, {"scale": 0.4}),
    "bidirectional": ({"causal": 0}, {"causal": False}),
    "window": ({"local_window_size": 7}, {"window": 7}),
    "softcap": ({"softcap": 1.5}, {"softcap": 1.5}),
    "head_sink": ({"head_sink": SINKS}, {"sink_logits": SINKS}),
    "smooth_softmax": ({"smooth_softmax": 1}, {"sink_logits": [0] * HEADS}),
    "together": (
        {"local_window_size": 66, "softcap": 2.0, "head_sink": SINKS},
        {"window": 66, "softcap": 2.0, "sink_logits": SINKS},
    ),
}
STEPS = {"prompt": (70, [70, 70, 70]), "chunk": (20, [131]), "decode": (1, [KEYS, 65, 1])}


@pytest.mark.parametrize(("theirs", "ours"), GROUP_QUERY_OPTIONS.values(), ids=GROUP_QUERY_OPTIONS)
@pytest.mark.parametrize(("queries", "lengths"), STEPS.values(), ids=STEPS)
def test_group_query_attention(device, queries, lengths, theirs, ours):
    q = normal(len(lengths), queries, HEADS, DIM, seed=1)
    want, k, v = group_query_attention(q, lengths, *past(np.float32, len(lengths)), **theirs)
    out = lf.attention(q, k, v, layout="bshd", kv_lengths=lengths, **{"causal": True} | ours, device=device)
    assert relative_error(out, want) <= KERNEL_BOUNDS["float32"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_group_query_attention_with_a_bias(device, dtype):
    queries, lengths = STEPS["decode"]
    q, bias = normal(BATCH, queries, HEADS, DIM, seed=1).astype(dtype), normal(1, HEADS, queries, KEYS).astype(dtype)
    want, k, v = group_query_attention(q, lengths, *past(dtype), attention_bias=bias)
    out = lf.attention(q, k, v, layout="bshd", causal=True, kv_lengths=lengths, mask=bias, device=device)
    assert relative_error(out, want) <= KERNEL_BOUNDS[dtype]


@pytest.mark.parametrize(("mode", "shape"), [("PER_TENSOR", (1,)), ("PER_CHANNEL", (1, KV_HEADS, 1, DIM))])
def test_group_query_attention_over_an_int8_cache(device, mode, shape):
    queries, lengths = STEPS["decode"]
    q = normal(BATCH, queries, HEADS, DIM, seed=1)
    k_scale, v_scale = np.random.default_rng(0).uniform(0.02, 0.04, (2, *shape)).astype(np.float32)
    codes = [np.clip(x * 32, -128, 127).astype(np.int8) for x in past(np.float32)]
    want, k, v = group_query_attention(
        q, lengths, *codes, k_scale=k_scale, v_scale=v_scale, k_quant_type=mode, v_quant_type=mode, kv_cache_bit_width=8
    )
    scales = {"k_scale": k_scale.ravel(), "v_scale": v_scale.ravel()}
    out = lf.attention(q, k, v, layout="bshd", causal=True, kv_lengths=lengths, **scales, device=device)
    assert relative_error(out, want) <= KERNEL_BOUNDS["float32"]


BIASES = {name: normal(HEADS * DIM, seed=seed) for seed, name in enumerate(["q_bias", "k_bias", "v_bias"], 6)}
BIAS = np.concatenate(list(BIASES.values()))
LENGTHS = np.array([KEYS, 64, 1], np.int32)
UNPADDED = normal(BATCH, KEYS, seed=9) > -0.5
ADDED = normal(BATCH, 1, KEYS, KEYS, seed=10)
MULTI_HEAD_OPTIONS = {
    "plain": ({}, {}),
    "scale": ({"scale": 0.4}, {"scale": 0.4}),
    "bias": ({"bias": BIAS}, BIASES),
    "unidirectional": ({"unidirectional": 1}, {"causal": True}),
    "lengths": ({"key_padding_mask": LENGTHS}, {"kv_lengths": LENGTHS}),
    "padding": ({"key_padding_mask": UNPADDED.astype(np.int32)}, {"mask": UNPADDED[:, None, None]}),
    "attention_bias": ({"attention_bias": ADDED}, {"mask": ADDED}),
    "together": (
        {"bias": BIAS, "key_padding_mask": LENGTHS, "attention_bias": ADDED},
        BIASES | {"kv_lengths": LENGTHS, "mask": ADDED},
    ),
}


@pytest.mark.parametrize(("theirs", "ours"), MULTI_HEAD_OPTIONS.values(), ids=MULTI_HEAD_OPTIONS)
def test_multi_head_attention(device, theirs, ours):
    q, k, v = (normal(BATCH, KEYS, HEADS, DIM, seed=seed) for seed in (1, 2, 3))
    inputs = {"query": join_heads(q), "key": join_heads(k), "value": join_heads(v)}
    (want,) = run_operator("MultiHeadAttention", ["output"], **inputs, num_heads=HEADS, **theirs)
    out = lf.attention(q, k, v, layout="bshd", **ours, device=device)
    assert relative_error(join_heads(out), want) <= KERNEL_BOUNDS["float32"]
