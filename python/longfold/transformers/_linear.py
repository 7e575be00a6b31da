"""Runs the linear-attention layers of a hybrid model on Longfold's delta rule.

Such a layer finds its kernels among the globals of its Python module, which every model shares. So each layer gets a
`forward` of its own: Transformers' code, over a copy of those globals that names our kernel.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch

import longfold as lf

_KERNEL_NAMES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
# A layer hands its kernel every keyword of the model's call. These would change flash-linear-attention's result.
_OTHER_RULES = ("scale", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval", "state_v_first")


def _kernel(
    device: lf.Device | str,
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


def _with_globals(function: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """A copy of `function`, and of the decorators around it, that sees `replacements` among its globals."""
    inner = getattr(function, "__wrapped__", None)
    names, cells = function.__globals__, function.__closure__ or ()
    if inner is None:
        # With the module's name in them, torch.compile would look these globals up in the module itself.
        names = {name: value for name, value in names.items() if name != "__name__"} | replacements
    elif any(cell.cell_contents is inner for cell in cells):
        cells = tuple(CellType(_with_globals(inner, replacements)) if c.cell_contents is inner else c for c in cells)
    else:
        raise ValueError(f"enable: {function.__qualname__} has a decorator that Longfold cannot see through")
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _LinearForward:
    """Stands in for a layer's `forward`. It is a class, not a closure, so that a copied model gets its own."""

    def __init__(self, layer: torch.nn.Module, device: lf.Device | str) -> None:
        self.layer = layer
        self.device = device
        self.function = _with_globals(
            type(layer).forward, dict.fromkeys(_KERNEL_NAMES, functools.partial(_kernel, device))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.layer, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LinearForward, (self.layer, self.device)


def prepare(decoder: torch.nn.Module, devices: Sequence[lf.Device | str], count: int) -> list[_LinearForward]:
    """A `forward` for each of the `count` linear layers, on its entry of `devices`. Nothing changes until `install`."""
    layers = _linear_layers(decoder)
    if len(layers) != count:
        raise ValueError(
            f"enable: {type(decoder).__name__} has {len(layers)} of Transformers' linear-attention modules "
            f"for {count} such layers"
        )
    for layer in layers:
        name = type(layer).__name__
        if "forward" in vars(layer) and not isinstance(layer.forward, _LinearForward):
            raise ValueError(f"enable: something else has replaced the forward of a {name}; undo that first")
        if not set(_KERNEL_NAMES) <= set(inspect.unwrap(type(layer).forward).__code__.co_names):
            raise ValueError(f"enable: {name} does not call {' and '.join(_KERNEL_NAMES)}, which Longfold replaces")
    return [_LinearForward(layer, devices[layer.layer_idx]) for layer in layers]


def install(forwards: Sequence[_LinearForward]) -> None:
    for forward in forwards:
        vars(forward.layer)["forward"] = forward


def uninstall(decoder: torch.nn.Module) -> None:
    for layer in _linear_layers(decoder):
        if isinstance(layer.forward, _LinearForward):
            del vars(layer)["forward"]


def _linear_layers(decoder: torch.nn.Module) -> list[Any]:
    return [
        module
        for module in decoder.modules()
        if type(module).__name__.endswith("GatedDeltaNet")
        and type(module).__module__.startswith("transformers.models.")
    ]
