"""Run a Transformers model over a compressed cache, and its linear-attention layers on Longfold's delta rule.

```python
cache = longfold.transformers.enable(model, "int4")
model.generate(**inputs, cache=cache)
```
"""

from collections.abc import Iterator
from contextlib import contextmanager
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
from longfold._errors import QualityWarning
from longfold._formats import Formats, Tiers
from longfold._sizes import parse_bytes
from longfold.transformers import _adapters, _attention, _capturable, _generate, _linear, _routing  # noqa: F401
from longfold.transformers._admission import Admission, served_model, text_decoder
from longfold.transformers._batch import Batch
from longfold.transformers._budget import Budget, Planner
from longfold.transformers._cache import CompressedCache
from longfold.transformers._contents import Contents
from longfold.transformers._observation import Observation, UnservedError
from longfold.transformers._recipe import Recipe
from longfold.transformers._rope import rope_of
from longfold.transformers._scoring import TextScore, predict, score

__all__ = ["CompressedCache", "QualityWarning", "TextScore", "disable", "enable", "predict", "score"]


def enable(
    model: torch.nn.Module,
    format: str | None = None,
    *,
    default: bool = False,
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
    """Prepare `model` to attend through Longfold, and return an empty cache to pass as `cache`.

    Calls with any other cache, or none, attend as they did before. Call `enable` again for another cache.
    Gated delta rule layers use `longfold.gated_delta_rule` in every call, training included.

    The first call runs the model on a few tokens, to see what its layers keep and to prove that the results agree.

    Args:
        model: A causal language model or a multimodal one, on the CPU or on CUDA GPUs. It may be compiled, or within
            a PEFT model.
        format: The format of keys and values, one of `longfold.FORMATS`. By default "int4".
        default: Whether every `generate` that is passed no cache uses this one, until `disable`.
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
    model = served_model(_adapters.unwrapped(model))
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"enable: model must be a Transformers PreTrainedModel, not {type(model).__name__}")
    devices = {weight.device.type for weight in model.parameters()}
    if others := devices - {
        "cpu",
        "cuda",
        *(["meta"] if hasattr(model, "hf_device_map") or hasattr(model, "_hf_hook") else []),
    }:
        raise ValueError(
            f"enable: the model is on {min(others)}, but Longfold takes PyTorch tensors on the CPU or CUDA"
        )
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"enable: the model is in {model.dtype}, but Longfold takes float32, float16 and bfloat16")
    if default and not hasattr(model, "generate"):
        raise ValueError(f"enable: default=True is for generate, which {type(model).__name__} does not have")
    if memory_budget is None and max_tokens is not None:
        raise ValueError("enable: max_tokens says what a memory_budget must hold, but there is none")
    if memory_budget is not None and group is not None:
        raise ValueError("enable: a sharded cache does not serve a memory_budget")
    if memory_budget is not None and (format, keys, values) != (None, None, None):
        raise ValueError("enable: a memory_budget chooses the formats, so give no format, keys or values with it")

    decoder = text_decoder(model)
    with _admitted(model, decoder) as seen:
        layers, named = seen.geometry.layers, "int4" if format is None else format
        key_formats = _options.per_layer("keys", named if keys is None else keys, layers)
        value_formats = _options.per_layer("values", named if values is None else values, layers)
        budget = None
        if memory_budget is None:
            ropes = _ropes(decoder, seen, [str(name).startswith("basis-") for name in key_formats])
        else:
            try:
                ropes, keys_may_have_basis = _ropes(decoder, seen, [True] * layers), True
            except ValueError:
                ropes, keys_may_have_basis = (None,) * layers, False
            budget = _budget(model, decoder, seen, memory_budget, max_tokens, keys_may_have_basis)
        if group is not None and seen.geometry.shared:
            raise ValueError("enable: a sharded cache does not serve layers that share their keys")
        recipe = Recipe(
            seen.geometry,
            tuple(map(Formats, key_formats, value_formats)),
            ropes,
            _layer_devices(seen, _options.per_layer("device", device, layers)),
            ("bf16" if model.dtype == torch.bfloat16 else "f16") if dtype is None else _options.dtype_name(dtype),
            Tiers(hot_tokens, exact_prefix),
            seed,
            group=group,
            cuda_graphs=None if cuda_graphs is None else bool(cuda_graphs),
        )
        if cuda_graphs:
            _capturable.require_capturable(decoder, recipe, has_budget=budget is not None)
        cache = CompressedCache(Batch(Contents(recipe, recipe.make_pages())), decoder, budget)
        if budget:
            Planner(budget, recipe, rows=1)  # It refuses a budget that nothing fits.
    _linear.install(decoder, recipe.devices)
    _generate.install(model, decoder)
    _adapters.watch_for_wrappers()
    if default:
        _generate.set_default(model, cache)
    return cache


def disable(model: torch.nn.Module) -> None:
    """Undo `enable`. A model that is not enabled is left alone."""
    inner = served_model(_adapters.unwrapped(model))
    decoder = text_decoder(inner)
    _routing.uninstall(inner, decoder)
    _linear.uninstall(decoder)
    _generate.uninstall(inner)


@contextmanager
def _admitted(model: Any, decoder: Any) -> Iterator[Observation]:
    """If the model or the block fails, a model that was not enabled before is not afterwards."""
    admission = Admission.of_decoder(decoder)
    was_enabled = admission.observation is not None
    try:
        _routing.install(model, admission)
        yield admission.admit()
    except BaseException as error:
        if not was_enabled:
            disable(model)
        if isinstance(error, UnservedError):
            name = f"{type(model).__name__} (type {model.config.model_type!r})"
            raise ValueError(f"Longfold does not serve {name}, because {error}") from error.__cause__
        raise


def _budget(
    model: Any, decoder: Any, seen: Observation, size: int | str, max_tokens: int | None, keys_may_have_basis: bool
) -> Budget:
    if seen.geometry.has_chunks or seen.geometry.shared:
        raise ValueError("enable: a memory_budget does not serve chunked attention, or layers that share their keys")
    if max_tokens is None and (max_tokens := getattr(decoder.config, "max_position_embeddings", None)) is None:
        raise ValueError("enable: the model names no longest context, so a memory_budget needs max_tokens")
    nbytes = parse_bytes(size) if isinstance(size, str) else _options.integer("memory_budget", size, 64)
    return Budget(nbytes, max_tokens, keys_may_have_basis, model.get_output_embeddings())


def _ropes(decoder: Any, seen: Observation, are_needed: list[bool]) -> tuple[lf.Rope | None, ...]:
    pairs = zip(seen.turns, are_needed, strict=True)
    return tuple(rope_of(decoder, turn) if turn and is_needed else None for turn, is_needed in pairs)


def _layer_devices(seen: Observation, named: list[lf.Device | str]) -> tuple[lf.Device | str, ...]:
    """A layer on a CUDA GPU can use only that GPU, since its tensors are read where they lie."""
    devices = list(named)
    for layer, own in enumerate(seen.devices):
        heads = seen.geometry.heads[layer]
        if heads and heads.is_latent and named[layer] == "auto":  # WebGPU would hold a latent twice.
            devices[layer] = "cpu"
        if own is None or own.type != "cuda":
            continue
        if named[layer] not in ("auto", "cuda") and device_id(named[layer]) != str(own):
            raise ValueError(f"enable: layer {layer} is on {own}, so its cache cannot be on {device_id(named[layer])}")
        devices[layer] = str(own)
    # A layer that keeps nothing goes with the first that has pages, since a graph's room is reserved in every layer.
    first = devices[seen.geometry.paged_layers[0]]
    return tuple(first if own is None else each for own, each in zip(seen.devices, devices, strict=True))
