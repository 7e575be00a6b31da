"""Attention over the caller's own basis, residuals and index."""

import numpy as np
from numpy.typing import NDArray

from longfold import _core, _options
from longfold._arrays import Array, results_like, to_native
from longfold._device import Device, open_if_named
from longfold._rope import Rope, native_rope


def basis_attention(
    q: Array,
    k_basis: Array,
    k_residuals: Array,
    v_basis: Array,
    v_residuals: Array,
    index: Array,
    *,
    k_scales: Array | None = None,
    v_scales: Array | None = None,
    rope: Rope | None = None,
    query_position: int | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Array | None = None,
    return_lse: bool = False,
    device: Device | str = "auto",
) -> Array:
    """Attention of `q`, [queries, heads, dim] after RoPE: the output, or with `return_lse` also the log-sum-exp.

    Each entry (b, j, p) of `index`, in any order, is a token with the key RoPE_p(k_basis[b] + k_scales[j] *
    k_residuals[j]) and the value v_basis[b] + v_scales[j] * v_residuals[j]. Bases are floats and residuals int8, both
    [rows, kv_heads, dim]; scales are [rows, kv_heads], by default 1 / 127. `query_position` is that of the first query;
    by default the last is at the highest p. Tokens are expanded block by block, unlike those of a `Cache`.
    """
    floats = {"q": q, "k_basis": k_basis, "v_basis": v_basis}
    floats |= {name: scales for name, scales in (("k_scales", k_scales), ("v_scales", v_scales)) if scales is not None}
    arrays = {name: to_native(name, array) for name, array in floats.items()}
    arrays["k_residuals"] = to_native("k_residuals", k_residuals, "int8")
    arrays["v_residuals"] = to_native("v_residuals", v_residuals, "int8")
    result = _core.basis_attention(
        arrays,
        _entries(index),
        _options.scores(scale, softcap, sink_logits, return_lse),
        native_rope(rope),
        _options.optional_integer("query_position", query_position, 64),
        bool(causal),
        _options.optional_integer("window", window, 64),
        open_if_named(device),
    )
    return results_like(q, result, return_lse)


def _entries(index: Array) -> NDArray[np.int64]:
    is_foreign = hasattr(index, "__dlpack__") and not isinstance(index, np.ndarray)
    entries = np.from_dlpack(index) if is_foreign else np.asarray(index)
    if entries.ndim != 2 or entries.shape[1] != 3:
        raise ValueError(f"basis_attention: index must be [tokens, 3], not {list(entries.shape)}")
    if entries.dtype.kind not in "iu":
        raise TypeError(f"index must hold integers, not {entries.dtype}")
    return entries.astype(np.int64)
