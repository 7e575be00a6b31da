"""The adapters of PEFT that act through a call's inputs, and so do not show in the model's weights."""

import functools
from typing import Any

import torch

from longfold.transformers._cache import cache_among
from longfold.transformers._wrappers import MethodWrapper

_WITH_THEIR_OWN_CACHE = ("PREFIX_TUNING", "CARTRIDGE")


def unwrapped(model: Any) -> Any:
    """The Transformers model within a PEFT model or a compiled one. Any other is itself."""
    if isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod)
    return unwrapped(model.get_base_model()) if hasattr(model, "active_peft_config") else model


def has_its_own_cache(model: Any) -> bool:
    return getattr(_wrapper_config(model), "peft_type", None) in _WITH_THEIR_OWN_CACHE


def refuse_prefix_tuning(model: Any) -> None:
    if has_its_own_cache(model):
        raise ValueError(
            "Longfold's cache does not serve PEFT's prefix tuning or cartridges, which put a cache of their own in "
            "its place; call the model without it"
        )


def depend_on_whole_prompt(model: Any) -> bool:
    """Within `generate`: whether the same start of a prompt may have other keys than the cached ones.

    Prompt tuning puts its embeddings before the prompt, and activated LoRA acts from the prompt's last invocation on.
    """
    configs = getattr(model, "peft_config", {}).values()
    is_activated = any(getattr(config, "alora_invocation_tokens", None) for config in configs)
    return is_activated or getattr(_wrapper_config(model), "is_prompt_learning", False)


class _PromptLearnersForward(MethodWrapper):
    """Prefix tuning drops the cache that it is given, so the model within would never learn of it."""

    method = "forward"

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self.wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if cache_among(kwargs) is not None:
            refuse_prefix_tuning(self.wrapper)
        return self.__wrapped__(*args, **kwargs)


@functools.cache
def watch_for_wrappers() -> None:
    """From now on, a PEFT model that learns prompts is checked if it is made around an enabled model."""
    torch.nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def _note_wrapper(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    is_learner = name == "base_model" and vars(parent).get("_is_prompt_learning")
    if is_learner and child is not None and isinstance(vars(child).get("generate"), MethodWrapper):
        _PromptLearnersForward.install(parent)


def _wrapper_config(model: Any) -> Any:
    """Of a PEFT model, or of one that learns prompts and has lent `model` its method for a call of `generate`."""
    owner = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
    return getattr(model, "active_peft_config", None) or getattr(owner, "active_peft_config", None)
