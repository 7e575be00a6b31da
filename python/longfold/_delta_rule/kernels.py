"""Calls the native kernels on arrays of any kind. Autograd sees nothing of it."""

from typing import Any, NamedTuple

from longfold import _core, _options
from longfold._arrays import Array, from_native, to_native, type_name
from longfold._device import Device, open_if_named


class Inputs(NamedTuple):
    """All but the last have gradients, in this order."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    initial_state: Array | None
    A_log: Array | None
    dt_bias: Array | None
    cu_seqlens: Any


class Options(NamedTuple):
    scale: float | None
    use_qk_l2norm: bool
    use_beta_sigmoid: bool
    allow_neg_eigval: bool
    state_v_first: bool
    device: Device | str


_REQUIRED = frozenset(["q", "k", "v", "g", "beta", "grad_out"])


def forward(inputs: Inputs, options: Options, output_final_state: bool) -> tuple[Array, Array | None]:
    out, state = _core.gated_delta_rule(*_native(inputs, options, output_final_state))
    return from_native(out, inputs.q), None if state is None else from_native(state, inputs.q)


def backward(
    inputs: Inputs, options: Options, grad_out: Array, grad_final_state: Array | None
) -> tuple[Array | None, ...]:
    """Those of A_log and dt_bias are left out if there is no gate."""
    arguments = _native(inputs, options, False, grad_out=grad_out, grad_final_state=grad_final_state)
    return tuple(None if x is None else from_native(x, inputs.q) for x in _core.gated_delta_rule_backward(*arguments))


def _native(
    inputs: Inputs, options: Options, final_state: bool, **gradients: Array
) -> tuple[dict[str, object], "_core._DeltaOptions"]:
    named = dict(zip(Inputs._fields, inputs, strict=True), **gradients)
    bounds, starts = named.pop("cu_seqlens"), None
    for name in ("initial_state", "grad_final_state"):
        state = named.get(name)
        if getattr(state, "is_cuda", False) and state is not None and state.itemsize == 2 and state.is_floating_point():
            named[name] = state.float()  # The native module would widen it on the host.
    arrays = {name: to_native(name, x) for name, x in named.items() if x is not None or name in _REQUIRED}
    if getattr(bounds, "is_cuda", False) and getattr(inputs.q, "is_cuda", False):
        arrays["cu_seqlens"] = to_native("cu_seqlens", _in_int32(bounds), "int32")
    elif bounds is not None:
        starts = _options.integers("cu_seqlens", bounds)
    return arrays, (options.scale, final_state, *options[1:5], starts, open_if_named(options.device))


def _in_int32(bounds: Array) -> Array:
    """A number beyond that range stays one that is not valid."""
    if type_name(bounds.dtype) not in ("int32", "int64"):
        raise TypeError(f"cu_seqlens on a GPU must be int32 or int64, not {bounds.dtype}")
    return bounds if bounds.itemsize == 4 else bounds.clamp(-1, 2**31 - 1).int()
