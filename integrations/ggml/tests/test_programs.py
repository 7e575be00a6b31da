"""llama.cpp's own programs, as they come, with the library loaded."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from driver import CHECKOUT, LIBRARY, PROGRAMS

LOADED = {"GGML_BACKEND_PATH": str(LIBRARY)}

# ggml's reference code takes hours over all of its cases. These are a regular expression over their parameters, from
# the start.
SOME_CASES = "|".join(
    [
        r"hsk=(40|64|72|80|96|128|192|576),.*,kv=(17|96|113|128|256),nb=[123],",
        r"hsk=(64|65|128),.*,kv=(17|113),nb=75,.*sinks=1",
        r"hsk=(64|576),.*,kv=512,nb=1,.*sinks=1",
        r"hs=.*,n_cells=",
    ]
)


def run(program, *arguments, variables=LOADED):
    command = [PROGRAMS / program, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout + result.stderr


def serving(type_name):
    return f"longfold: serving attention over {type_name} keys and {type_name} values"


def test_ggmls_own_tests_pass():
    cases = os.environ.get("LONGFOLD_GGML_CASES", f"^(?:{SOME_CASES})")
    output = run("test-backend-ops", "-b", "Longfold", "-o", "FLASH_ATTN_EXT", "-p", cases, "-j", 2)
    passed, tried = map(int, re.search(r"(\d+)/(\d+) tests passed", output).groups())
    print(passed, "cases passed")
    assert passed == tried >= 200
    for type_name in ("f16", "bf16", "q8_0", "q4_0"):
        assert serving(type_name) in output


SHORT_TEXT = ["-f", CHECKOUT / "docs" / "build.md", "-c", 512, "-b", 512, "--chunks", 4]
ESTIMATE = r"Final estimate: PPL = ([\d.]+)"


def perplexity(model, type_name, *arguments, variables):
    cache = ["-ctk", type_name, "-ctv", type_name]
    output = run("llama-perplexity", "-m", model, "--no-warmup", *cache, *arguments, variables=variables)
    assert (serving(type_name) in output) == bool(variables)
    return output


def stock_and_ours(pattern, *arguments):
    figures = [float(re.search(pattern, perplexity(*arguments, variables=each))[1]) for each in ({}, LOADED)]
    print(arguments[1], figures)
    return figures


@pytest.fixture(scope="module")
def stock_f16(model, tmp_path_factory):
    """The perplexity of the short text under ggml's own attention and an f16 cache, and a file of its logits."""
    logits = tmp_path_factory.mktemp("f16") / "logits"
    output = perplexity(model, "f16", *SHORT_TEXT, "-fa", "auto", "--kl-divergence-base", logits, variables={})
    yield float(re.search(ESTIMATE, output)[1]), logits
    logits.unlink()


def test_f16_keeps_its_perplexity(model, stock_f16):
    stock, _ = stock_f16
    ours = float(re.search(ESTIMATE, perplexity(model, "f16", *SHORT_TEXT, "-fa", "auto", variables=LOADED))[1])
    print("f16", [stock, ours])
    assert ours == pytest.approx(stock, rel=0.005)


def test_q8_0_keeps_its_perplexity(model):
    stock, ours = stock_and_ours(ESTIMATE, model, "q8_0", *SHORT_TEXT, "-fa", "on")
    assert ours == pytest.approx(stock, rel=0.005)


def test_q4_0_keeps_its_perplexity(model, tmp_path):
    """Any small difference flips some codes of the next layer, so that two runs soon draw independent rounding errors.

    Those move the perplexity of a thousand tokens by about 1%, and that of these 23,808 by about 0.2%.
    """
    text = tmp_path / "text.md"
    text.write_bytes(b"".join(path.read_bytes() for path in sorted((CHECKOUT / "docs").glob("*.md"))))
    # With a stride, it scores 496 tokens of each 512, and not only the second half.
    options = ["-f", text, "-c", 256, "-b", 256, "--ppl-stride", 496, "--chunks", 48]
    stock, ours = stock_and_ours(r"\[48\]([\d.]+)", model, "q4_0", *options)
    assert ours == pytest.approx(stock, rel=0.005)


def test_q4_0_stays_as_near_to_an_f16_cache(model, stock_f16):
    _, logits = stock_f16
    options = [*SHORT_TEXT, "--kl-divergence-base", logits, "--kl-divergence"]
    stock, ours = stock_and_ours(r"Mean +KLD: +([\d.]+)", model, "q4_0", *options)
    assert ours < 1.1 * stock


@pytest.mark.parametrize(
    ("disguise", "reason"),
    [
        ('const char* ggml_version() { return "0.9.4"; }', "its version is 0.9.4"),
        ('const char* ggml_op_name(int) { return "TRI"; }', "is not FLASH_ATTN_EXT"),
        ("const char* ggml_get_name(const char* tensor) { return tensor + 8; }", "its tensors have another layout"),
        ("void* ggml_backend_dev_backend_reg(void*) { static int api = 1; return &api; }", "its back-end API is 1"),
    ],
)
def test_another_ggml_is_refused(tmp_path, disguise, reason):
    """One function of ggml answers as another release's would."""
    source, shim = tmp_path / "other.cc", tmp_path / "other.so"
    source.write_text(f'extern "C" {disguise}')
    subprocess.run([os.environ.get("CXX", "c++"), "-shared", "-fPIC", source, "-o", shim], check=True)
    output = run("llama-bench", "--list-devices", variables=LOADED | {"LD_PRELOAD": str(shim)})
    assert re.search(f"longfold: not loading.*{reason}", output)
    assert "loaded Longfold" not in output


@contextmanager
def server(model, folder, *arguments):
    """Yields a function that posts to llama-server, whose cache is q4_0 and whose flash attention is `auto`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **fields):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(fields).encode())
        request.add_header("Content-Type", "application/json")
        with opener.open(request, timeout=600) as response:
            return json.load(response)

    def is_ready():
        with suppress(OSError):
            return bool(post("tokenize", content="a"))

    command = [PROGRAMS / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["-ctk", "q4_0", "-ctv", "q4_0", "--slot-save-path", folder, "--cache-ram", "0", *arguments]
    log = folder / "server.log"
    with log.open("w") as file, subprocess.Popen(command, env=os.environ | LOADED, stdout=file, stderr=file) as process:
        try:
            deadline = time.monotonic() + 300
            while not is_ready():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield post
        finally:
            process.kill()
    assert serving("q4_0") in log.read_text()
    assert "leaving attention" not in log.read_text()
    assert "set to disabled" not in log.read_text()


SENTENCES = [
    " The ship left the harbour at dawn and sailed north.",
    " My aunt grows apples, pears and plums in her garden.",
    " Seven students solved the hardest problem before lunch.",
]


def repeated(sentence, times):
    return "Copy this line many times:" + sentence * times


def goes_on(answer, sentence):
    """Only attention over the right tokens can tell what comes next."""
    return len(answer["content"]) > len(sentence) and (sentence * 20).startswith(answer["content"])


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_the_server_answers_parallel_requests_and_restores_a_slot(model, tmp_path, cache):
    with server(model, tmp_path, "-c", "1536", "-np", "3", cache) as post:

        def complete(prompt, slot):
            return post("completion", prompt=prompt, id_slot=slot, n_predict=20, temperature=0)

        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(complete, [repeated(sentence, 8) for sentence in SENTENCES], range(3)))
        assert all(map(goes_on, answers, SENTENCES)), [answer["content"] for answer in answers]

        saved = post("slots/0?action=save", filename="slot.bin")["n_saved"]
        assert post("slots/1?action=restore", filename="slot.bin")["n_restored"] == saved > 90
        answer = complete(repeated(SENTENCES[0], 11), 1)
        assert answer["timings"]["cache_n"] == saved
        assert goes_on(answer, SENTENCES[0]), answer["content"]


def test_the_server_shifts_its_context(model, tmp_path):
    with server(model, tmp_path, "-c", "256", "-np", "1", "--context-shift") as post:
        # A model that loses its first token, the attention sink, writes nonsense under ggml's own attention too.
        answer = post("completion", prompt=repeated(SENTENCES[0], 21), n_predict=40, n_keep=4, temperature=0)
    assert answer["truncated"]
    assert answer["tokens_predicted"] == 40
    assert goes_on(answer, SENTENCES[0]), answer["content"]
