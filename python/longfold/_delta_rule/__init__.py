"""The gated delta rule and its gradients."""

from collections.abc import Iterable

from longfold._arrays import Array, is_torch
from longfold._delta_rule import kernels
from longfold._device import Device


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Iterable[int] | None = None,
    device: Device | str = "auto",
) -> tuple[Array, Array | None]:
    """The output, shaped like v, and the float32 final state or None. Differentiable if q is a PyTorch tensor.

    For each head and token in turn: S = exp(g) S;  S += beta k (v - S^T k)^T;  out = scale S^T q.

    q and k are [batch, tokens, key_heads, key_dim], v is [batch, tokens, heads, value_dim], g and beta are
    [batch, tokens, heads], and a state is [sequences, heads, key_dim, value_dim]. `scale` is key_dim ** -0.5 if None.
    `cu_seqlens` cuts a batch of one into sequences: where each begins, and last the number of tokens.
    """
    arguments = (q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, device)
    if getattr(scale, "requires_grad", False):
        raise TypeError("scale gets no gradient; multiply the output by it instead")
    if is_torch(q):
        # The import registers the operator. torch.compile runs an import for real, so a first call may be compiled.
        from longfold._delta_rule.pytorch import differentiable_forward

        return differentiable_forward(*arguments, output_final_state)
    if any(getattr(array, "requires_grad", False) for array in (k, v, g, beta, initial_state)):
        raise TypeError("an input requires a gradient, so q must be a PyTorch tensor too")
    return kernels.forward(*arguments, output_final_state)


def gated_delta_rule_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    grad_out: Array,
    *,
    grad_final_state: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Iterable[int] | None = None,
    device: Device | str = "auto",
) -> tuple[Array, Array, Array, Array, Array, Array | None]:
    """The gradients of q, k, v, g, beta and initial_state, from those of the results of `gated_delta_rule`.

    It takes that call's inputs and options, and needs nothing else from it. The first three gradients have the type
    of q, and the others are float32. The last is None if `initial_state` is.
    """
    arguments = (q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, device)
    return kernels.backward(*arguments, grad_out, grad_final_state)
