"""Tries the plug-in on a small random model of every causal type that Transformers has, or of those that are named.

    ./dev run python tests/python/architecture_sweep.py [TYPE...]

It fails if a model is admitted and then gives other logits than Transformers does, or crashes.
"""

import copy
import re
import sys
import warnings
from collections import defaultdict

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from longfold.transformers import enable

VOCABULARY, LAYERS, WINDOW = 300, 4, 40
_MOST_PARAMETERS = 30_000_000

# The first pattern that matches the whole name of an integer setting gives its size.
_SIZES = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num_hidden|n|num|decoder|encoder)_layers?": LAYERS,
    r"depth|first_k_dense_replace|n_groups?|topk_group": 1,
    r"(out_)?hidden_size|n_embd|d_model|emb(ed)?_dim|embedding_size|word_embed_proj_dim|lru_width": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|d_?ff": 48,
    r"num_key_value_heads|linear_num_key_heads|num_kv_shared_layers|num_experts_per_tok|moe_(top)?k|top_k_experts": 2,
    r"(.*attention|n|num|linear_num_value|index_n)_heads?|(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"zero_expert_num": 2,
    r"mamba_(n|num)_heads|qk_rope_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"global_head_dim|(kv|q)_lora_rank": 32,
    r".*head_dim|mamba_d_(head|state)|ssm_state_size|mamba_chunk_size": 16,
    r"mamba_d_ssm": 128,
    r".*sliding_window(_size)?|attention_chunk_size|.*window_size": WINDOW,
}
# Their default configurations have no attention, or cannot be built.
_ADDITIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def _small_settings(config, is_text=True):
    settings, defaults = {}, config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in defaults.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            settings[name] = _small_settings(inner, "text" in name) | {"model_type": inner.model_type}
        elif name.endswith(("token_id", "token_index")) and value is not None:
            settings[name] = 0 if name.startswith(("pad", "bos", "eos")) else VOCABULARY - 1 - len(name)
        elif size and ((type(value) is int and value > 0) or name in ("head_dim", "num_key_value_heads")):
            settings[name] = 1 if name.endswith("layers") and not is_text else size
        elif isinstance(value, list) and len(value) == layers and is_text:
            kinds = [x for index, x in enumerate(value) if x not in value[:index]]
            settings[name] = size or (kinds * LAYERS)[:LAYERS]
        elif name == "is_decoder" and is_text:
            settings[name] = True
    if "kv_lora_rank" in defaults:  # Each head has its own keys, and `head_dim` is that of their turned part.
        settings |= {"num_key_value_heads": 4}
        settings = {name: x for name, x in settings.items() if name not in ("head_dim", "qk_head_dim")}
    return settings


def small_model(model_type, factory=AutoModelForCausalLM, **changes):
    """`changes` go to the configuration of the text, unless they name a part of the model."""
    kind = CONFIG_MAPPING[model_type]
    settings = _small_settings(kind())
    for name, value in (_ADDITIONS.get(model_type, {}) | changes).items():
        if name in settings and isinstance(settings[name], dict):
            settings[name] |= value
        else:
            (settings if name in vars(kind()) else settings.get("text_config", settings))[name] = value
    config = kind(**settings)
    with torch.device("meta"):
        if (count := factory.from_config(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"the {model_type} model has {count:,} parameters")
    torch.manual_seed(0)
    model = factory.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():  # At the usual start attention is so flat that a wrong mask hardly shows.
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "conv" not in name:
                weight.normal_(std=1.2 * weight.shape[-1] ** -0.5)
            elif name.endswith("A_log"):
                weight.uniform_(-4, -1)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
    return model


def forced_logits(model, text, mask, prompt_length, **options):
    """[rows, steps, vocabulary] of a generation that is made to follow `text`."""

    def force(so_far, scores):
        return torch.full_like(scores, -1e9).scatter(1, text[:, so_far.shape[1], None], 0.0)

    options |= {"max_new_tokens": text.shape[1] - prompt_length, "logits_processor": [force]}
    inputs = {"input_ids": text[:, :prompt_length], "attention_mask": mask[:, :prompt_length]}
    return torch.stack(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits, 1)


def worst_error(found, expected):
    """Of the median step in each row. Rounding may send a single token to another expert."""
    errors = (found - expected).norm(dim=-1) / (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return errors.median(dim=1).values.max().item()


@torch.no_grad()
def verdict(model_type):
    """One of "right", "refused", "unbuilt" and "wrong", and a remark. It tries a padded batch, then an edit."""
    first = torch.randint(1, 250, (2, 90), generator=torch.Generator().manual_seed(0))
    second = torch.cat([first[:, :83], first[:, :12]], dim=1)
    mask = (torch.arange(95) >= torch.tensor([[0], [23]])).long()
    try:
        model = small_model(model_type)
        expected = [forced_logits(model, text, mask, text.shape[1] - 5) for text in (first, second)]
        assert all(x.isfinite().all() for x in expected), "its own logits are not finite"
    except Exception as error:
        return "unbuilt", repr(error)
    try:
        cache = enable(model, dtype="f32", device="cpu")
    except ValueError as error:
        return "refused", str(error)
    found = [forced_logits(model, text, mask, text.shape[1] - 5, past_key_values=cache) for text in (first, second)]
    error = max(map(worst_error, found, expected))
    return "right" if error < 1e-3 and cache.nbytes else "wrong", f"error {error:.0e}, {cache.reused_tokens} reused"


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    by_verdict = defaultdict(list)
    for model_type in model_types:
        try:
            name, remark = verdict(model_type)
        except Exception as error:
            name, remark = "crashed", repr(error)
        by_verdict[name].append(model_type)
        print(f"{model_type:<26}{name:<9}{remark.rpartition(', because ')[2].splitlines()[0][:130]}", flush=True)
    print(", ".join(f"{len(each)} {name}" for name, each in sorted(by_verdict.items())))
    return 1 if by_verdict.keys() & {"wrong", "crashed"} else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
