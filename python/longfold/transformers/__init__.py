"""Run a Transformers model over a compressed cache, and its linear-attention layers on Longfold's delta rule.

```python
cache = longfold.transformers.enable(model, "int4")
model.generate(**inputs, past_key_values=cache)
```
"""

try:
    import torch
    from transformers import PreTrainedModel
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"longfold.transformers needs {error.name}: pip install 'longfold[transformers]'", name=error.name
    ) from error

import longfold as lf
from longfold import _options
from longfold._device import device_id
from longfold.transformers import _linear, _prompts, _routing
from longfold.transformers._cache import CompressedCache
from longfold.transformers._geometry import Geometry
from longfold.transformers._rope import layer_rope

__all__ = ["CompressedCache", "disable", "enable"]


def enable(
    model: PreTrainedModel,
    format: str = "int4",
    *,
    keys: str | list[str] | None = None,
    values: str | list[str] | None = None,
    device: lf.Device | str | list[lf.Device | str] = "auto",
    dtype: str | None = None,
    hot_tokens: int = 128,
    exact_prefix: int = 4,
    seed: int = 0,
) -> CompressedCache:
    """Prepare `model` to attend through Longfold, and return an empty cache to pass as `past_key_values`.

    Calls with any other cache, or none, attend as they did before. Call `enable` again for another cache.
    Linear-attention layers use `longfold.gated_delta_rule` in every call, training included.

    Args:
        model: A Llama, Qwen2, Qwen3, Qwen3-Next, Qwen3.5 or GPT-2 model, on the CPU or on CUDA GPUs.
        format: The format of keys and values, one of `longfold.FORMATS`.
        keys: The format of keys, if it differs; or a list with one for each layer.
        values: The same for values.
        device: Where the cache lives and the kernels run; or a list with one for each layer. For a layer on a CUDA
            GPU, "auto" is that GPU.
        dtype: The type of the tokens kept exact. By default "bf16" for a bfloat16 model, and "f16" for others.
        hot_tokens: At least this many of the newest tokens stay exact.
        exact_prefix: At least this many of the first tokens stay exact.
        seed: Of the formats' rotation.

    Raises:
        ValueError: The model cannot be served, or an option is wrong. The model is left as it was.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"enable: model must be a Transformers PreTrainedModel, not {type(model).__name__}")
    geometry = Geometry.of(model.config)
    if model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"enable: the model is on {model.device}, but Longfold takes PyTorch tensors on the CPU or CUDA"
        )
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"enable: the model is in {model.dtype}, but Longfold takes float32, float16 and bfloat16")
    if dtype is None:
        dtype = "bf16" if model.dtype == torch.bfloat16 else "f16"

    decoder = _decoder(model)
    key_formats = _options.per_layer("keys", format if keys is None else keys, geometry.layers)
    with_basis = [name for name in lf.FORMATS if name.startswith("basis-")]
    ropes = [
        layer_rope(decoder, layer) if name in with_basis and layer not in geometry.linear_layers else None
        for layer, name in enumerate(key_formats)
    ]
    devices = _layer_devices(decoder, _options.per_layer("device", device, geometry.layers))
    pages = lf.Cache(
        layers=geometry.layers,
        kv_heads=geometry.kv_heads,
        head_dim=geometry.head_dim,
        window=list(geometry.windows),
        rope=ropes,
        keys=key_formats,
        values=format if values is None else values,
        device=devices,
        dtype=dtype,
        hot_tokens=hot_tokens,
        exact_prefix=exact_prefix,
        seed=seed,
    )
    linear_forwards = _linear.prepare(decoder, devices, len(geometry.linear_layers))
    _routing.install(decoder, geometry)
    _linear.install(linear_forwards)
    _prompts.install(model)
    return CompressedCache(pages, geometry)


def disable(model: PreTrainedModel) -> None:
    """Undo `enable`. A model that is not enabled is left alone."""
    _routing.uninstall(_decoder(model))
    _linear.uninstall(_decoder(model))
    _prompts.uninstall(model)


def _layer_devices(decoder: torch.nn.Module, named: list[lf.Device | str]) -> list[lf.Device | str]:
    """A layer on a CUDA GPU can use only that GPU, since its tensors are read where they lie."""
    devices = list(named)
    for module in decoder.modules():
        layer, weight = getattr(module, "layer_idx", None), next(module.parameters(), None)
        if not isinstance(layer, int) or weight is None or not weight.is_cuda:
            continue
        if named[layer] not in ("auto", "cuda") and device_id(named[layer]) != str(weight.device):
            raise ValueError(
                f"enable: layer {layer} is on {weight.device}, so its cache cannot be on {device_id(named[layer])}"
            )
        devices[layer] = str(weight.device)
    return devices


def _decoder(model: PreTrainedModel) -> torch.nn.Module:
    """Of a multimodal model, the part that reads text."""
    return getattr(model.base_model, "language_model", model.base_model)
