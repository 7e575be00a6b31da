"""The real server with a trained model, driven by the `openai` client."""

import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import torch
from engines import ON_GPU, Answer, by_plug_in, by_transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from longfold.cli.documents import python_reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK, ANSWER = 1024, 10
# They fill 16, 17 and 19 blocks, and each answer needs one more.
LENGTHS, BLOCKS = (1018, 1083, 1212), 52


class Server:
    def __init__(self, process, port):
        self.process, self.url = process, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", timeout=600, max_retries=0)

    def metric(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            return float(re.search(rf"^vllm:{name}{{.*}} (.*)$", reply.read().decode(), re.MULTILINE)[1])

    def wait_until_idle(self, seconds):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if self.metric("num_requests_running") == 0:
                    return
            except OSError:
                pass  # It does not listen yet.
            time.sleep(0.5)
        pytest.fail(f"the server has not come to rest; its status is {self.process.poll()}")

    def complete(self, prompt):
        """The answer's `logprobs` are a dictionary of the five likeliest tokens at each step."""
        reply = self.client.completions.create(
            model=MODEL,
            prompt=prompt,
            max_tokens=ANSWER,
            temperature=0,
            logprobs=5,
            extra_body={"return_tokens_as_token_ids": True, "ignore_eos": True},
        )
        found = reply.choices[0].logprobs
        tops = [{token_id(name): value for name, value in top.items()} for top in found.top_logprobs]
        return Answer(prompt, list(map(token_id, found.tokens)), tops, reply.usage.prompt_tokens_details.cached_tokens)


def token_id(name):
    return int(name.removeprefix("token_id:"))


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"""--kv-cache-dtype longfold_int4 --host 127.0.0.1 --port {port} --enforce-eager --max-model-len 2048
        --max-num-seqs 4 --max-num-batched-tokens {CHUNK} --kv-cache-memory-bytes 256M --gpu-memory-utilization 0.1
        --block-size 64 --num-gpu-blocks-override {BLOCKS + 1} --enable-prompt-tokens-details""".split()
    if ON_GPU:
        flags += ["--dtype=float16"]  # In bf16, rounding moves this model's log-probabilities more than int4 does.
    else:
        flags += ["--dtype=float32", "--worker-extension-cls=cpu_library.Extension", '-cc={"custom_ops":["none"]}']
    with subprocess.Popen([Path(sys.executable).with_name("vllm"), "serve", MODEL, *flags]) as process:
        try:
            started = Server(process, port)
            started.wait_until_idle(900)
            yield started
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=20)[1]:
                survivor.kill()
            process.kill()


@pytest.fixture(scope="module")
def text():
    return AutoTokenizer.from_pretrained(MODEL).encode(python_reference()[:30_000])


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def check(model, answers):
    """The server is about as near to the exact model as the Transformers plug-in is, and as near to the plug-in."""

    def gap(tops, table):
        return np.mean(
            [abs(value - row[token]) for top, row in zip(tops, table, strict=True) for token, value in top.items()]
        )

    gaps = []
    for answer in answers:
        exact, plug_in = by_transformers(model, answer), by_plug_in(model, "int4", answer, CHUNK)
        its_tops = [{token: row[token] for token in top} for top, row in zip(answer.logprobs, plug_in, strict=True)]
        gaps.append([gap(answer.logprobs, exact), gap(answer.logprobs, plug_in), gap(its_tops, exact)])
    print("The server from the exact model, the server from the plug-in, and the plug-in from the exact model:", gaps)
    from_exact, from_plug_in, format_error = np.mean(gaps, axis=0)
    assert from_exact < 1.5 * format_error
    assert from_plug_in < 1.5 * format_error
    assert np.max(gaps) < 0.2


def test_concurrent_requests_in_too_little_cache_and_then_a_shared_prefix(server, model, text):
    prompts = [text[1500 * index :][:length] for index, length in enumerate(LENGTHS)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(server.complete, prompts))
    assert server.metric("num_preemptions_total") > 0

    first = server.complete(text[5000:5700])
    second = server.complete(text[5000:6010])
    assert (first.cached_tokens, second.cached_tokens) == (0, 640)
    check(model, [*answers, second])


def test_a_cancelled_stream_leaves_nothing_behind(server, model, text):
    options = {"max_tokens": 1500, "stream": True, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(model=MODEL, prompt=text[6100:6226], **options) as stream:
        assert all(next(stream).choices for _ in range(3))
    server.wait_until_idle(60)
    assert server.metric("kv_cache_usage_perc") == 0

    # This one begins in the first page of that one, and is short enough to be exact throughout.
    answer = server.complete(text[6100:6170] + text[:60])
    assert answer.cached_tokens == 64
    for top, exact in zip(answer.logprobs, by_transformers(model, answer), strict=True):
        assert list(top.values()) == pytest.approx(exact[list(top)].tolist(), abs=0.3 if ON_GPU else 1e-3)


def test_chat(server):
    question = {"role": "user", "content": "What is the capital of France?"}
    reply = server.client.chat.completions.create(model=MODEL, messages=[question], max_tokens=8, temperature=0)
    assert "Paris" in reply.choices[0].message.content
