"""The gated delta rule and its gradients, with the arguments of flash-linear-attention's."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from longfold import _options
from longfold._arrays import Array, is_torch
from longfold._delta_rule import kernels, pieces
from longfold._delta_rule.kernels import Inputs, Options
from longfold._device import Device


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Iterable[int] | None = None,
    cu_seqlens_cpu: Iterable[int] | None = None,
    chunk_indices: Array | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,  # noqa: N803
    dt_bias: Array | None = None,
    gk: Array | None = None,
    gv: Array | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    device: Device | str = "auto",
) -> tuple[Array, ...]:
    """The output, shaped like v, and the float32 final state or None. Differentiable if q is a PyTorch tensor.

    For each head and token in turn: S = exp(g) S;  S += beta k (v - S^T k)^T;  out = scale S^T q.

    It stands in for flash-linear-attention's `chunk_gated_delta_rule`, whose order of arguments it has, and for its
    `fused_recurrent_gated_delta_rule`.

    Args:
        q: [batch, tokens, key_heads, key_dim]
        k: The same.
        v: [batch, tokens, heads, value_dim]
        g: [batch, tokens, heads]: the logarithm of the decay. None for no decay.
        beta: [batch, tokens, heads], or the shape of v. None for ones.
        scale: None for key_dim ** -0.5.
        initial_state: [sequences, heads, key_dim, value_dim]. None for zeros.
        output_final_state: Whether to return the state after each sequence.
        use_qk_l2norm_in_kernel: Whether each row of q and k is first normalised.
        use_beta_sigmoid_in_kernel: Whether beta first becomes sigmoid(beta).
        allow_neg_eigval: Whether that sigmoid is doubled.
        state_v_first: Whether states are [sequences, heads, value_dim, key_dim].
        cu_seqlens: Cuts a batch of one into sequences: where each begins, and where the last one ends.
        cu_seqlens_cpu: Not needed, like `chunk_indices` and `disable_recompute`. They change no result.
        cp_context: Refused.
        return_intermediate_states: Whether the state before each chunk of `chunk_size` tokens is a third result.
        use_graph: Not needed for a CUDA graph. It checks `max_num_seqs`, and gives the third result a fixed shape.
        use_gate_in_kernel: Whether g first becomes -exp(A_log) * softplus(g + dt_bias). Both are [heads].
        gk: [batch, tokens, heads, key_dim]: the logarithm of a further decay of each row of the state.
        gv: The same for each column, with the shape of v.
        transpose_state_layout: The former name of `state_v_first`.
        device: Where the kernels run. "auto" is where the arrays are.
    """
    if cp_context is not None:
        raise NotImplementedError("gated_delta_rule has no context parallelism, so cp_context must be None")
    if chunk_size not in (16, 32, 64):
        raise ValueError(f"chunk_size must be 16, 32 or 64, not {chunk_size!r}")
    if transpose_state_layout is not None:
        if state_v_first:
            raise ValueError("transpose_state_layout is the former name of state_v_first; give only one of them")
        warnings.warn("transpose_state_layout is now called state_v_first", DeprecationWarning, stacklevel=2)
        state_v_first = transpose_state_layout
    if is_torch(scale) and getattr(scale, "requires_grad", False):
        raise TypeError("scale gets no gradient; multiply the output by it instead")
    inputs = _inputs(q, k, v, g, beta, initial_state, use_gate_in_kernel, A_log, dt_bias, cu_seqlens)
    options = _rule(scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, device)
    capacity = _graph_chunks(inputs, max_num_seqs, chunk_size) if use_graph and cu_seqlens is not None else 0

    if gk is not None or gv is not None or getattr(beta, "ndim", None) == 4:
        if return_intermediate_states:
            raise ValueError("return_intermediate_states does not go with gk, gv or a beta for each value")
        out, state = pieces.with_channel_gates(_forward, inputs, options, gk, gv)
        return out, state if output_final_state else None
    if not return_intermediate_states:
        return _forward(inputs, options, bool(output_final_state))
    if is_torch(q) and sys.modules["torch"].is_grad_enabled():
        raise ValueError("return_intermediate_states has no gradients; call it under torch.no_grad()")
    results = _forward(inputs, options, bool(output_final_state))
    return *results, pieces.states_before_chunks(_forward, inputs, options, chunk_size, capacity)


def gated_delta_rule_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array | None,
    grad_out: Array,
    *,
    grad_final_state: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Iterable[int] | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,  # noqa: N803
    dt_bias: Array | None = None,
    device: Device | str = "auto",
) -> tuple[Array, ...]:
    """The gradients of q, k, v, g, beta and initial_state, from those of the results of `gated_delta_rule`.

    It takes that call's inputs and options, and needs nothing else from it. With `use_gate_in_kernel`, the gradients of
    A_log and dt_bias follow. The first three have the types of their inputs, and the others are float32. Those of an
    `initial_state` or a `dt_bias` of None are None.
    """
    inputs = _inputs(q, k, v, g, beta, initial_state, use_gate_in_kernel, A_log, dt_bias, cu_seqlens)
    options = _rule(scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, device)
    return kernels.backward(inputs, options, grad_out, grad_final_state)


def _forward(inputs: Inputs, options: Options, output_final_state: bool) -> tuple[Array, Array | None]:
    if is_torch(inputs.q):
        # The import registers the operator. torch.compile runs an import for real, so a first call may be compiled.
        from longfold._delta_rule.pytorch import differentiable_forward

        return differentiable_forward(inputs, options, output_final_state)
    if any(getattr(array, "requires_grad", False) for array in inputs):
        raise TypeError("an input requires a gradient, so q must be a PyTorch tensor too")
    return kernels.forward(inputs, options, output_final_state)


def _inputs(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array | None,
    initial_state: Array | None,
    has_gate: bool,
    a_log: Array | None,
    dt_bias: Array | None,
    cu_seqlens: Any,
) -> Inputs:
    if not has_gate:
        a_log = dt_bias = None
    elif a_log is None or g is None:
        raise ValueError("use_gate_in_kernel needs both g and A_log")
    g = _for_each_head(v, 0) if g is None else g
    beta = _for_each_head(v, 1) if beta is None else beta
    return Inputs(q, k, v, g, beta, initial_state, a_log, dt_bias, cu_seqlens)


def _rule(scale: Any, norm: Any, sigmoid: Any, doubled: Any, v_first: Any, device: Device | str) -> Options:
    factor = _options.optional_number("scale", scale)
    return Options(factor, bool(norm), bool(sigmoid), bool(doubled), bool(v_first), device)


def _for_each_head(v: Array, value: int) -> Array:
    if is_torch(v):
        return v.new_full((), value).expand(v.shape[:3])
    if not hasattr(v, "shape"):
        raise TypeError(f"g and beta may be None only if v has a shape, which a {type(v).__name__} has not")
    return np.full(v.shape[:3], value, np.float32)


def _graph_chunks(inputs: Inputs, max_num_seqs: int | None, chunk_size: int) -> int:
    """The most chunks that any packing of these tokens into these sequences has."""
    sequences = len(inputs.cu_seqlens) - 1
    if max_num_seqs not in (None, sequences):
        raise ValueError(
            f"max_num_seqs is {max_num_seqs}, but cu_seqlens has {sequences} sequences; fill it with its last entry"
        )
    return int(-(-inputs.q.shape[1] // chunk_size) + sequences - 1)
