"""PyTorch's CUDA tensors. These tests need an NVIDIA GPU; the kernels' own cases are in tests/cpp."""

import pytest
import torch
import torch.nn.functional as F
from cuda_support import NEEDS_CUDA, SLOW_CYCLES, error, normal
from tiny_models import tiny_model

import longfold as lf
import longfold.transformers

pytestmark = NEEDS_CUDA


def causal_attention(q, k, v):
    """Of [tokens, heads, dim], in float64."""
    q, k, v = (torch.as_tensor(x).cuda().double().transpose(0, 1)[None] for x in (q, k, v))
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device="cuda").tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
def test_attention_takes_strided_tensors_and_returns_cuda_tensors(dtype, bound):
    q, k, v = normal(300, 12, 64, dtype=dtype).split([8, 2, 2], dim=1)
    out, lse = lf.attention(q[100:], k, v, layout="shd", causal=True, return_lse=True)
    assert (out.device, out.dtype, lse.device, lse.dtype) == (q.device, dtype, q.device, torch.float32)
    assert error(out, causal_attention(q[100:], k, v)) < bound
    old = lf.attention(q[100:], k[:70], v[:70], layout="shd", return_lse=True)
    new = lf.attention(q[100:], k[70:], v[70:], layout="shd", causal=True, return_lse=True)
    merged, merged_lse = lf.merge(*zip(old, new, strict=True))
    assert merged.is_cuda
    assert error(merged, causal_attention(q[100:], k, v)) < bound < error(new[0], merged)
    assert error(merged_lse, lse) < 1e-4


def test_a_cpu_cache_refuses_cuda_tensors():
    k = normal(1, 2, 64)
    with pytest.raises(ValueError, match="k lies on another device than cpu"):
        lf.Cache(1, 2, 64, device="cpu").sequence().append(0, k, k)


def test_steps_follow_the_current_stream_and_never_wait():
    cache = lf.Cache(1, 2, 128)
    assert cache.device().backend == "cuda"
    q, k, v = normal(700, 12, 128).split([8, 2, 2], dim=1)

    def generate(q):
        sequence = cache.sequence()
        sequence.append(0, k[:600], v[:600])
        return torch.cat([sequence.step(0, q[t : t + 1], k[t : t + 1], v[t : t + 1]) for t in range(600, 700)])

    want = generate(q)
    late = torch.zeros_like(q)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        generate(late.copy_(q).zero_())  # PyTorch may wait when it first allocates or loads a kernel.
        torch.cuda._sleep(SLOW_CYCLES)
        asleep = stream.record_event()
        got = generate(late.copy_(q))
        assert not asleep.query()
    stream.synchronize()
    assert torch.equal(got, want)


def test_sink_logits_on_the_gpu_are_read_there():
    q, k, v = normal(300, 12, 64).split([8, 2, 2], dim=1)
    sinks = normal(16, dtype=torch.bfloat16)[::2] + 4
    sequence = lf.Cache(1, 2, 64).sequence()
    sequence.append(0, k, v)
    calls = [
        lambda given: sequence.attend(0, q[-1:], sink_logits=given),
        lambda given: sequence.fork().step(0, q[:1], k[:1], v[:1], sink_logits=given),
        lambda given: lf.attention(q, k, v, layout="shd", sink_logits=given),
    ]
    want = [call(sinks.tolist()) for call in calls]
    torch.cuda._sleep(SLOW_CYCLES)
    asleep = torch.cuda.current_stream().record_event()
    got = [call(sinks) for call in calls]
    assert not asleep.query()
    assert all(map(torch.equal, got, want))
    assert error(calls[0](None), want[0]) > 0.01


def test_bad_numbers_give_nan_in_their_own_row_and_large_bf16_values_are_kept():
    q, k, v = normal(2, 12, 128, dtype=torch.bfloat16).split([8, 2, 2], dim=1)
    cache = lf.Cache(1, 2, 128)
    sequences = [cache.sequence(), cache.sequence()]
    v.fill_(1e5)
    k[0, :, 3] = torch.nan
    out = cache.step(0, sequences, q, k, v)
    assert out[0].isnan().all()
    assert torch.equal(out[1], v[1, :1].expand(8, -1))
    with pytest.raises(ValueError, match="held NaN"):
        cache.check()


def test_a_cache_passes_from_one_stream_to_another():
    q, k, v = normal(300, 12, 128).split([8, 2, 2], dim=1)
    sequence = lf.Cache(1, 2, 128).sequence()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        sequence.append(0, k, v)
    assert error(sequence.attend(0, q[-1:]), causal_attention(q[-1:], *sequence.read(0))) < 2e-3


def test_a_long_cache_is_restored_a_few_heads_at_a_time():
    sequence = lf.Cache(1, 8, 128).sequence()
    sequence.append(0, normal(70_000, 8, 128), normal(70_001, 8, 128)[1:])
    q = normal(64, 32, 128)
    assert error(sequence.attend(0, q)[-1:], sequence.attend(0, q[-1:].float())) < 2e-3


def test_the_delta_rule_and_its_gradients_match_the_cpu():
    def results(device):
        q, k, v = (x.to(device).requires_grad_() for x in normal(2, 100, 6, 32, dtype=torch.float32).chunk(3, dim=2))
        g, beta = (x.to(device).requires_grad_() for x in normal(2, 100, 4, dtype=torch.float32).chunk(2, dim=2))
        initial = normal(2, 2, 32, 32).to(device)
        options = {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        out, state = lf.gated_delta_rule(q, k, v, F.logsigmoid(g), beta.sigmoid(), **options)
        return out.detach(), *torch.autograd.grad(out.square().sum() + state.sum(), (q, k, v, g, beta))

    for got, want in zip(results("cuda"), results("cpu"), strict=True):
        assert got.is_cuda
        assert error(got.cpu(), want) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "qwen3-next"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_model_on_the_gpu_generates_as_with_its_own_cache(architecture, beams):
    model = tiny_model(architecture).cuda()
    prompt = torch.randint(1, 50, (2, 70), generator=torch.Generator().manual_seed(0)).cuda()
    mask = torch.ones_like(prompt)
    mask[0, :9] = 0

    def logits(**cache):
        options = {"max_new_tokens": 4, "num_beams": beams, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(prompt, attention_mask=mask, do_sample=False, **options, **cache).logits)

    want = logits()
    cache = longfold.transformers.enable(model, "int4", dtype="f32")  # All of these tokens stay in the hot tier.
    assert error(logits(past_key_values=cache), want) < 2e-3


def test_a_model_whose_keys_are_not_finite_is_stopped():
    model = tiny_model("llama").cuda()
    cache = longfold.transformers.enable(model)
    model.model.layers[0].self_attn.k_proj.weight.data[0] = float("inf")
    with torch.no_grad(), pytest.raises(ValueError, match="held NaN, inf"):
        model(torch.tensor([[1, 2, 3]], device="cuda"), past_key_values=cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("architecture", ["gemma2", "gpt-oss", "qwen3-next"])
@torch.no_grad()
def test_a_budget_and_a_file_serve_a_model_on_the_gpu(architecture, tmp_path):
    model, tokens = tiny_model(architecture).cuda(), torch.randint(250, (1, 601), device="cuda")
    cache = longfold.transformers.enable(model, memory_budget="300kB", max_tokens=1000)
    model(tokens[:, :600], past_key_values=cache)
    assert cache.reserved_bytes <= 300_000
    measured = [each for each in cache.errors if each is not None]
    assert measured
    assert all(0 <= each < 1 for each in measured)
    cache.save(tmp_path / "file")
    want = model(tokens[:, 600:], past_key_values=cache).logits
    on_cpu = longfold.transformers.enable(model.cpu(), memory_budget="400kB", max_tokens=1000, device="cpu")
    on_cpu.load(tmp_path / "file")
    assert error(model(tokens[:, 600:].cpu(), past_key_values=on_cpu).logits, want.cpu()) < 5e-3
