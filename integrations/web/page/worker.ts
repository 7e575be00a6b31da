// All of the page's work, so that the page itself stays responsive.
import { type Device, openDevice, selfTest } from "longfold";
import { openTimedGpu, timeDecode } from "./benchmark.js";
import { Reader, type Update } from "./demo/answer.js";
import type { Source } from "./demo/model-files.js";

export type Target = "webgpu" | "portable" | "cpu";
export type Request =
  | { job: "self-test"; target: Target }
  | { job: "benchmark"; target: Target; tokens: number }
  | { job: "demo"; source: Source; text: string; question: string };
export type Reply = Update & { line?: string; error?: string; isLast?: boolean };

const reply = (message: Reply) => postMessage(message);
let open: { name: string; reader: Reader } | undefined;

async function onDevice(target: Target, work: (device: Device) => Promise<void>): Promise<void> {
  const device = await (target === "cpu" ? openDevice("cpu") : openTimedGpu(target === "portable"));
  const hasSubgroups = target === "webgpu" && device.gpu?.features.has("subgroups");
  const mode = target === "portable" ? "at default limits" : `${hasSubgroups ? "with" : "without"} subgroups`;
  reply({ line: `${navigator.userAgent}\n${device.name}${device.gpu ? `, ${mode}` : ""}\n` });
  try {
    await work(device);
  } finally {
    device.dispose();
    device.gpu?.destroy();
  }
}

async function runSelfTest(device: Device): Promise<void> {
  reply({ status: "Testing" });
  await selfTest(device, ({ name, error, bound }) =>
    reply({ line: `${error <= bound ? "ok  " : "FAIL"}  ${error.toExponential(1).padEnd(7)}  ${name}` }),
  );
  reply({ status: "Passed", line: "\nThe self-test passed." });
}

async function runBenchmark(device: Device, tokens: number): Promise<void> {
  const row = (...cells: string[]) => reply({ line: cells.map((cell, at) => cell.padStart(at ? 12 : 6)).join("") });
  reply({ line: `Decode at ${tokens} tokens, 32 heads on 8 of 128` });
  row("format", "MB", "µs", "µs on GPU", "GB/s");
  const formats = ["f16", "int8", "int4", "tq4"] as const;
  for (const [index, format] of formats.entries()) {
    reply({ status: `Timing ${format}`, progress: index / formats.length });
    // Short contexts rotate over fewer bytes, so that a slow device has a setting that ends soon.
    const rotationBytes = Math.min(device.gpu ? 256e6 : 64e6, tokens ** 2 / 4);
    const timing = await timeDecode(device, { format, tokens, rotationBytes, warmUpSeconds: 1 });
    const { bytes, microseconds, gpuMicroseconds } = timing;
    const speed = bytes / 1000 / (gpuMicroseconds ?? microseconds);
    row(format, ...[bytes / 1e6, microseconds, gpuMicroseconds, speed].map((cell) => cell?.toFixed(1) ?? "-"));
  }
  reply({ status: "Done" });
}

async function runDemo(source: Source, text: string, question: string): Promise<void> {
  const name = typeof source === "string" ? source : source.map((it) => [it.name, it.size, it.lastModified]).join();
  const earlier = open;
  open = undefined;
  if (earlier?.name !== name) earlier?.reader.close();
  const reader = earlier?.name === name ? earlier.reader : await Reader.open(source, reply);
  try {
    await reader.answer(text, question, reply);
    open = { name, reader };
  } catch (error) {
    if (error instanceof RangeError) open = { name, reader };
    else reader.close(); // Its device may be lost.
    throw error;
  }
}

self.onmessage = async ({ data: request }: MessageEvent<Request>) => {
  try {
    if (request.job === "demo") await runDemo(request.source, request.text, request.question);
    else if (request.job === "self-test") await onDevice(request.target, runSelfTest);
    else await onDevice(request.target, (device) => runBenchmark(device, request.tokens));
    reply({ progress: 1, isLast: true });
  } catch (error) {
    reply({ error: error instanceof Error ? error.message : `${error}`, isLast: true });
  }
};
