"""The tarball as a user installs it, and the cases that need nothing from Python."""

import gzip
import json
import re
import shutil

import pytest
from web_support import ROOT, SOURCE, cases_in, run

import longfold as lf

WGSL = ROOT / "src" / "backends" / "webgpu" / "wgsl"
# These need binding arrays, which only wgpu-native has.
NATIVE_ONLY = ["slabs/read_many.wgsl", "slabs/write_many.wgsl"]


def test_it_is_one_small_module_without_dependencies(project):
    assert [path.name for path in (project / "node_modules").glob("[!.]*")] == ["longfold"]
    package = project / "node_modules" / "longfold"
    assert not any("ependencies" in name for name in json.loads((package / "package.json").read_text()))
    assert sum(len(gzip.compress(path.read_bytes())) for path in package.iterdir()) <= 1_000_000
    code = (package / "index.js").read_text()
    assert not re.search(r"WebAssembly\.(Suspending|promising)|SharedArrayBuffer|Atomics\.|new Function|\beval\(", code)


def test_the_example_has_right_types_and_runs(project):
    shutil.copy(SOURCE / "example" / "example.ts", project)
    run("tsc", "--strict", "--target", "es2022", "--module", "nodenext", "example.ts", cwd=project)
    assert re.match(r"4096 outputs from 1000 tokens .* WebAssembly SIMD", run("node", "example.js", cwd=project))


def test_the_types_name_every_format_and_refuse_mistakes(project):
    lines = [
        'import { type Format, type GpuTensor, type HostTensor, type Sequence, gatedDeltaRule } from "longfold";',
        f"export const formats: Record<Format, true> = {json.dumps(dict.fromkeys(lf.FORMATS, True))};",
        "declare const sequence: Sequence, host: HostTensor<Float32Array>, gpu: GpuTensor;",
        "export const lse: Float32Array = (await sequence.attend(0, host, { returnLse: true })).lse.data;",
        "declare const bits: HostTensor<Uint16Array>;",
        "export const o: Uint16Array = (await gatedDeltaRule(host, host, bits, host, host, sequence.cache)).out.data;",
    ]
    for mistake in ["attend(0, host).data", "attend(0, gpu).then", "attend(0, gpu, { return_lse: true })", "id"]:
        lines += ["// @ts-expect-error", f"sequence.{mistake};"]
    (project / "types.ts").write_text("\n".join(lines))
    run("tsc", "--noEmit", "--strict", "--target", "es2022", "--module", "nodenext", "types.ts", cwd=project)


@pytest.mark.parametrize("page", [SOURCE / "README.md", ROOT / "docs" / "javascript.md"], ids=["readme", "manual"])
def test_the_snippets_run(project, page):
    snippets = re.findall(r"^```js\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    assert run("node", "--input-type=module", "--eval", "\n".join(snippets), cwd=project)


@pytest.mark.parametrize("case", cases_in("any-device.js"))
def test_on_any_device(engine, case):
    engine(case)


@pytest.mark.parametrize("case", cases_in("webgpu.js"))
def test_on_webgpu(chromium, case):
    chromium(case)


def test_the_cpu_in_a_browser(chromium):
    chromium("passesTheSelfTest", target="cpu")


def test_chromium_compiles_every_shader(chromium):
    files = {str(path.relative_to(WGSL)): path.read_text() for path in WGSL.rglob("*.wgsl")}
    # Only `longfold bench` makes this one, to find how fast a device reads.
    read_probe = "const WORKGROUP_BYTES = 65536u;\n" + files["lib/common.wgsl"] + files["ops/sum_words.wgsl"]
    result = chromium("compilesEveryShader", {"formats": list(lf.FORMATS), "files": files, "others": [read_probe]})
    assert sorted(result["unused"]) == NATIVE_ONLY
