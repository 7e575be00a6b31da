"""The page as a visitor uses it, and its model beside Python's."""

import base64
import json
import re
import shutil

import pytest
import torch
from playwright.sync_api import expect
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig, LlamaForCausalLM
from web_support import BUILT, ROOT, encode

import longfold.transformers

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def page(browser, site):
    context = browser.new_context(
        permissions=["clipboard-read", "clipboard-write"], viewport={"width": 1000, "height": 800}
    )
    page = context.new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.goto(f"{site}/page/")
    # Without a GPU, drawing a bar that moves takes more time than the work that it stands for.
    page.locator("progress").evaluate_all("bars => bars.forEach(bar => { bar.style.visibility = 'hidden' })")
    yield page
    context.close()
    assert not faults


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()
    expect(page.locator("#ask")).to_be_enabled(timeout=600_000)


def photograph(page, name):
    page.screenshot(path=BUILT / f"{name}.png", full_page=True)


def tiny_llama(vocabulary):
    """With SmolLM2's heads. A software GPU reads only a few tokens a second through the whole of that."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 64, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    config.initializer_range = 0.06
    return LlamaForCausalLM(config).bfloat16()


def save(model, folder):
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": config["rope_parameters"]["rope_theta"]}))


def read_in_browser(chromium, source, chunks, **options):
    """The logits after each chunk, and the file of the cache."""
    own = encode({"keys": "int4", "values": "int4", **options})
    answer = chromium("givesLogits", {"source": source, "chunks": chunks, "options": own})
    return torch.tensor(answer["logits"]), base64.b64decode(answer["file"])


@torch.no_grad()
def read_in_python(model, chunks, cache):
    # Asked for all the logits, Longfold's cache would compress between the pages of a chunk, as it does in decoding.
    passes = [model(torch.tensor([chunk]), past_key_values=cache, logits_to_keep=1) for chunk in chunks]
    return torch.stack([each.logits[0, -1] for each in passes])


def relative_error(got, want):
    centred = want - want.mean(-1, keepdim=True)
    return ((got - want).norm(dim=-1) / centred.norm(dim=-1)).max().item()


def test_the_tokenizer_is_pythons(chromium, site, model_folder):
    # Transformers would put GPT-2's rule for digits in place of the file's.
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    odd = "It's  2024:\t12.5%,\r\n\n  Zoë'll pay ½ €…   世界 🙂\u00a0x\u0085 I'M  7 " + "=" * 200 + " <|im_end|> "
    texts = [(ROOT / "docs" / "cache.md").read_text(), odd, ""]
    results = chromium("tokenizes", {"source": f"{site}/model", "texts": texts})
    assert [result["ids"] for result in results] == [tokenizer.encode(text).ids for text in texts]
    assert [result["text"] for result in results] == texts


def test_smollm2_has_pythons_logits_through_int4(chromium, site, model_folder, tmp_path):
    """Keys that differ by 1e-5 may get other codes, and so move the logits by 1%. So Python takes the browser's."""
    ids = AutoTokenizer.from_pretrained(model_folder)((ROOT / "README.md").read_text()).input_ids
    # The second page is the shortest that holds codes and leaves the first token exact.
    prompt, steps = ids[:128], [ids[128:129], ids[129:130]]
    got, file = read_in_browser(chromium, f"{site}/model", [prompt, *steps], hot_tokens=0)
    model, cache = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32), DynamicCache()
    assert relative_error(got[:1], read_in_python(model, [prompt], cache)) < 1e-4

    (tmp_path / "cache.safetensors").write_bytes(file)
    browsers = longfold.load(tmp_path / "cache.safetensors", device="cpu")
    pythons = browsers.cache.sequence()
    for index, layer in enumerate(cache.layers):
        exact = [side[0].transpose(0, 1) for side in (layer.keys, layer.values)]
        pythons.append(index, *exact)
        stored = [torch.as_tensor(side)[: len(prompt)] for side in browsers.read(index)]
        for side, found, own in zip(exact, stored, map(torch.as_tensor, pythons.read(index)), strict=True):
            assert (found - side).norm().item() == pytest.approx((own - side).norm().item(), rel=0.1)
            side.copy_(found)
    assert relative_error(got[1:], read_in_python(model, steps, cache)) < 5e-3


def test_a_long_text_gives_pythons_logits(chromium, site, project):
    save(tiny_llama(256), project / "tiny")
    ids = torch.randint(256, (513,)).tolist()
    chunks = [ids[start : start + 128] for start in range(0, len(ids), 128)]
    got, _ = read_in_browser(chromium, f"{site}/tiny", chunks)
    model = AutoModelForCausalLM.from_pretrained(project / "tiny", dtype=torch.float32)
    want = read_in_python(model, chunks, longfold.transformers.enable(model, "int4", device="cpu"))
    assert relative_error(got, want) < 1e-2


def test_the_demo_answers_from_a_hub(page, site, model_folder):
    page.locator("#hub").fill(f"{site}/model")
    page.locator("#text").fill("The parrot's name is Biscuit.")
    press(page, "Ask")
    photograph(page, "demo")
    expect(page.locator("#demo-status")).to_have_text("Done")
    expect(page.locator("#demo-output")).to_contain_text("Biscuit")
    for figure in ("reading", "writing"):
        expect(page.locator(f"#{figure}")).to_have_text(re.compile(r"[\d.]+ tokens/s"))


def test_a_folders_model_reads_the_long_text_and_its_markup_stays_text(page, model_folder, tmp_path):
    tokenizer = json.loads((model_folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    model = tiny_llama(len(vocabulary))
    # Its layers add nothing, and its embeddings make a newline lead to the markup, and that to the end.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_("o_proj" not in name and "down_proj" not in name and "embed" not in name)
        embeddings = model.model.embed_tokens.weight
        embeddings[vocabulary["Ċ"], :2] = torch.tensor([1.0, 0])
        embeddings[-1, :2] = torch.tensor([2.0, 2])
        embeddings[vocabulary["<|im_end|>"], :2] = torch.tensor([0.0, 9])
    save(model, tmp_path)
    vocabulary[MARKUP.replace(" ", "Ġ")] = vocabulary.pop(max(vocabulary, key=vocabulary.get))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))

    page.locator("#folder").set_input_files(tmp_path)
    page.locator("#text").fill(page.locator("#text").input_value()[:2000] + MARKUP)
    press(page, "Ask")
    expect(page.locator("#demo-output")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0
    cache, f16 = (float(page.locator(f"#{name}").inner_text().removesuffix(" MB")) for name in ("bytes", "f16Bytes"))
    assert 0 < cache < f16

    page.locator("#text").fill("word " * 3000)
    press(page, "Ask")
    expect(page.locator("#demo-status")).to_have_text(re.compile(r"Failed: .* have 30\d\d tokens"))


def test_a_missing_or_cut_model_is_named(page, site, model_folder, tmp_path):
    page.locator("#hub").fill(f"{site}/{MARKUP}")
    press(page, "Ask")
    expect(page.locator("#demo-status")).to_contain_text(f"{MARKUP}/tokenizer.json answered with the status 404")
    assert page.locator("img").count() == 0
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(model_folder / name, tmp_path)
    with (model_folder / "model.safetensors").open("rb") as weights:
        (tmp_path / "model.safetensors").write_bytes(weights.read(100_000))
    page.locator("#folder").set_input_files(tmp_path)
    press(page, "Ask")
    expect(page.locator("#demo-status")).to_have_text("Failed: model.safetensors is cut short")


def test_a_visitor_can_copy_the_self_test_and_the_benchmark(page):
    def copied():
        press(page, "Copy result")
        expect(page.locator("#device-status")).to_have_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    page.locator("#target").select_option("cpu")
    press(page, "Self-test")
    assert re.search(r"WebAssembly SIMD.*ok .* decode over int4.*The self-test passed", copied(), re.DOTALL)
    photograph(page, "self-test")
    page.locator("#context").select_option("2048")
    press(page, "Benchmark")
    assert re.search(r"int4 +[\d.]+ +[\d.]+ +- +[\d.]+\n +tq4", copied())
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    photograph(page, "benchmark")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_benchmark_times_a_gpu(chromium):
    timing = chromium("timesDecode", {"format": "int4", "tokens": 2048, "rotationBytes": 0, "warmUpSeconds": 0})
    assert timing["microseconds"] > 0
    assert 0.25 < timing["bytes"] / (2048 * 8 * 128 * 4) < 0.4
