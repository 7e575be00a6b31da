"""The adapters of PEFT that act through a call's inputs, and so do not show in the model's weights."""

from typing import Any

_WITH_THEIR_OWN_CACHE = ("PREFIX_TUNING", "CARTRIDGE")


def unwrapped(model: Any) -> Any:
    """The Transformers model within a PEFT model. Any other is itself."""
    return model.get_base_model() if hasattr(model, "active_peft_config") else model


def refuse_prefix_tuning(model: Any) -> None:
    if getattr(_wrapper_config(model), "peft_type", None) in _WITH_THEIR_OWN_CACHE:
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


def _wrapper_config(model: Any) -> Any:
    """Of a PEFT model, or of one that learns prompts and has lent `model` its method for a call of `generate`."""
    owner = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
    return getattr(model, "active_peft_config", None) or getattr(owner, "active_peft_config", None)
