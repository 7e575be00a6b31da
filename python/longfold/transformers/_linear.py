"""Runs the gated delta rule layers of a hybrid model on Longfold's kernel.

Each such layer has its own wrapper of each kernel, whose `forward` Transformers' `kernelize` replaces. So does this.
The samples of a packed batch come as `seq_idx`, which numbers them in each row; see _packing.py. The
convolutions and recurrences of other hybrids are changed only so far as to keep those samples apart.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

import longfold as lf
from longfold._device import device_id
from longfold.transformers._packing import SampleBySample, SamplesAsMask

_KERNEL_NAMES = ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule")
_CONVOLUTION_NAMES = ("causal_conv1d_fn",)
_LAYERS_THAT_DROP_KEYWORDS = ("JambaMambaDecoderLayer",)
# As `self`, it makes a wrapper's own `forward` call Transformers' function, and not look for a layer's replacement.
_NO_LAYER = torch.nn.Module()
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
    seq_idx: torch.Tensor | None = None,
    **model_arguments: Any,
) -> tuple[Any, ...]:
    for name in _OTHER_RULES:
        if model_arguments.get(name):
            raise ValueError(f"Longfold does not serve {name} in a model's linear-attention layers")
    if seq_idx is not None:
        # A decay to zero forgets the sample before. Unlike cu_seqlens, that has a fixed shape and suits any batch.
        g = g.masked_fill(F.pad(seq_idx.diff() != 0, (1, 0)).to(g.device)[..., None], -math.inf)
    elif cu_seqlens is not None:
        raise ValueError("a linear-attention layer that is called by itself needs seq_idx for packed sequences")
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


def _convolve(
    wrapper: Any,
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    **options: Any,
) -> Any:
    """A causal convolution of [rows, channels, tokens] by [channels, taps], in which no tap reaches another sample."""
    if (samples := options.get("seq_idx")) is None:
        if not torch.compiler.is_compiling() and wrapper._before_longfold is not None:
            return wrapper._before_longfold(hidden_states, weight, bias, **options)
        return type(wrapper).forward(_NO_LAYER, hidden_states, weight, bias, **options)
    tokens, taps, dilation = hidden_states.shape[2], weight.shape[1], options.get("dilation", 1)
    reach = (taps - 1) * dilation
    # Channels last, as the projection leaves them and the recurrence reads them.
    padded = F.pad(hidden_states.transpose(1, 2), (0, 0, reach, 0))
    samples = F.pad(samples.to(padded.device), (reach, 0))[..., None]
    out = padded[:, reach:] * weight[:, -1].float()
    for tap in range(taps - 1):
        read = slice(tap * dilation, tap * dilation + tokens)
        out = out + torch.where(samples[:, read] == samples[:, reach:], padded[:, read] * weight[:, tap].float(), 0)
    out = (out if bias is None else out + bias).to(hidden_states.dtype)
    if (activation := options.get("activation")) is not None:
        out = ACT2FN[activation](out)
    return out.transpose(1, 2)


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


def is_hybrid(decoder: torch.nn.Module) -> bool:
    return any(_wrappers(module, _KERNEL_NAMES + _CONVOLUTION_NAMES) for module in decoder.modules())


def install(decoder: torch.nn.Module, devices: Sequence[lf.Device | str]) -> None:
    """`devices` has an entry for each layer."""
    for layer in delta_layers(decoder):
        for wrapper in _wrappers(layer):
            _replace_forward(wrapper, _forward_on(device_id(devices[layer.layer_idx])))
    for module in decoder.modules():
        if type(module).__name__ in _LAYERS_THAT_DROP_KEYWORDS:
            SamplesAsMask.install(module)
        elif _has_other_recurrence(module):
            SampleBySample.install(module)
        else:
            for wrapper in _wrappers(module, _CONVOLUTION_NAMES):
                _replace_forward(wrapper, _convolve)


def uninstall(decoder: torch.nn.Module) -> None:
    for module in decoder.modules():
        SamplesAsMask.uninstall(module)
        SampleBySample.uninstall(module)
    for wrapper in (x for module in decoder.modules() for x in _wrappers(module, _KERNEL_NAMES + _CONVOLUTION_NAMES)):
        if "_before_longfold" in vars(wrapper):
            del wrapper.forward
            if (earlier := vars(wrapper).pop("_before_longfold")) is not None:
                wrapper.forward = earlier


def _has_other_recurrence(layer: torch.nn.Module) -> bool:
    """Each of Transformers' recurrent layers has a convolution, and some have nothing else."""
    if _wrappers(layer) or not _wrappers(layer, _CONVOLUTION_NAMES):
        return False
    return any(not x.kernel_layer_name.startswith("causal_conv1d") for x in vars(layer)["_kernel_funcs"].values())


def _replace_forward(wrapper: Any, forward: Callable[..., Any]) -> None:
    vars(wrapper).setdefault("_before_longfold", vars(wrapper).get("forward"))
    wrapper.forward = MethodType(forward, wrapper)


def _wrappers(layer: torch.nn.Module, names: tuple[str, ...] = _KERNEL_NAMES) -> list[Any]:
    return [x for x in vars(layer).get("_kernel_funcs", {}).values() if x.kernel_layer_name in names]
