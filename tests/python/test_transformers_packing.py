"""Hybrid models on packed batches, against Transformers' own code on each sample alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architecture_sweep import small_model
from cuda_support import NEEDS_CUDA
from plug_in_support import relative_error
from tiny_models import HYBRIDS, IMAGE_TOKEN, random_tokens, tiny_model
from transformers import DataCollatorWithFlattening, DynamicCache, Trainer, TrainingArguments

from longfold.transformers import disable, enable

SAMPLES = [random_tokens(1, length, seed=length)[0] % IMAGE_TOKEN for length in (20, 70, 1, 2, 7)]
PLACES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]
BOUNDS = {
    "positions": {},
    "cu_seq_lens": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "seq_idx": {"return_seq_idx": True, "return_position_ids": False},
    "all": {"return_flash_attn_kwargs": True, "return_seq_idx": True, "position_ids_start": 2},
}


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=False):  # It rounds float32 to 10 bits.
        yield


def collated(samples=SAMPLES, place="cpu", **options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": x} for x in samples])
    return {name: x.to(place) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}


def padded_rows():
    rows = [collated(SAMPLES[:2]), collated(SAMPLES[2:])]
    rows = [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in rows]
    return {name: torch.cat([F.pad(rows[0][name], (3, 0)), F.pad(rows[1][name], (0, 83))]) for name in rows[0]}


def with_gradients(model, logits):
    """`logits` is [tokens, vocabulary]."""
    model.zero_grad()
    (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)).sum().backward()
    return {"logits": logits.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def alone(model, samples=SAMPLES):
    return with_gradients(model, torch.cat([model(x[None].to(model.device)).logits[0] for x in samples]))


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert relative_error(found[name], x) < 1e-4, name


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_each_kind_of_bounds_gives_the_results_of_separate_samples(attention, place):
    model = tiny_model("qwen3.5").to(place).train()
    model.set_attn_implementation(attention)
    expected = alone(model)
    enable(model)
    for options in BOUNDS.values():
        assert_same(with_gradients(model, model(**collated(place=place, **options)).logits[0]), expected)
    counting_on = collated(place=place, **BOUNDS["seq_idx"]) | {"position_ids": torch.arange(100, device=place)[None]}
    assert_same(with_gradients(model, model(**counting_on).logits[0]), expected)


@pytest.mark.parametrize("architecture", [*(x for x in HYBRIDS if x != "qwen3.5"), "olmo_hybrid"])
def test_each_architecture(architecture):
    olmo = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
    model = tiny_model(architecture, **(olmo if architecture == "olmo_hybrid" else {})).train()
    expected = alone(model)
    enable(model)
    for kind in ("positions", "cu_seq_lens"):
        assert_same(with_gradients(model, model(**collated(**BOUNDS[kind])).logits[0]), expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("model_type", ["lfm2", "granitemoehybrid", "falcon_h1", "nemotron_h", "jamba"])
def test_hybrids_without_the_delta_rule(model_type):
    model = small_model(model_type).train()
    expected, before = alone(model), ["forward" in vars(module) for module in model.modules()]
    enable(model)
    for options in BOUNDS.values():
        assert_same(with_gradients(model, model(**collated(**options)).logits[0]), expected)
    batch = padded_rows()
    for use_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        assert_same(with_gradients(model, model(**batch).logits[batch["attention_mask"] == 1]), expected)
    disable(model)
    assert ["forward" in vars(module) for module in model.modules()] == before


@pytest.mark.parametrize(("model_type", "fullgraph"), [("lfm2", True), ("granitemoehybrid", False)])
def test_compiled_hybrids_without_the_delta_rule(model_type, fullgraph):
    layers = {"lfm2": ["conv", "full_attention"], "granitemoehybrid": ["mamba", "attention"]}[model_type]
    model = small_model(model_type, num_hidden_layers=2, layer_types=layers).train()
    expected = alone(model)
    enable(model)
    compiled = torch.compile(model, fullgraph=fullgraph, backend="eager")
    assert_same(with_gradients(model, compiled(**collated()).logits[0]), expected)


@pytest.mark.parametrize("axes", [3, 4])
def test_positions_on_the_axes_of_pictures(axes):
    model, batch = tiny_model("qwen3.5-multimodal").train(), collated()
    expected = alone(model)
    enable(model)
    batch["position_ids"] = batch["position_ids"].expand(axes, -1, -1)
    assert_same(with_gradients(model, model(**batch).logits[0]), expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_several_padded_rows_with_gradient_checkpointing():
    model = tiny_model("qwen3.5").train()
    expected = alone(model)
    enable(model)
    model.gradient_checkpointing_enable()
    batch = padded_rows()
    assert_same(with_gradients(model, model(**batch).logits[batch["attention_mask"] == 1]), expected)


def test_one_compiled_graph_takes_any_packing():
    model, orders = tiny_model("qwen3.5").train(), [SAMPLES, SAMPLES[::-1], [torch.cat(SAMPLES)]]
    expected = [alone(model, samples) for samples in orders]
    enable(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for samples, wanted, stance in zip(orders, expected, ["default", *2 * ["fail_on_recompile"]], strict=True):
        with torch.compiler.set_stance(stance):
            assert_same(with_gradients(model, compiled(**collated(samples)).logits[0]), wanted)
    assert_same(with_gradients(model, compiled(torch.cat(SAMPLES)[None], use_cache=False).logits[0]), expected[2])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ["positions", "all"])
def test_the_trainer_takes_the_steps_of_separate_samples(kind, place, tmp_path):
    model, rate, steps = tiny_model("qwen3.5").to(place).train(), 0.05, 2
    start, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        losses = [
            F.cross_entropy(twin(x[None].to(place)).logits[0, :-1], x[1:].to(place), reduction="none") for x in SAMPLES
        ]
        torch.cat(losses).mean().backward()
        optimizer.step()

    enable(model)
    settings = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=len(SAMPLES),
        max_steps=steps,
        optim="sgd",
        learning_rate=rate,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=place == "cpu",
        dataloader_pin_memory=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    samples = [{"input_ids": x} for x in SAMPLES]
    Trainer(model, settings, DataCollatorWithFlattening(**BOUNDS[kind]), samples).train()

    def changes(trained):
        return torch.cat([(x - start[name]).flatten() for name, x in trained.state_dict().items()])

    assert relative_error(changes(model), changes(twin)) < 1e-4


def test_a_batch_that_is_not_packed_keeps_its_cache():
    model, tokens = tiny_model("qwen3.5"), random_tokens(2, 9)
    mask = torch.tensor([[0, 0, 0, 1, 1, 0, 1, 1, 1], 9 * [1]])
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)}
    expected = model(tokens, **inputs).logits
    enable(model)
    output = model(tokens, **inputs)
    assert relative_error(output.logits, expected) < 1e-4
    assert any(isinstance(x, DynamicCache) for x in output.values())


def test_bounds_that_cannot_be_kept_are_refused():
    model, batch = tiny_model("qwen3.5"), collated()
    enable(model)
    hole = torch.ones(1, 100).index_fill(1, torch.tensor([30]), 0)
    for changes, message in [
        ({"cu_seq_lens_q": torch.tensor([0, 20, 101])}, "end within the batch's tokens"),
        ({"cu_seq_lens_q": torch.tensor([0, 20, 10, 100])}, "never decrease"),
        ({"seq_idx": torch.zeros(100)}, r"seq_idx has the shape \[100\]"),
        ({"attention_mask": hole}, "padding may lie between samples but not within one"),
        ({"past_key_values": DynamicCache(config=model.config)}, "packed sequences cannot go into a cache"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**batch, **changes)
