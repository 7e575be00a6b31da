// Cases for a GPU.
import * as lf from "longfold";
import { countBuffers } from "./any-device.js";
import {
  expect,
  expectClose,
  expectRejection,
  expectThrow,
  keys,
  knownAttention,
  makeCache,
  queries,
  rows,
  table,
} from "./support.js";

function upload(gpu, { data, shape }, dtype = "f32") {
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  const buffer = gpu.createBuffer({ size: Math.ceil(data.byteLength / 16) * 16, usage });
  gpu.queue.writeBuffer(buffer, 0, data);
  return { buffer, dtype, shape };
}

async function download(gpu, { buffer, shape }) {
  const copy = gpu.createBuffer({ size: buffer.size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  const encoder = gpu.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  gpu.queue.submit([encoder.finish()]);
  await copy.mapAsync(GPUMapMode.READ);
  return { data: new Float32Array(copy.getMappedRange()), shape };
}

const requestDevice = async (descriptor) => (await navigator.gpu.requestAdapter()).requestDevice(descriptor);

async function expectRightDecode(device) {
  const [cache, k, q] = [makeCache(device), keys(400), queries(1)];
  for (let at = 3; at < k.data.length; at += 256) k.data[at] *= 6;
  const sequence = cache.sequence();
  await sequence.append(0, k, keys(400));
  expectClose("the keys", (await sequence.read(0)).k, k, 0.12);
  expectClose("decode", await sequence.attend(0, q), await knownAttention(sequence, q), 2e-3);
  cache.dispose();
}

export async function opensWithSubgroupsAndLargeBuffers({ gpu }) {
  expect(gpu.features.has("subgroups") && gpu.limits.maxStorageBufferBindingSize > 2 ** 27, "it has only the defaults");
}

export async function runsOnTheCallersDeviceAtDefaultLimits() {
  const gpu = await requestDevice();
  expect(!gpu.features.has("subgroups") && gpu.limits.maxComputeWorkgroupStorageSize === 16384, "it has more");
  const device = await lf.openDevice(gpu);
  await expectRightDecode(device);
  device.dispose();
  const kept = await download(gpu, upload(gpu, { data: Float32Array.of(1, 2, 3, 4), shape: [4] }));
  expect(kept.data[3] === 4, "the caller's device did not outlive ours");
  gpu.destroy();
}

/** To permute the indices of a workgroup's threads is to deal them out among subgroups in another way. */
export async function runsWhicheverThreadsShareASubgroup() {
  const gpu = await requestDevice({ requiredFeatures: ["subgroups"] });
  let permuted = 0;
  gpu.createShaderModule = ({ code }) => {
    const permute = () => ++permuted && "given: u32) { let thread = given * 37u % THREADS;";
    const main = /(?<=fn main\(.*local_invocation_index\) )thread: u32\) \{/;
    return GPUDevice.prototype.createShaderModule.call(gpu, {
      code: code.includes("subgroupShuffle") ? code.replace(main, permute) : code,
    });
  };
  await expectRightDecode(await lf.openDevice(gpu));
  expect(permuted >= 2, `${permuted} shaders were changed`);
  gpu.destroy();
}

export async function recordsIntoTheCallersEncoder(device) {
  const { gpu } = device;
  const [cache, k, v, q] = [makeCache(device), keys(401), keys(401), queries(1)];
  const sequence = cache.sequence();
  const [ownK, ownV, source, ownQ] = [k, v, q, queries(1)].map((tensor) => upload(gpu, tensor));
  const part = (tensor, first, count) => ({ ...tensor, shape: [count, 2, 128], offset: first * 256 });
  gpu.queue.submit = () => expect(false, "something was submitted");
  const encoder = gpu.createCommandEncoder();
  device.record(encoder, () => sequence.append(0, part(ownK, 0, 400), part(ownV, 0, 400)));
  encoder.copyBufferToBuffer(source.buffer, 0, ownQ.buffer, 0, source.buffer.size);
  const out = device.record(encoder, () => sequence.step(0, ownQ, part(ownK, 400, 1), part(ownV, 400, 1)));
  const inside = (call) => () => device.record(encoder, call);
  await expectThrow(
    inside(() => sequence.attend(0, q)),
    lf.InvalidArgument,
    /inside record/,
  );
  await expectThrow(
    inside(() => sequence.attend(0, { ...ownQ, offset: 1 })),
    lf.InvalidArgument,
    /q is no valid GPU tensor/,
  );
  await expectThrow(inside(inside(() => {})), lf.InvalidArgument, /inside record/);
  await expectRejection(inside(() => sequence.save())(), lf.InvalidArgument, /inside record/);
  makeCache(device).dispose();
  delete gpu.queue.submit;
  gpu.queue.submit([encoder.finish()]);
  expectClose("the keys", (await sequence.read(0)).k, k, 0.12);
  expectClose("the step", await download(gpu, out), await knownAttention(sequence, q), 2e-3);
  await cache.check();

  gpu.queue.writeBuffer(ownK.buffer, 0, Float32Array.of(NaN));
  sequence.append(0, part(ownK, 0, 1), part(ownV, 0, 1));
  await expectRejection(cache.check(), lf.InvalidArgument, /NaN/);
  await cache.check();
  cache.dispose();
}

export async function recordsPagedOperationsOnTheCallersBuffers(device) {
  const { gpu } = device;
  const kernels = new lf.PagedKernels({ device, kvHeads: 2, headDim: 128 });
  const bytes = (...shape) => upload(gpu, { data: new Uint8Array(shape.reduce((a, b) => a * b)), shape }, "uint8");
  const own = (...numbers) => upload(gpu, table(...numbers), "int32");
  const batch = {
    pages: bytes(1, 2, kernels.headBytes),
    exactPages: bytes(1, 2, kernels.exactHeadBytes),
    exactSlots: own(0),
    blockTable: { ...own(0), shape: [1, 1] },
    lengths: own(30),
    queryStarts: own(0, 30),
  };
  const workspace = bytes(kernels.workspaceBytes({ heads: 8, rows: 1, rowPages: 1, queries: 1 }));
  const [k, v, q, out] = [keys(30), keys(30), queries(1), upload(gpu, queries(1))];
  const encoder = gpu.createCommandEncoder();
  device.record(encoder, () => {
    kernels.store(batch, upload(gpu, k), upload(gpu, v));
    kernels.attend({ ...batch, queryStarts: own(0, 1) }, upload(gpu, q), out, workspace);
  });
  gpu.queue.submit([encoder.finish()]);
  const want = await lf.attention(q, k, v, { device: await lf.openDevice("reference"), layout: "shd" });
  expectClose("out", await download(gpu, out), want, 2e-3);
  const inWorkspace = { ...out, buffer: workspace.buffer };
  await expectThrow(() => kernels.attend(batch, out, inWorkspace, workspace), lf.InvalidArgument, /lie in one buffer/);
  kernels.dispose();
}

/** A cache that grows by recorded calls alone keeps one buffer for its codes, and frees those that it has outgrown. */
export async function growsInOneBuffer(device) {
  const { gpu } = device;
  const [cache, k, q] = [makeCache(device, { keys: "f16", values: "f16" }), keys(512), queries(1)];
  const [sequence, own, ownQ] = [cache.sequence(), upload(gpu, k), upload(gpu, q)];
  const gpuBytes = countBuffers(gpu);
  for (let chunk = 0; chunk < 24; chunk++) {
    const encoder = gpu.createCommandEncoder();
    device.record(encoder, () => sequence.append(0, own, own));
    await new Promise((resolve) => setTimeout(resolve, 5)); // Nothing may be destroyed before this submit.
    gpu.queue.submit([encoder.finish()]);
    await gpu.queue.onSubmittedWorkDone();
  }
  let dispatches = 0;
  const encoder = gpu.createCommandEncoder();
  encoder.beginComputePass = () => {
    const pass = GPUCommandEncoder.prototype.beginComputePass.call(encoder);
    pass.dispatchWorkgroups = (...size) =>
      ++dispatches && GPUComputePassEncoder.prototype.dispatchWorkgroups.call(pass, ...size);
    return pass;
  };
  const out = device.record(encoder, () => sequence.attend(0, ownQ));
  gpu.queue.submit([encoder.finish()]);
  const got = await download(gpu, out);
  expect(dispatches === 2, `attention and its merge took ${dispatches} dispatches`);
  for (let tries = 0; gpuBytes() > 1.25 * cache.reservedBytes; tries++) {
    expect(tries < 600, `${gpuBytes()} bytes live for a cache of ${cache.reservedBytes}`);
    await new Promise((resolve) => setTimeout(resolve, 50));
  }
  const stored = (await sequence.read(0)).k;
  for (const chunk of [0, 11, 23]) expectClose("a chunk", rows(stored, 512 * chunk, 512), k, 1e-3);
  expectClose(
    "attention",
    got,
    await lf.attention(q, k, k, { device: await lf.openDevice("reference"), layout: "shd" }),
    2e-3,
  );
  const [before, reserved] = [gpuBytes(), cache.reservedBytes];
  cache.dispose();
  expect(before - gpuBytes() >= reserved, "dispose did not destroy the cache's buffers");
}

export async function rejectsOnALostDevice() {
  const device = await lf.openDevice("webgpu");
  const sequence = makeCache(device, { keys: "f16", values: "f16" }).sequence();
  const file = await sequence.save();
  await sequence.append(0, keys(1), keys(1));
  const underWay = sequence.read(0);
  device.gpu.destroy();
  await expectRejection(underWay, lf.DeviceError, /lost/);
  await device.gpu.lost;
  const calls = [
    sequence.append(0, keys(1), keys(1)),
    sequence.attend(0, queries(1)),
    sequence.save(),
    sequence.cache.load(file),
    device.finish(),
  ];
  await Promise.all(calls.map((call) => expectRejection(call, lf.DeviceError, /is lost/)));
  device.dispose();
}

export async function rejectsWhatTheGpuRefuses() {
  const [first, second] = [await lf.openDevice("webgpu"), await lf.openDevice("webgpu", { memoryLimit: 1e6 })];
  const foreign = upload(second.gpu, keys(1));
  makeCache(first).sequence().append(0, foreign, foreign);
  await expectRejection(first.finish(), lf.DeviceError, /refused a call/);
  const sequence = makeCache(second).sequence();
  await expectRejection(sequence.append(0, keys(9000), keys(9000)), lf.OutOfMemory, /limit/);
  await second.finish();
  for (const device of [first, second]) device.dispose();
}
