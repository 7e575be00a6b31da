"""Runs the gated delta rule layers of a hybrid model on Longfold's kernel.

Each such layer has its own wrapper of each kernel, whose `forward` Transformers' `kernelize` replaces. So does this.
"""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch

import longfold as lf
from longfold._device import device_id

_KERNEL_NAMES = ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule")
# A layer hands its kernel every keyword of the model's call. These would change flash-linear-attention's result.
_OTHER_RULES = ("scale", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval", "state_v_first")


def _kernel(
    device: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **model_arguments: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    for name in _OTHER_RULES:
        if model_arguments.get(name):
            raise ValueError(f"Longfold does not serve {name} in a model's linear-attention layers")
    if cu_seqlens is not None:
        raise ValueError(
            "Longfold does not serve packed sequences (cu_seq_lens_q) in a model: "
            "Transformers' convolution would mix them; pad them into a batch"
        )
    return lf.gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        device=device,
    )


@functools.cache
def _forward_on(device: str) -> Callable[..., Any]:
    """torch.compile follows only a plain function here, and pickle finds that by its name."""

    def forward(wrapper: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _kernel(device, *args, **kwargs)

    forward.__qualname__ = f"_by_device.{device}"
    return forward


class _ByDevice:
    def __getattr__(self, device: str) -> Callable[..., Any]:
        if device.startswith("_"):
            raise AttributeError(device)
        return _forward_on(device)


_by_device = _ByDevice()


def delta_layers(decoder: torch.nn.Module) -> list[Any]:
    return [module for module in decoder.modules() if _wrappers(module)]


def install(decoder: torch.nn.Module, devices: Sequence[lf.Device | str]) -> None:
    """`devices` has an entry for each layer."""
    for layer in delta_layers(decoder):
        for wrapper in _wrappers(layer):
            vars(wrapper).setdefault("_before_longfold", vars(wrapper).get("forward"))
            wrapper.forward = MethodType(_forward_on(device_id(devices[layer.layer_idx])), wrapper)


def uninstall(decoder: torch.nn.Module) -> None:
    for wrapper in (wrapper for layer in delta_layers(decoder) for wrapper in _wrappers(layer)):
        if "_before_longfold" in vars(wrapper):
            del wrapper.forward
            if (earlier := vars(wrapper).pop("_before_longfold")) is not None:
                wrapper.forward = earlier


def _wrappers(layer: torch.nn.Module) -> list[Any]:
    return [x for x in vars(layer).get("_kernel_funcs", {}).values() if x.kernel_layer_name in _KERNEL_NAMES]
