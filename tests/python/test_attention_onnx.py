"""`attention` on the test cases of ONNX's Attention operator that ship in the `onnx` package."""

import importlib

import numpy as np
import pytest
from array_kinds import relative_error
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf

onnx = pytest.importorskip("onnx")

# By the end of a case's name. Every other case runs, and fails if it has an input or attribute that is unknown here.
NOT_RUN = {"_expanded": "the data of the case without this ending, for a graph of primitive operators"}
INPUTS = ["q", "k", "v", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"]
OUTPUTS = ["y", "present_key", "present_value", "qk_matmul_output"]
MASKED_SCORES_MODE = 2


def shipped_cases():
    """Importing an operator's module registers its cases. `collect_testcases` would compute those of every operator."""
    importlib.import_module("onnx.backend.test.case.node.attention")
    registered = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return {case.name: case for case in registered if case.name.startswith("test_attention")}


CASES = shipped_cases()
RUN = [name for name in CASES if not name.endswith(tuple(NOT_RUN))]


def by_role(roles, names, arrays):
    """A node leaves the name of an absent input or output empty."""
    assert len(names) <= len(roles)
    return dict(zip([role for role, name in zip(roles, names, strict=False) if name], arrays, strict=True))


def hide(mask, visible):
    if mask is None:
        return visible
    return mask & visible if mask.dtype == bool else np.where(visible, mask, mask.dtype.type(-np.inf))


def visibility(batch, queries, keys, first_position, attn_mask, lengths, causal, left, right):
    """Our options for ONNX's, whose queries start at `first_position` unless `lengths` line them up as ours are."""
    mask = attn_mask
    if mask is not None and mask.shape[-1] < keys:
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = hide(np.pad(mask, padding), np.arange(keys) < mask.shape[-1])
    if lengths is None and causal and first_position + queries <= keys:
        lengths = np.full(batch, first_position + queries)
    first_positions = np.full(batch, first_position) if lengths is None else lengths - queries
    age = first_positions.reshape(batch, 1, 1, 1) + np.arange(queries)[:, None] - np.arange(keys)
    if right >= 0:
        mask = hide(mask, -age <= right)
    if lengths is not None or first_position + queries == keys:
        return {"mask": mask, "kv_lengths": lengths, "causal": causal, "window": left + 1 if left >= 0 else None}
    if causal:
        mask = hide(mask, age >= 0)
    return {"mask": hide(mask, age <= left) if left >= 0 else mask}


def onnx_attention(
    device,
    q,
    k,
    v,
    attn_mask=None,
    past_key=None,
    past_value=None,
    nonpad_kv_seqlen=None,
    *,
    is_causal=0,
    scale=None,
    softcap=0,
    q_num_heads=None,
    kv_num_heads=None,
    left_window_size=-1,
    right_window_size=-1,
    softmax_precision=None,  # Ours is always float32.
    qk_matmul_output_mode=0,
):
    """Y and the log-sum-exp as [batch, heads, queries], from the operator's inputs and attributes."""
    layout = "bhsd" if q.ndim == 4 else "bshd"
    if layout == "bshd":
        q = q.reshape(*q.shape[:2], q_num_heads, -1)
        k, v = (x.reshape(*x.shape[:2], kv_num_heads, -1) for x in (k, v))
    tokens = layout.index("s")
    if past_key is not None:
        k = np.concatenate([np.moveaxis(past_key, 2, tokens), k], axis=tokens)
        v = np.concatenate([np.moveaxis(past_value, 2, tokens), v], axis=tokens)
    options = visibility(
        len(q),
        q.shape[tokens],
        k.shape[tokens],
        0 if past_key is None else past_key.shape[2],
        attn_mask,
        nonpad_kv_seqlen,
        bool(is_causal),
        left_window_size,
        right_window_size,
    )
    out, lse = lf.attention(
        q, k, v, layout=layout, scale=scale, softcap=softcap or None, **options, return_lse=True, device=device
    )
    return (out, lse) if layout == "bhsd" else (out.reshape(*out.shape[:2], -1), lse.swapaxes(1, 2))


@pytest.mark.parametrize("name", RUN)
@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_case(device, name):
    case = CASES[name]
    (node,) = case.model.graph.node
    ((inputs, outputs),) = case.data_sets
    assert node.op_type == "Attention"
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    want = by_role(OUTPUTS, node.output, outputs)

    out, lse = onnx_attention(device, **by_role(INPUTS, node.input, inputs), **attributes)
    assert out.dtype == want["y"].dtype
    assert relative_error(out, want["y"]) <= KERNEL_BOUNDS[str(out.dtype)]
    if out.dtype == np.float32:  # ONNX rounds each step of the others to 16 bits, and its own tolerance expects that.
        np.testing.assert_allclose(out, want["y"], rtol=case.rtol, atol=case.atol)
    if attributes.get("qk_matmul_output_mode") == MASKED_SCORES_MODE:
        want_lse = np.logaddexp.reduce(want["qk_matmul_output"].astype(np.float64), axis=3)
        np.testing.assert_allclose(lse, want_lse, rtol=0, atol=KERNEL_BOUNDS["float32"])


def test_each_case_that_is_not_run_repeats_one_that_is():
    assert len(RUN) >= 93, "onnx 1.23 has that many"
    for name in CASES.keys() - RUN:
        twin = name.removesuffix("_expanded")
        assert twin in RUN
        ((inputs, outputs),), ((twin_inputs, twin_outputs),) = CASES[name].data_sets, CASES[twin].data_sets
        assert [x.tobytes() for x in (*inputs, *outputs)] == [x.tobytes() for x in (*twin_inputs, *twin_outputs)]
