"""What is refused at start-up, and that a server which does not ask for Longfold gets none of it."""

import pytest
import vllm
from engines import engine
from tiny_models import tiny_model
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.v1.executor.abstract import Executor

import longfold.vllm


def config_of(folder, cache_dtype="longfold_int4", **options):
    return EngineArgs(folder, skip_tokenizer_init=True, kv_cache_dtype=cache_dtype, **options).create_engine_config()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 16}, "--block-size 16. Leave the flag out, or give a multiple of 64"),
        ({"prefix_match_unit": 32}, "--prefix-match-unit 32"),
        ({"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}}, "a KV connector"),
        ({"kv_offloading_size": 1}, "Leave out --kv-transfer-config and --kv-offloading-size"),
        ({"attention_backend": "TRITON_ATTN"}, "Leave out --attention-backend"),
        ({"decode_context_parallel_size": 2}, "Use --tensor-parallel-size"),
        ({"prefill_context_parallel_size": 2}, "context parallelism"),
        ({"kv_sharing_fast_prefill": True}, "Leave out --kv-sharing-fast-prefill"),
        ({"diffusion_config": {"canvas_length": 32}}, "not causal. Use --kv-cache-dtype auto"),
        ({"scheduler_cls": "vllm.v1.core.sched.prefix_lm_scheduler.PrefixLMScheduler"}, "not causal"),
        ({"worker_cls": "their.Worker"}, "Use --worker-extension-cls"),
    ],
)
def test_options(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        config_of(checkpoint("plain"), **options)


def test_batch_invariance(checkpoint, monkeypatch):
    monkeypatch.setattr(vllm.envs, "VLLM_BATCH_INVARIANT", True)
    with pytest.raises(ValueError, match="Unset VLLM_BATCH_INVARIANT"):
        config_of(checkpoint("plain"))


@pytest.mark.parametrize(
    ("architecture", "options", "fault"),
    [
        ("qwen2", {"head_dim": 100}, "heads of 100"),
        ("bloom", {}, "attention with ALiBi"),
        ("falcon", {}, "any attention layer"),  # vLLM's Falcon does not pass the cache's type on.
        ("deepseek_v3", {"num_key_value_heads": 4}, "latent attention"),
    ],
)
def test_a_layer(tmp_path, architecture, options, fault):
    tiny_model(architecture, **options).save_pretrained(tmp_path)
    with (
        pytest.raises(ValueError, match=f"{fault}.* Use --kv-cache-dtype auto"),
        engine(str(tmp_path), "longfold_int4"),
    ):
        pass


def test_a_layer_that_wraps_the_back_end(tmp_path):
    """This model's prompt sees itself whole, though its layers ask for a causal back end."""
    tiny_model("hrm_text", head_dim=64, H_cycles=1, L_cycles=1, num_hidden_layers=1).save_pretrained(tmp_path)
    with (
        pytest.raises(ValueError, match=r"a mask or kernels of its own.* Use --kv-cache-dtype auto"),
        engine(str(tmp_path), "longfold_int4"),
    ):
        pass


def test_a_cache_for_the_draft_model_alone(checkpoint):
    drafts = {"method": "draft_model", "model": checkpoint("plain"), "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="Pass it as --kv-cache-dtype too"):
        config_of(checkpoint("plain"), "auto", speculative_config=drafts | {"kv_cache_dtype": "longfold_int4"})


def test_a_pool_beyond_the_budget(checkpoint):
    with (
        pytest.raises(ValueError, match=r"for 200 running requests.* Lower --max-num-seqs"),
        engine(checkpoint("plain"), "longfold_int4", max_num_seqs=200),
    ):
        pass


@pytest.fixture
def plain_vllm(monkeypatch):
    """Takes the plug-in's wrappers off."""
    load_general_plugins()

    def unwrap():
        monkeypatch.setattr(EngineArgs, "create_engine_config", EngineArgs.create_engine_config.__wrapped__)

    return unwrap


def test_another_release(checkpoint, monkeypatch, plain_vllm):
    plain_vllm()
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    longfold.vllm.register()
    config_of(checkpoint("plain"), "auto")
    with pytest.raises(ValueError, match=r"this is vLLM 0\.37\.0\. Run `pip install"):
        config_of(checkpoint("plain"))
    monkeypatch.setattr("sys.argv", ["vllm", "serve", "--kv-cache-dtype=longfold_tq3"])
    with pytest.raises(ValueError, match=r"this is vLLM 0\.37\.0"):
        longfold.vllm.register()


def test_other_cache_types_are_left_alone(checkpoint, plain_vllm):
    def parts():
        config = config_of(checkpoint("plain"), "auto", block_size=32, max_num_seqs=7)
        return config.cache_config, config.scheduler_config, config.attention_config, config.parallel_config.worker_cls

    class Workers:
        vllm_config = config_of(checkpoint("plain"), "auto")

        def collective_rpc(self, method):
            return {"determine_available_memory": [123]}[method]

    assert Executor.determine_available_memory(Workers()) == [123]
    with_plug_in = parts()
    plain_vllm()
    assert parts() == with_plug_in
