"""The kernels as PyTorch operators, for autograd and torch.compile.

An operator cannot return None, so a state that is not wanted is a tensor with no elements. Results are made
contiguous, as their fakes are: on a GPU, a row of an odd size has a spare element.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from longfold import _options
from longfold._arrays import Array, from_native, to_native
from longfold._delta_rule import kernels
from longfold._device import Device, device_id, open_device

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, "
    "float? scale, bool use_qk_l2norm, str device"
)


def differentiable_forward(
    q: Tensor,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    cu_seqlens: Any,
    scale: float | None,
    use_qk_l2norm: bool,
    device: Device | str,
    output_final_state: bool,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = _tensor("q", q, q), _tensor("k", k, q), _tensor("v", v, q)
    # Autocast leaves some results in float32, such as normalised keys. The gates and the state keep their precision.
    if not q.is_meta and torch.is_autocast_enabled(q.device.type) and not q.dtype == k.dtype == v.dtype:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if cu_seqlens is not None and not isinstance(cu_seqlens, Tensor):
        is_symbolic = torch.compiler.is_compiling()
        cu_seqlens = torch.as_tensor(cu_seqlens if is_symbolic else _options.integers("cu_seqlens", cu_seqlens))
    out, state = (_forward if cu_seqlens is None else _packed_forward)(
        q,
        k,
        v,
        _tensor("g", g, q),
        _tensor("beta", beta, q),
        None if initial_state is None else _tensor("initial_state", initial_state, q),
        cu_seqlens if cu_seqlens is None or q.is_cuda else cu_seqlens.to(q.device),  # The host reads them.
        _options.optional_number("scale", scale),
        bool(use_qk_l2norm),
        device_id(device),
        bool(output_final_state),
    )
    return out, state if output_final_state else None


def _tensor(name: str, array: Array, q: Tensor) -> Tensor:
    """An array of another kind is copied. Meta tensors pass if q is one, and give only shapes."""
    if not isinstance(array, Tensor):
        copy: Tensor = from_native(open_device("cpu").upload(to_native(name, array)), q)
        return copy
    if array.device.type not in ("cpu", "cuda") and not (array.is_meta and q.is_meta):
        raise TypeError(f"{name} must be in host or CUDA memory, not on {array.device}")
    if forward_ad.unpack_dual(array).tangent is not None:  # PyTorch would drop the tangent without a word.
        raise RuntimeError(f"gated_delta_rule has no forward-mode derivative, but {name} has a tangent")
    return array


def _or_empty(state: Tensor | None, q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=torch.float32) if state is None else state.contiguous()


def _run_forward(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    out, state = kernels.forward(q, *arguments)
    return out.contiguous(), _or_empty(state, q)


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, _, cu_seqlens, *_, output_final_state = arguments
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
    state_shape = (sequences, v.shape[-2], k.shape[-1], v.shape[-1]) if output_final_state else (0,)
    return q.new_empty(v.shape), q.new_empty(state_shape, dtype=torch.float32)


def _run_backward(q: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *gradients, state = kernels.backward(q, *arguments)
    return *(x.contiguous() for x in gradients), _or_empty(state, q)


def _backward_shapes(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    in_float32 = (q.new_empty(x.shape, dtype=torch.float32) for x in (g, beta, _or_empty(initial_state, q)))
    return *(q.new_empty(x.shape) for x in (q, k, v)), *in_float32


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, scale, use_qk_l2norm, device, ctx.has_final_state = inputs
    ctx.save_for_backward(*tensors)
    ctx.options = scale, use_qk_l2norm, device


def _differentiate(backward: Any, ctx: Any, grad_out: Tensor, grad_final_state: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd gives each gradient the type of its input."""
    gradients = backward(*ctx.saved_tensors, *ctx.options, grad_out, grad_final_state if ctx.has_final_state else None)
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise RuntimeError("gated_delta_rule has no double backward: its gradients cannot be differentiated again")


def _register(name: str, *tags: torch.Tag) -> Any:
    """The operator of that name, which gets one for its gradients."""
    define: Any = functools.partial(torch.library.custom_op, mutates_args=(), tags=tags)
    forward = define(name, _run_forward, schema=f"({_INPUTS}, bool output_final_state) -> (Tensor, Tensor)")
    gradients = ", ".join(["Tensor"] * 6)
    schema = f"({_INPUTS}, Tensor grad_out, Tensor? grad_final_state) -> ({gradients})"
    backward = define(f"{name}_backward", _run_backward, schema=schema)
    forward.register_fake(_forward_shapes)
    backward.register_fake(_backward_shapes)
    forward.register_autograd(functools.partial(_differentiate, backward), setup_context=_keep_inputs)
    backward.register_autograd(_refuse_second_derivative)
    return forward


_forward = _register("longfold::gated_delta_rule")
# The host reads cu_seqlens, so a CUDA graph would go on with the first packing that it saw.
_packed_forward = _register("longfold::gated_delta_rule_uncaptured", torch.Tag.cudagraph_unsafe)
