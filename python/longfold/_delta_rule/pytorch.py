"""The kernels as PyTorch operators, for autograd and torch.compile.

An operator cannot return None, so a result that is not wanted is a tensor with no elements. Results are made
contiguous, as their fakes are: on a GPU, a row of an odd size has a spare element.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from longfold import _core, _options
from longfold._arrays import Array, from_native, to_native
from longfold._delta_rule import kernels
from longfold._delta_rule.kernels import Inputs, Options
from longfold._device import device_id, open_device

# The fields of `Inputs`, and then those of `Options`.
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? cu_seqlens, float? scale, bool use_qk_l2norm, bool use_beta_sigmoid, bool allow_neg_eigval, "
    "bool state_v_first, str device"
)
_TENSORS = len(Inputs._fields)
_GRADIENTS = _TENSORS - 1


def differentiable_forward(inputs: Inputs, options: Options, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
    if not torch.compiler.is_compiling() and _needs_no_operator(inputs):
        return kernels.forward(inputs, options, output_final_state)
    q, bounds = inputs.q, inputs.cu_seqlens
    q, k, v = _tensor("q", q, q), _tensor("k", inputs.k, q), _tensor("v", inputs.v, q)
    # Autocast leaves some results in float32, such as normalised keys. The gates and the state keep their precision.
    if not q.is_meta and torch.is_autocast_enabled(q.device.type) and not q.dtype == k.dtype == v.dtype:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    others = [
        x if x is None else _tensor(name, x, q) for name, x in zip(Inputs._fields[3:-1], inputs[3:-1], strict=True)
    ]
    if bounds is not None and not isinstance(bounds, Tensor):
        bounds = torch.as_tensor(bounds if torch.compiler.is_compiling() else _options.integers("cu_seqlens", bounds))
    if bounds is not None and not q.is_cuda:
        bounds = bounds.to(q.device)
    operator = _forward if bounds is None or bounds.is_cuda else _uncaptured_forward
    out, state = operator(q, k, v, *others, bounds, *options[:-1], device_id(options.device), output_final_state)
    return out, state if output_final_state else None


def _needs_no_operator(inputs: Inputs) -> bool:
    """On CUDA, the dispatcher alone takes many times as long as a decoding step."""
    if not inputs.q.is_cuda or not inputs.q.dtype == getattr(inputs.k, "dtype", None) == getattr(
        inputs.v, "dtype", None
    ):
        return False
    records = torch.is_grad_enabled()
    return all(
        x is None or (_core.is_plain_cuda_tensor(x) and not (records and x.requires_grad) and not _has_tangent(x))
        for x in inputs[:-1]
    )


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _tensor(name: str, array: Array, q: Tensor) -> Tensor:
    """An array of another kind is copied. Meta tensors pass if q is one, and give only shapes."""
    if not isinstance(array, Tensor):
        copy: Tensor = from_native(open_device("cpu").upload(to_native(name, array)), q)
        return copy
    if array.device.type not in ("cpu", "cuda") and not (array.is_meta and q.is_meta):
        raise TypeError(f"{name} must be in host or CUDA memory, not on {array.device}")
    if _has_tangent(array):  # PyTorch would drop it without a word.
        raise RuntimeError(f"gated_delta_rule has no forward-mode derivative, but {name} has a tangent")
    return array


def _split(arguments: tuple[Any, ...]) -> tuple[Inputs, Options, tuple[Any, ...]]:
    end = _TENSORS + len(Options._fields)
    return Inputs(*arguments[:_TENSORS]), Options(*arguments[_TENSORS:end]), arguments[end:]


def _or_empty(result: Tensor | None, q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=torch.float32) if result is None else result.contiguous()


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options, (output_final_state,) = _split(arguments)
    out, state = kernels.forward(inputs, options, output_final_state)
    return out.contiguous(), _or_empty(state, inputs.q)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, k, v, *_, cu_seqlens), options, (output_final_state,) = _split(arguments)
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
    dims = (v.shape[-1], k.shape[-1]) if options.state_v_first else (k.shape[-1], v.shape[-1])
    state_shape = (sequences, v.shape[-2], *dims) if output_final_state else (0,)
    return q.new_empty(v.shape, dtype=v.dtype), q.new_empty(state_shape, dtype=torch.float32)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options, upstream = _split(arguments)
    gradients = (*kernels.backward(inputs, options, *upstream), None, None)
    return tuple(_or_empty(x, inputs.q) for x in gradients[:_GRADIENTS])


def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    in_float32 = (q.new_empty(0 if x is None else x.shape, dtype=torch.float32) for x in arguments[: _GRADIENTS - 3])
    return *(q.new_empty(x.shape, dtype=x.dtype) for x in (q, k, v)), *in_float32


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.options, (ctx.has_final_state,) = _split(inputs)
    ctx.save_for_backward(*tensors)


def _differentiate(backward: Any, ctx: Any, grad_out: Tensor, grad_final_state: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd gives each gradient the type of its input."""
    gradients = backward(*ctx.saved_tensors, *ctx.options, grad_out, grad_final_state if ctx.has_final_state else None)
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise RuntimeError("gated_delta_rule has no double backward: its gradients cannot be differentiated again")


def _register(name: str, *tags: torch.Tag) -> Any:
    """The operator of that name, which gets one for its gradients."""
    define: Any = functools.partial(torch.library.custom_op, mutates_args=(), tags=tags)
    forward = define(name, _run_forward, schema=f"({_SCHEMA}, bool output_final_state) -> (Tensor, Tensor)")
    gradients = ", ".join(["Tensor"] * _GRADIENTS)
    schema = f"({_SCHEMA}, Tensor grad_out, Tensor? grad_final_state) -> ({gradients})"
    backward = define(f"{name}_backward", _run_backward, schema=schema)
    forward.register_fake(_forward_shapes)
    backward.register_fake(_backward_shapes)
    forward.register_autograd(functools.partial(_differentiate, backward), setup_context=_keep_inputs)
    backward.register_autograd(_refuse_second_derivative)
    return forward


_forward = _register("longfold::gated_delta_rule")
# For cu_seqlens that the host reads: a CUDA graph would go on with the first packing that it saw.
_uncaptured_forward = _register("longfold::gated_delta_rule_uncaptured", torch.Tag.cudagraph_unsafe)
