"""Small models with random weights, of each architecture that the plug-in serves."""

import zlib
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCABULARY = 258  # The bytes, and two special tokens.
WINDOW = 24

_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_MIXED_WINDOWS = _GROUPED | {
    "head_dim": 24,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _GROUPED),
    "qwen2": ("qwen2", _GROUPED),
    "qwen2-sliding": ("qwen2", _GROUPED | _SLIDING),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 24}),
    "qwen3-sliding": ("qwen3", _GROUPED | _SLIDING | {"head_dim": 24}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": WINDOW}),
    "phi3": ("phi3", _GROUPED | {"sliding_window": 2 * WINDOW, "partial_rotary_factor": 0.5}),
    "gemma2": ("gemma2", _MIXED_WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}),
    "gemma3": ("gemma3_text", _MIXED_WINDOWS | {"query_pre_attn_scalar": 9}),
    "gemma3-multimodal": ("gemma3_text", _MIXED_WINDOWS | {"query_pre_attn_scalar": 9}),
    "gpt-oss": ("gpt_oss", _MIXED_WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}

_HYBRID = _GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,  # All of them, so that rounding cannot change the choice.
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
HYBRIDS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-next": ("qwen3_next", _HYBRID | _EXPERTS),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID | _EXPERTS),
    "qwen3.5-multimodal": ("qwen3_5_text", _HYBRID),
    "qwen3.5-moe-multimodal": ("qwen3_5_moe_text", _HYBRID | _EXPERTS),
}
IMAGE_TOKEN = VOCABULARY - 1
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
_SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 4,
    "patch_size": 2,
}


def tiny_model(architecture: str = "llama", *, seed: int = 0, **overrides: Any) -> Any:
    model_type, options = (ARCHITECTURES | HYBRIDS).get(architecture, (architecture, _GROUPED))
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,  # At the default, attention is so flat that a wrong mask or scale hardly shows.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **(common | options | overrides))
    factory = AutoModelForCausalLM
    if architecture.endswith("multimodal"):
        parts = {"text_config": config.to_dict(), "vision_config": _VISION, "image_token_id": IMAGE_TOKEN}
        if model_type == "gemma3_text":
            parts |= {"vision_config": _SIGLIP, "mm_tokens_per_image": 4}
        config, factory = AutoConfig.for_model(model_type.removesuffix("_text"), **parts), AutoModelForImageTextToText
    model = factory.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # At the default a state is forgotten within a token, so a lost one hardly shows.
            torch.nn.init.uniform_(parameter, -5, -1)
        elif name.endswith("sinks"):  # At the default a sink is one key among many.
            torch.nn.init.uniform_(parameter, 1, 5)
    return model


def patterned_model(architecture: str) -> Any:
    """Its weights do not depend on PyTorch's random numbers, so files in the repository can be made from it."""
    model = tiny_model(architecture)
    for name, weight in model.named_parameters():
        index = torch.arange(weight.numel()) + zlib.crc32(name.encode()) % 1009
        weight.data = ((index * index * 31 % 1009 - 504) / 2048).view_as(weight)
    return model


def random_tokens(rows: int, tokens: int, seed: int = 0) -> torch.Tensor:
    return torch.randint(VOCABULARY, (rows, tokens), generator=torch.Generator().manual_seed(seed))


def save_checkpoint(model: Any, folder: Path) -> Path:
    """Save `model` with a chat tokenizer that has one token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|user|>", "<|end|>"])
    template = "{% for each in messages %}{{ '<|user|>' * (each.role == 'user') }}{{ each.content }}<|end|>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
