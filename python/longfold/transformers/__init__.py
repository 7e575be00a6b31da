"""Run a Transformers model over a compressed cache, and its linear-attention layers on Longfold's delta rule.

```python
cache = longfold.transformers.enable(model, "int4")
model.generate(**inputs, past_key_values=cache)
```
"""

from typing import Any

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
from longfold._formats import Formats, Tiers
from longfold._sizes import parse_bytes
from longfold.transformers import _adapters, _capturable, _generate, _linear, _outer, _routing
from longfold.transformers._batch import Batch
from longfold.transformers._budget import Budget, Planner
from longfold.transformers._cache import CompressedCache
from longfold.transformers._contents import Contents
from longfold.transformers._damage import QualityWarning
from longfold.transformers._geometry import Geometry
from longfold.transformers._recipe import Recipe
from longfold.transformers._rope import layer_rope
from longfold.transformers._scoring import TextScore, predict, score

__all__ = ["CompressedCache", "QualityWarning", "TextScore", "disable", "enable", "predict", "score"]


def enable(
    model: torch.nn.Module,
    format: str | None = None,
    *,
    keys: str | list[str] | None = None,
    values: str | list[str] | None = None,
    device: lf.Device | str | list[lf.Device | str] = "auto",
    dtype: str | None = None,
    hot_tokens: int = 128,
    exact_prefix: int = 4,
    seed: int = 0,
    memory_budget: int | str | None = None,
    max_tokens: int | None = None,
    group: Any = None,
    cuda_graphs: bool | None = None,
) -> CompressedCache:
    """Prepare `model` to attend through Longfold, and return an empty cache to pass as `past_key_values`.

    Calls with any other cache, or none, attend as they did before. Call `enable` again for another cache.
    Linear-attention layers use `longfold.gated_delta_rule` in every call, training included.

    Args:
        model: A Llama, Mistral, Phi-3, Gemma 2 or 3, gpt-oss, GPT-2, Qwen2, Qwen3, Qwen3-Next or Qwen3.5 model, on
            the CPU or on CUDA GPUs; or a PEFT model around one.
        format: The format of keys and values, one of `longfold.FORMATS`. By default "int4".
        keys: The format of keys, if it differs; or a list with one for each layer.
        values: The same for values.
        device: Where the cache lives and the kernels run; or a list with one for each layer. For a layer on a CUDA
            GPU, "auto" is that GPU.
        dtype: The type of the tokens kept exact. By default "bf16" for a bfloat16 model, and "f16" for others.
        hot_tokens: At least this many of the newest tokens stay exact.
        exact_prefix: At least this many of the first tokens stay exact.
        seed: Of the formats' rotation.
        memory_budget: In place of formats: the most that the cache may take, in bytes or as in "2GB". Each prompt that
            starts the cache is measured, and each layer gets the formats that do the least harm.
        max_tokens: The longest that a sequence may grow under the budget. By default, the model's context.
        group: A process group, such as `torch.distributed.group.WORLD`, whose ranks share out the compressed pages.
        cuda_graphs: Whether `generate` replays the decoder's steps from a CUDA graph. By default it does wherever that
            gives the same results. True refuses what cannot be captured, and skips the hooks within the decoder.

    Raises:
        ValueError: The model cannot be served, or an option is wrong. The model is left as it was.
    """
    _adapters.refuse_prefix_tuning(model)
    model = _adapters.unwrapped(model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"enable: model must be a Transformers PreTrainedModel, not {type(model).__name__}")
    geometry = Geometry.of(model.config)
    if model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"enable: the model is on {model.device}, but Longfold takes PyTorch tensors on the CPU or CUDA"
        )
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"enable: the model is in {model.dtype}, but Longfold takes float32, float16 and bfloat16")

    decoder = _routing.text_decoder(model)
    named = "int4" if format is None else format
    key_formats = _options.per_layer("keys", named if keys is None else keys, geometry.layers)
    value_formats = _options.per_layer("values", named if values is None else values, geometry.layers)
    budget = None
    if memory_budget is None:
        if max_tokens is not None:
            raise ValueError("enable: max_tokens says what a memory_budget must hold, but there is none")
        ropes = _ropes(decoder, geometry, [str(name).startswith("basis-") for name in key_formats])
    else:
        if group is not None:
            raise ValueError("enable: a sharded cache does not serve a memory_budget")
        if (format, keys, values) != (None, None, None):
            raise ValueError("enable: a memory_budget chooses the formats, so give no format, keys or values with it")
        try:
            ropes, keys_may_have_basis = _ropes(decoder, geometry, [True] * geometry.layers), True
        except ValueError:
            ropes, keys_may_have_basis = (None,) * geometry.layers, False
        budget = Budget(
            parse_bytes(memory_budget)
            if isinstance(memory_budget, str)
            else _options.integer("memory_budget", memory_budget, 64),
            decoder.config.max_position_embeddings if max_tokens is None else max_tokens,
            keys_may_have_basis,
            model.get_output_embeddings(),
        )

    recipe = Recipe(
        geometry,
        tuple(map(Formats, key_formats, value_formats)),
        ropes,
        tuple(_layer_devices(decoder, _options.per_layer("device", device, geometry.layers))),
        ("bf16" if model.dtype == torch.bfloat16 else "f16") if dtype is None else _options.dtype_name(dtype),
        Tiers(hot_tokens, exact_prefix),
        seed,
        group=group,
        cuda_graphs=None if cuda_graphs is None else bool(cuda_graphs),
    )
    if cuda_graphs:
        _capturable.require_capturable(decoder, recipe, has_budget=budget is not None)
    pages = recipe.make_pages()
    if budget:
        Planner(budget, recipe, rows=1)  # It refuses a budget that nothing fits.
    linear_forwards = _linear.prepare(decoder, recipe.devices, len(geometry.linear_layers))
    _routing.install(model, geometry)
    _linear.install(linear_forwards)
    _outer.install(model)
    _generate.install(model)
    return CompressedCache(Batch(Contents(recipe, pages)), decoder, budget)


def disable(model: torch.nn.Module) -> None:
    """Undo `enable`. A model that is not enabled is left alone."""
    inner = _adapters.unwrapped(model)
    _routing.uninstall(inner)
    _linear.uninstall(_routing.text_decoder(inner))
    _outer.uninstall(inner)
    _generate.uninstall(inner)


def _ropes(decoder: Any, geometry: Geometry, are_needed: list[bool]) -> tuple[lf.Rope | None, ...]:
    return tuple(
        layer_rope(decoder, layer) if is_needed and layer not in geometry.linear_layers else None
        for layer, is_needed in enumerate(are_needed)
    )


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
