"""An empty project with the tarball installed, a static server on loopback, Node, and headless Chromium."""

import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from playwright.sync_api import sync_playwright
from web_support import BUILT, MODEL, SOURCE, run

# SwiftShader needs no GPU, and is the same on every machine.
BROWSER_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
IN_NODE = """
import { text } from "node:stream/consumers";
import { run } from "./cases.js";
console.log(JSON.stringify(await run(JSON.parse(await text(process.stdin)))));
"""
IN_WORKER = """request => new Promise((resolve, reject) => {
  window.worker ??= new Worker("cases.js", { type: "module" });
  worker.onmessage = ({ data }) => resolve(JSON.stringify(data));
  worker.onerror = ({ message }) => reject(message);
  worker.postMessage(JSON.parse(request));
  setTimeout(reject, 600_000, "the case did not end");
})"""


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "package.json").write_text('{"type": "module"}')
    (tarball,) = BUILT.glob("longfold-*.tgz")
    run("npm", "install", "--offline", "--no-audit", "--no-fund", tarball, cwd=folder)
    installed = f"--alias:longfold={folder / 'node_modules' / 'longfold' / 'index.js'}"
    options = ["--bundle", "--format=esm", "--tsconfig-raw={}", installed, "--outfile=cases.js"]
    run("esbuild", SOURCE / "tests" / "cases" / "run.js", *options, cwd=folder)
    (folder / "page").symlink_to(BUILT / "page")
    return folder


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="session")
def site(project):
    """It sends no header that would isolate the origin."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=project)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def model_folder(project):
    """Served as /model."""
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    (project / "model").symlink_to(folder)
    return folder


@pytest.fixture(scope="session")
def browser():
    names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else ["chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"no {names[0]} found; install it (on Debian, `apt-get install chromium`) or name one in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


def value_of(answer):
    outcome = json.loads(answer)
    assert "value" in outcome, outcome["error"]
    return outcome["value"]


@pytest.fixture(scope="session")
def node(project):
    """Runs a case in Node, where "auto" is the CPU."""

    def run_case(name, given=None):
        request = json.dumps({"name": name, "target": "auto", "given": given})
        return value_of(run("node", "--input-type=module", "--eval", IN_NODE, cwd=project, stdin=request))

    return run_case


@pytest.fixture(scope="session")
def chromium(browser, site):
    """Runs a case in a worker, on WebGPU unless another device is named."""
    page = browser.new_page()
    page.goto(site)
    assert not page.evaluate("crossOriginIsolated")

    def run_case(name, given=None, target="webgpu"):
        return value_of(page.evaluate(IN_WORKER, json.dumps({"name": name, "target": target, "given": given})))

    return run_case


@pytest.fixture(params=["node", "chromium"])
def engine(request):
    return request.getfixturevalue(request.param)
