"""Attention on the caller's own arrays, and merging its results."""

from collections.abc import Iterable
from numbers import Real

import numpy as np

from longfold import _core, _options
from longfold._arrays import Array, results_like, to_native
from longfold._device import Device, device_id, open_if_named
from longfold._tracing import is_traced

_CHANNELS = ("q_bias", "k_bias", "v_bias", "k_scale", "v_scale")


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    layout: str = "bhsd",
    causal: bool = False,
    scale: float | None = None,
    mask: Array | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sink_logits: Array | None = None,
    kv_lengths: Iterable[int] | None = None,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    v_bias: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    return_lse: bool = False,
    device: Device | str = "auto",
) -> Array:
    """softmax(q k^T * scale) v: the output, or with `return_lse` also the float32 log-sum-exp. It has no gradient.

    `layout` orders the axes, as in "bhsd", "bshd" or "shd". `causal` lines the last query up with the last live key.
    `mask` broadcasts to [batch, heads, queries, keys]; True means visible, and floats are added to the scores.
    Attention sees q + q_bias, k * k_scale + k_bias and v * v_scale + v_bias; each is a number, a flat array, or
    broadcasts to [heads, dim]. k and v may be int8, with their scales. A query that sees no key gets zeros.
    """
    arrays = q, k, v, mask, sink_logits, kv_lengths, [q_bias, k_bias, v_bias, k_scale, v_scale]
    options = layout, bool(causal), scale, window, softcap, device_id(device), bool(return_lse)
    if is_traced(q):
        from longfold.ops import traced_attention

        return traced_attention(*arrays, *options)
    return attend(*arrays, *options)


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    sink_logits: Array | None,
    kv_lengths: Iterable[int] | None,
    channels: list[Array | None],
    layout: str,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    device: str,
    return_lse: bool,
) -> Array:
    """`attention` on real arrays. `channels` are those that `_CHANNELS` names."""
    named = zip(_CHANNELS, channels, strict=True)
    arrays = {name: to_native(name, _with_an_axis(value)) for name, value in named if value is not None}
    if mask is not None:
        arrays["mask"] = to_native("mask", _with_an_axis(mask), "bool")
    result = _core.attention(
        to_native("q", q),
        to_native("k", k, "int8"),
        to_native("v", v, "int8"),
        _options.text("layout", layout),
        causal,
        _options.optional_integer("window", window, 64),
        None if kv_lengths is None else _options.integers("kv_lengths", kv_lengths),
        arrays,
        _options.scores(scale, softcap, sink_logits, return_lse),
        open_if_named(device),
    )
    return results_like(q, result, return_lse)


def merge(outs: Iterable[Array], lses: Iterable[Array], *, device: Device | str = "auto") -> tuple[Array, Array]:
    """The output and log-sum-exp over the union of disjoint sets of keys, from those over each.

    Each argument is a list of arrays, or one array with the parts on its first axis.
    """
    outputs, sums = _parts("outs", outs), _parts("lses", lses)
    if len(outputs) != len(sums):
        raise ValueError(f"merge: there are {len(outputs)} outputs but {len(sums)} log-sum-exps")
    if outputs and is_traced(outputs[0]):
        from longfold.ops import merge as operator

        out, lse = operator([x.detach() for x in outputs], [x.detach() for x in sums], device_id(device))
        return out, lse
    return merge_parts(outputs, sums, device)


def merge_parts(outs: list[Array], lses: list[Array], device: Device | str) -> tuple[Array, Array]:
    """`merge` on real arrays."""
    parts = [(to_native("outs", out), to_native("lses", lse)) for out, lse in zip(outs, lses, strict=True)]
    result = _core.merge(parts, open_if_named(device))
    out, lse = results_like(outs[0], result, return_lse=True)
    return out, lse


def _parts(name: str, parts: Iterable[Array]) -> list[Array]:
    if not isinstance(parts, Iterable):
        raise TypeError(f"{name} must be a list of arrays or a stack of them, not {type(parts).__name__}")
    return list(parts)


def _with_an_axis(value: Array) -> Array:
    if isinstance(value, Real):
        return np.array([value], np.bool_ if isinstance(value, bool) else np.float32)
    return value[None] if getattr(value, "ndim", None) == 0 else value
