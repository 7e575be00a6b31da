"""Saving and loading the plug-in's cache."""

import copy
import json
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from fork_server import run_forked
from hostile_headers import parts_of, with_extras, write_file
from plug_in_support import (
    assert_same_generation,
    assert_same_logits,
    columns_read,
    exact_cache,
    generate,
    left_padding,
)
from tiny_models import patterned_model, random_tokens, tiny_model

import longfold as lf
from longfold._arrays import from_native
from longfold.transformers import QualityWarning, _files, enable
from longfold.transformers._fingerprint import fingerprint


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "qwen3-next", "qwen3.5-multimodal"])
@pytest.mark.parametrize("name", ["int4", "basis-tq4"])
def test_a_loaded_cache_goes_on_as_the_saved_one(architecture, name, tmp_path):
    model, prompt, mask = tiny_model(architecture), random_tokens(1, 300), left_padding([3], 300)
    saved, loaded = enable(model, name), enable(model, name)
    model(prompt[:, :290], attention_mask=mask[:, :290], past_key_values=saved, logits_to_keep=1)
    saved.save(tmp_path / "file")
    generate(model, random_tokens(2, 10), loaded)
    loaded.load(tmp_path / "file")
    assert (loaded.nbytes, loaded.errors) == (saved.nbytes, saved.errors)
    with columns_read(model) as read:
        found = generate(model, prompt, loaded, mask)
    assert read[0] == 10
    assert_same_generation(found, generate(model, prompt, saved, mask))


def test_a_hybrid_model_in_a_new_process_reads_only_what_follows_its_file(tmp_path):
    model, tokens = tiny_model("qwen3.5"), random_tokens(1, 200)
    cache = exact_cache(model)
    with torch.no_grad():
        model(tokens[:, :128], past_key_values=cache)
        cache.save(tmp_path / "cache")
        model(tokens[:, 128:], past_key_values=cache)
    model.save_pretrained(tmp_path)
    tokens[0, 150] ^= 1
    program = f"""
import os, torch, transformers, longfold.transformers
os.chdir(os.path.dirname(__file__))
model = transformers.AutoModelForCausalLM.from_pretrained(".")
cache = longfold.transformers.enable(model, dtype="f32", hot_tokens=1024, device="cpu")
cache.load("cache")
options = dict(max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
logits = model.generate(torch.tensor({tokens.tolist()}), past_key_values=cache, **options).logits[0]
torch.save((logits, cache.reused_tokens), "out")
"""
    (tmp_path / "program.py").write_text(program)
    run_forked(tmp_path / "program.py")
    logits, reused = torch.load(tmp_path / "out")
    assert reused == 128
    assert_same_logits(logits, model(tokens).logits[:, -1].detach())


@pytest.mark.parametrize(
    ("options", "name", "message"),
    [
        ({"seed": 1}, "int4", "another model"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "int4", "another model"),
        ({"num_hidden_layers": 3}, "int4", "number of layers is 2 in the file and 3"),
        ({}, "tq3", 'keys of layer 0 is "int4" in the file and "tq3"'),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(options, name, message, tmp_path):
    model, other = tiny_model(), tiny_model(**options)
    cache, target = enable(model), enable(other, name)
    generate(model, random_tokens(1, 30), cache)
    cache.save(tmp_path / "file")
    generate(other, random_tokens(1, 5), target)
    before = target.get_seq_length()
    with pytest.raises(lf.FileError, match=message) as refusal:
        target.load(tmp_path / "file")
    assert refusal.value.cause == "mismatched"
    assert target.get_seq_length() == before


def test_what_is_not_one_sequence_of_a_model_is_refused(tmp_path):
    model = tiny_model()
    cache = enable(model)
    for rows in (0, 2):
        with pytest.raises(ValueError, match=f"one sequence, but the cache has {rows}"):
            cache.save(tmp_path / "file")
        cache.reset()
        generate(model, random_tokens(2, 5), cache)
    cache._batch.rows[0].save(tmp_path / "file")
    with pytest.raises(lf.FileError, match="not saved from a Transformers model"):
        cache.load(tmp_path / "file")


def test_a_header_full_of_extras_is_refused_before_they_become_arrays(tmp_path: Path) -> None:
    model, path = tiny_model(), tmp_path / "file"
    generate(model, random_tokens(1, 5), cache := enable(model))
    cache.save(path)
    header, data = with_extras(*parts_of(path), [str(index) for index in range(20_000)])
    with pytest.raises(lf.FileError, match="not saved from a Transformers model"):
        cache.load(write_file(path, header, data))
    with pytest.raises(lf.FileError, match="is damaged"):
        cache.load(write_file(path, header[:-1], data))


def test_a_part_is_not_loaded_over_and_over(tmp_path: Path) -> None:
    model, path = tiny_model(), tmp_path / "file"
    generate(model, random_tokens(1, 5), cache := enable(model))
    cache.save(path)
    sequence, extras = cache._batch.pages._native.load(bytes(path))
    record = json.loads(from_native(extras["transformers"], np.empty(0)).tobytes()) | {"parts": [[0, 0]] * 3}
    arrays = {"transformers": json.dumps(record).encode(), "part.0.0": path.read_bytes()}
    sequence.save(bytes(path), {name: np.frombuffer(each, np.int8) for name, each in arrays.items()})
    with pytest.raises(lf.FileError, match="is damaged"):
        cache.load(path)


def with_list(record: bytes, name: bytes, element: bytes, size: int) -> bytes:
    """The record with another list of that name, of about so many bytes."""
    others = json.dumps({key: x for key, x in json.loads(record).items() if key != name.decode()}).encode()
    return others[:-1] + b', "%s": [%s]}' % (name, ((b"," + element) * (size // (len(element) + 1)))[1:])


LONGEST_RECORD = (10 << 20) - 1000
HOSTILE_EXTRAS: dict[str, Callable[[bytes], dict[str, bytes]]] = {
    "a record of 120 MB": lambda record: {"transformers": record + b" " * 120_000_000},
    "another extra of 120 MB": lambda record: {"transformers": record, "part.0.1": bytes(120_000_000)},
    "nested": lambda record: {"transformers": b"[" * LONGEST_RECORD},
    "objects": lambda record: {"transformers": with_list(record, b"errors", b"{}", LONGEST_RECORD)},
    "lists as ids": lambda record: {"transformers": with_list(record, b"token_ids", b"[]", LONGEST_RECORD)},
    "ids": lambda record: {"transformers": with_list(record, b"token_ids", b"1", LONGEST_RECORD)},
    "padding": lambda record: {"transformers": with_list(record, b"padded_columns", b"1", LONGEST_RECORD)},
    "jumps": lambda record: {"transformers": with_list(record, b"jumps", b"[1,1]", LONGEST_RECORD)},
    "open lists": lambda record: {"transformers": (b'"jumps":[' + b"1" * 9000) * 1000},
}


@pytest.mark.parametrize("kind", HOSTILE_EXTRAS)
def test_hostile_extras_are_refused_in_under_100_megabytes(kind: str, tmp_path: Path, monkeypatch: Any) -> None:
    model, path = tiny_model(), tmp_path / "file"
    generate(model, random_tokens(1, 5), cache := enable(model))
    cache.save(path)
    sequence, extras = cache._batch.pages._native.load(bytes(path))
    hostile = HOSTILE_EXTRAS[kind](from_native(extras["transformers"], np.empty(0)).tobytes())
    sequence.save(bytes(path), {name: np.frombuffer(each, np.int8) for name, each in hostile.items()})
    read = []  # What the loader allocates is out of the tracer's sight.
    monkeypatch.setattr(_files, "from_native", lambda *x: read.append(from_native(*x)) or read[-1])
    tracemalloc.start()
    try:
        with pytest.raises(lf.FileError, match=r"is damaged|not saved from a Transformers model"):
            cache.load(path)
        assert tracemalloc.get_traced_memory()[1] + sum(x.nbytes for x in read) < 100e6
    finally:
        tracemalloc.stop()
        path.unlink()
    assert cache.get_seq_length() == 16


def test_a_row_is_saved_with_much_padding_only_if_it_can_be_loaded(tmp_path: Path) -> None:
    model = tiny_model()
    generate(model, random_tokens(1, 5), cache := enable(model), max_new_tokens=1)
    contents = cache._batch.contents
    cache._batch.contents = contents.laid_out(left_padding([600_000], 600_005).bool())
    cache.save(tmp_path / "file")
    cache._batch.contents = contents.laid_out(left_padding([1_100_000], 1_100_005).bool())
    with pytest.raises(ValueError, match="no room for 1,100,000 columns of padding"):
        cache.save(tmp_path / "file")
    cache.load(tmp_path / "file")
    assert cache._batch.contents.padding == [600_000]


def test_the_fingerprint_of_format_1_never_changes():
    rope = {"rope_type": "linear", "rope_theta": 10000, "factor": 2}
    weights = [torch.arange(count) / 7 for count in (5, 1000)]
    decoder = SimpleNamespace(
        config=SimpleNamespace(rope_parameters=rope, rms_norm_eps=1e-6), parameters=lambda: weights
    )
    assert fingerprint(decoder) == "0029c78e25d2de1adb829ee60f16155a2f63667c10590add535f856f08fd0704"

    rope |= {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "a_later_setting": 3, "beta_fast": None}
    weights.reverse()
    assert fingerprint(decoder) == "0029c78e25d2de1adb829ee60f16155a2f63667c10590add535f856f08fd0704"


def test_a_load_warns_again_of_a_ruinous_format(tmp_path):
    model = tiny_model(initializer_range=0.3)
    cache = enable(model, "basis-tq1")
    with pytest.warns(QualityWarning):
        generate(model, random_tokens(1, 300), cache)
    cache.save(tmp_path / "file")
    with pytest.warns(QualityWarning, match="basis-tq1 changes"):
        enable(model, "basis-tq1").load(tmp_path / "file")


@pytest.mark.parametrize("cut", ["crop", "reset", "select"])
def test_a_file_has_no_trace_of_tokens_that_are_gone(cut, tmp_path):
    """The errors are measured on tokens that then go."""
    model, files = tiny_model(), []
    for seed in (1, 2):
        kept, gone, cache = random_tokens(1, 64), random_tokens(1, 236, seed), enable(model)
        texts = torch.cat([torch.cat([kept, gone], dim=1), random_tokens(1, 300)])
        model.model(texts[: 1 + (cut == "select")], past_key_values=cache)
        assert None not in cache.errors
        if cut == "crop":
            cache.crop(-236)
        elif cut == "reset":
            generate(model, kept ^ 1, cache, max_new_tokens=1)
        else:
            cache.batch_select_indices(torch.tensor([1]))
        cache.save(tmp_path / "file")
        files.append((tmp_path / "file").read_bytes())
    assert files[0] == files[1]


@pytest.mark.parametrize(("architecture", "read"), [("llama", 10), ("qwen3.5-multimodal", 40)])
def test_a_file_of_the_first_release(architecture, read):
    """It has no ids from a multimodal model, whose prompt therefore cannot be compared, and is read again."""
    path, tokens = Path(__file__).parents[1] / "data" / f"version_1_{architecture}.safetensors", torch.arange(40)[None]
    model, mask = patterned_model(architecture), left_padding([3], 40)
    cache = exact_cache(model)
    cache.load(path)
    found = model(tokens[:, 30:], attention_mask=mask, past_key_values=copy.deepcopy(cache)).logits[:, -1]
    expected = generate(model, tokens, mask=mask)
    assert_same_logits(found, expected.logits[0])
    with columns_read(model) as widths:
        assert_same_generation(generate(model, tokens, cache, mask), expected)
    assert widths[0] == read
    with pytest.raises(lf.FileError, match="another model"):
        exact_cache(tiny_model(architecture)).load(path)


@torch.no_grad()
def test_compressed_pages_of_version_1_give_their_answers_and_go_on(tmp_path):
    data, tokens = Path(__file__).parents[1] / "data", (torch.arange(340) ** 2 % 251)[None]
    model = patterned_model("llama")
    cache, again = (enable(model, "int4", hot_tokens=4, exact_prefix=0) for _ in range(2))
    cache.load(data / "version_1_llama_int4.safetensors")
    found = model(tokens[:, 200:204], past_key_values=cache).logits[0, -1]
    assert_same_logits(found, torch.from_numpy(np.load(data / "version_1_answers.npz")["logits"]))

    model(tokens[:, 204:336], past_key_values=cache)
    cache.save(tmp_path / "file")
    again.load(tmp_path / "file")
    found, expected = (model(tokens[:, 336:], past_key_values=each).logits for each in (again, cache))
    assert_same_logits(found, expected)
    torch.testing.assert_close(found, model(tokens).logits[:, 336:], rtol=0, atol=0.02)
