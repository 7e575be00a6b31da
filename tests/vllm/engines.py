"""vLLM's engine on tiny models with sharp attention, and what its log-probabilities are compared with."""

import contextlib
from typing import NamedTuple

import torch
from tiny_models import VOCABULARY, random_tokens, tiny_model
from vllm import LLM, ModelRegistry, SamplingParams

import longfold.transformers

ON_GPU = torch.cuda.is_available()
CHUNK = 330
# The divergence that the model's own arithmetic may cause: bf16 on a GPU, and f32 on a CPU. One wrong page
# in a row of eight causes 0.15 or more.
ROUNDING = 3e-3 if ON_GPU else 1e-6

_SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
_GROUPED = _SHAPE | {"num_attention_heads": 4, "head_dim": 64}
_WINDOWS = {"sliding_window": 300, "layer_types": ["sliding_attention", "full_attention"]}
_CONVOLUTIONS = {
    "num_hidden_layers": 4,
    "layer_types": ["full_attention", "conv"] * 2,
    "block_dim": 128,
    "conv_dim": 128,
}
MODELS = {
    "plain": ("qwen2", _GROUPED),
    "softcap": ("gemma2", _GROUPED | _WINDOWS | {"attn_logit_softcapping": 4.0, "query_pre_attn_scalar": 49}),
    "sinks": ("granite_swa", _SHAPE | _WINDOWS | {"attention_multiplier": 0.11}),
    "hybrid": ("lfm2", _SHAPE | _CONVOLUTIONS),
}
if ON_GPU:  # Its states are so large that vLLM makes blocks of several pages.
    _STATES = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_hidden_layers": 2}
    MODELS["delta"] = ("qwen3.5", _GROUPED | _STATES | {"layer_types": ["full_attention", "linear_attention"]})

# vLLM would start a process to inspect each of these, which takes longer than a test.
for _family in ("Qwen2", "Gemma2", "GraniteSWA", "Lfm2", "Llama4", "HrmText", "Bloom", "Falcon", "DeepseekV3"):
    _name = f"{_family}ForCausalLM"
    ModelRegistry.register_model(_name, ModelRegistry.models[_name].load_model_cls())


def make_model(name):
    architecture, options = MODELS[name]
    model = tiny_model(architecture, initializer_range=0.12, **options)  # Scores then have a spread of about 2.
    if architecture == "gemma2":  # Its large embeddings would predict the last token again, whatever attention did.
        model.model.embed_tokens.weight.data /= 5
        model.model.norm.weight.data += 4
    for part, weight in model.named_parameters():
        if part.endswith(("q_norm.weight", "q_layernorm.weight")):
            weight.data += 1
    return model


def engine(folder, cache_dtype, *, graphs=False, **options):
    defaults = {
        "skip_tokenizer_init": True,
        "disable_log_stats": False,
        "max_logprobs": VOCABULARY,
        "max_model_len": 1024,
        "max_num_seqs": 4,
        "max_num_batched_tokens": CHUNK,
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.02,
        "enforce_eager": not graphs,
    }
    if ON_GPU:
        compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY" if graphs else "NONE"}
        defaults |= {"dtype": "bfloat16", "compilation_config": compilation}
    else:
        defaults |= {"dtype": "float32", "compilation_config": {"custom_ops": ["none"]}}
        defaults["worker_extension_cls"] = "cpu_library.Extension"
    return running(LLM(folder, kv_cache_dtype=cache_dtype, **(defaults | options)))


@contextlib.contextmanager
def running(llm):
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def prompt(tokens, seed):
    return random_tokens(1, tokens, seed)[0].tolist()


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: torch.Tensor  # [tokens, vocabulary]
    cached_tokens: int


def _table(steps):
    return torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps])


def generate(llm, prompts, tokens=8, lora_request=None, **options):
    sampling = SamplingParams(max_tokens=tokens, logprobs=VOCABULARY, detokenize=False, **{"temperature": 0} | options)
    outputs = llm.generate(
        [{"prompt_token_ids": each} for each in prompts], sampling, lora_request=lora_request, use_tqdm=False
    )
    return [
        Answer(output.prompt_token_ids, list(each.token_ids), _table(each.logprobs), output.num_cached_tokens)
        for output in outputs
        for each in output.outputs
    ]


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


@torch.no_grad()
def by_transformers(model, answer):
    """The exact log-probabilities at the steps of an answer."""
    tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
    return model(tokens, logits_to_keep=len(answer.tokens)).logits[0].log_softmax(-1)


def by_own_back_end(folder, answers):
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=VOCABULARY, detokenize=False)
    with engine(folder, "auto") as llm:
        texts = [{"prompt_token_ids": answer.prompt + answer.tokens} for answer in answers]
        outputs = llm.generate(texts, sampling, use_tqdm=False)
    return [_table(out.prompt_logprobs[len(answer.prompt) :]) for out, answer in zip(outputs, answers, strict=True)]


@torch.no_grad()
def by_plug_in(model, name, answer, chunk=CHUNK):
    """The same through Longfold's cache for Transformers, which shows what the format costs."""
    cache = longfold.transformers.enable(model, name, device="cpu")
    for part in torch.tensor([answer.prompt]).split(chunk, dim=1):
        logits = [model(part, past_key_values=cache, logits_to_keep=1).logits[0, 0]]
    logits += [model(torch.tensor([[token]]), past_key_values=cache).logits[0, 0] for token in answer.tokens[:-1]]
    longfold.transformers.disable(model)
    return torch.stack(logits).log_softmax(-1)


def divergence(exact, found):
    """The mean KL divergence over the steps. NaN becomes infinity, so that it survives `max`."""
    return float((exact.exp() * (exact - found)).sum(-1).mean().nan_to_num(torch.inf))


def divergences(model, answers):
    found = [divergence(by_transformers(model, answer), answer.logprobs) for answer in answers]
    print("divergences:", *(f"{each:.1e}" for each in found))
    return found
