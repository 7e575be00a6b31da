"""Calls the native kernels on arrays of any kind. Autograd sees nothing of it."""

from collections.abc import Iterable

from longfold import _core, _options
from longfold._arrays import Array, from_native, to_native
from longfold._device import Device, open_if_named


def forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    cu_seqlens: Iterable[int] | None,
    scale: float | None,
    use_qk_l2norm: bool,
    device: Device | str,
    output_final_state: bool,
) -> tuple[Array, Array | None]:
    out, state = _core.gated_delta_rule(
        _native_arrays(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state),
        _native_options(scale, output_final_state, use_qk_l2norm, cu_seqlens, device),
    )
    return from_native(out, q), None if state is None else from_native(state, q)


def backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    cu_seqlens: Iterable[int] | None,
    scale: float | None,
    use_qk_l2norm: bool,
    device: Device | str,
    grad_out: Array,
    grad_final_state: Array | None,
) -> tuple[Array, Array, Array, Array, Array, Array | None]:
    gradients = _core.gated_delta_rule_backward(
        _native_arrays(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state)
        | _native_arrays(grad_out=grad_out, grad_final_state=grad_final_state),
        _native_options(scale, False, use_qk_l2norm, cu_seqlens, device),
    )
    dq, dk, dv, dg, dbeta, dstate = (None if x is None else from_native(x, q) for x in gradients)
    return dq, dk, dv, dg, dbeta, dstate


def _native_arrays(**arrays: Array) -> dict[str, object]:
    """Only a state may be None."""
    for name, x in arrays.items():
        if name.endswith("_state") and getattr(x, "is_cuda", False) and x.is_floating_point() and x.itemsize == 2:
            arrays[name] = x.float()  # The native module would widen it on the host.
    return {name: to_native(name, x) for name, x in arrays.items() if x is not None or not name.endswith("_state")}


def _native_options(
    scale: float | None, final_state: bool, use_qk_l2norm: bool, cu_seqlens: Iterable[int] | None, device: Device | str
) -> "_core._DeltaOptions":
    starts = None if cu_seqlens is None else _options.integers("cu_seqlens", cu_seqlens)
    factor = _options.optional_number("scale", scale)
    return factor, bool(final_state), bool(use_qk_l2norm), starts, open_if_named(device)
