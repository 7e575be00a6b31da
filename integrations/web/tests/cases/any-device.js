// Cases for every device.
import * as lf from "longfold";
import {
  decode,
  expect,
  expectClose,
  expectRejection,
  expectThrow,
  fromBase64,
  keys,
  knownAttention,
  makeCache,
  queries,
  random,
  rows,
  table,
  toBase64,
} from "./support.js";

export async function passesTheSelfTest(device) {
  const checks = [];
  await lf.selfTest(device, (check) => checks.push(check));
  expect(checks.length > 20, `there were ${checks.length} checks`);
}

export async function callsLikePython(device, given) {
  const { name, args, options, want, bound } = decode(given);
  const got = await { ...lf }[name](...args, { ...options, device });
  for (const [part, tensor] of Object.entries(want)) {
    const result = "data" in got ? got : got[part];
    expect(result.dtype === tensor.dtype, `${part} is ${result.dtype}`);
    expectClose(part, result, tensor, bound);
  }
}

export async function givesEachResultItsInputsType(device) {
  const [q, k, v, gradOut] = Array.from({ length: 4 }, () => random(1, 3, 2, 128));
  const gates = [-0.1, 0.01].map((gate) => ({ data: new Float32Array(6).fill(gate), shape: [1, 3, 2] }));
  const bf16 = { ...k, data: Uint16Array.from(new Uint32Array(k.data.buffer), (bits) => bits >>> 16), dtype: "bf16" };
  const f16 = (tensor) => ({ ...tensor, data: Float16Array.from(tensor.data) });
  const reference = await lf.openDevice("reference");
  const run = async (inputs, upstream, options) => ({
    ...(await lf.gatedDeltaRule(...inputs, ...gates, options)),
    ...(await lf.gatedDeltaRuleBackward(...inputs, ...gates, upstream, options)),
  });
  const want = await run([q, k, v], gradOut, { device: reference });
  const got = await run([q, bf16, f16(v)], f16(gradOut), { device });
  for (const [name, kind] of Object.entries({ out: Float16Array, q: Float32Array, k: Uint16Array, v: Float16Array })) {
    expect(got[name].data instanceof kind, `${name} is a ${got[name].data.constructor.name}`);
    expectClose(name, got[name], want[name], 1e-2);
  }
  reference.dispose();
}

/** Opens Python's file, and returns one of its own with the given tokens more. */
export async function continuesPythonsFile(device, given) {
  const { file, options, stored, q, out, k, v } = decode(given);
  const bytes = fromBase64(file);
  const own = new lf.Cache({ ...options, device });
  const sequence = await lf.load(bytes, { device });
  const second = await own.load(bytes.buffer);
  for (const [layer, [wantK, wantV]] of stored.entries()) {
    expectClose("k", (await sequence.read(layer)).k, wantK, 1e-6);
    expectClose("v", (await second.read(layer)).v, wantV, 1e-6);
    expectClose("attention", await sequence.attend(layer, q), out[layer], 2e-3);
    await sequence.append(layer, k, v);
  }
  const saved = await sequence.save();
  const { k: read } = await sequence.read(stored.length - 1);
  for (const cache of [own, sequence.cache]) cache.dispose();
  return { file: toBase64(saved), keys: toBase64(new Uint8Array(read.data.buffer)) };
}

export async function stepsForksAndTruncates(device) {
  const cache = makeCache(device, { maxTokens: 1000, maxSequences: 2 });
  const [first, k, v, q] = [cache.sequence(), keys(402), keys(402), queries(2)];
  await first.append(0, rows(k, 0, 400), rows(v, 0, 400));
  const second = first.fork();
  second.truncate(390);
  const { out, lse } = await cache.step(0, [first, second], q, rows(k, 400, 2), rows(v, 400, 2), { returnLse: true });
  expect(`${[first.length(), second.length(), lse.shape]}` === "401,391,2,8", "the lengths or the shape are wrong");
  expectClose("the first", rows(out, 0, 1), await knownAttention(first, rows(q, 0, 1)), 2e-3);
  expectClose("the second", rows(out, 1, 1), await knownAttention(second, rows(q, 1, 1)), 2e-3);
  expect(cache.nbytes <= cache.reservedBytes && cache.reservedBytes <= cache.maxBytes(0), "the bytes are out of order");
  await expectRejection(first.append(0, keys(9000), keys(9000)), lf.OutOfMemory, /capacity/);
  cache.dispose();
}

export async function takesEffectAtOnce(device) {
  const cache = makeCache(device);
  const [sequence, k, q] = [cache.sequence(), keys(300), queries(1)];
  const before = { ...k, data: k.data.slice() };
  const appended = sequence.append(0, k, k);
  k.data.fill(0);
  const [file, stored, out] = [sequence.save(), sequence.read(0), sequence.attend(0, q)];
  sequence.truncate(5);
  await Promise.all([appended, sequence.append(0, k, k)]);
  const loaded = await cache.load(await file);
  expectClose("the keys read", (await stored).k, before, 0.12);
  expectClose("the keys saved", (await loaded.read(0)).k, (await stored).k, 0);
  expectClose("attention", await out, await knownAttention(loaded, q), 2e-3);
  cache.dispose();
}

export async function forksAPageOfAPool(device) {
  const kernels = new lf.PagedKernels({ device, kvHeads: 2, headDim: 128 });
  const shapes = [
    [2, 2, kernels.headBytes],
    [2, 2, kernels.exactHeadBytes],
  ];
  shapes.push([kernels.workspaceBytes({ heads: 8, rows: 1, rowPages: 1, queries: 1 })]);
  const [pages, exactPages, workspace] = shapes.map((shape) => new lf.Pool(shape, { device }));
  const inPage = (page, tokens) => ({
    pages,
    exactPages,
    exactSlots: table(0, 1),
    blockTable: { ...table(page), shape: [1, 1] },
    lengths: table(30),
    queryStarts: table(0, tokens),
  });
  const [k, v, q, out, lse] = [keys(30), keys(30), queries(1), queries(1), random(1, 8)];
  await kernels.store(inPage(0, 30), k, v);
  exactPages.copyPage(0, 1);
  await kernels.attend(inPage(1, 1), q, out, workspace, { lse });
  const reference = await lf.openDevice("reference");
  const want = await lf.attention(q, k, v, { device: reference, layout: "shd", returnLse: true });
  expectClose("out", out, want.out, 2e-3);
  expectClose("lse", lse, want.lse, 2e-3);
  await expectThrow(() => exactPages.copyPage(0, 2), lf.InvalidArgument, /target is 2/);
  const bytes = { data: new Uint8Array(16), shape: [16] };
  await expectRejection(kernels.encode({ ...inPage(0, 1), pages: bytes }), lf.InvalidArgument, /pages must be a Pool/);
  for (const each of [kernels, pages, exactPages, workspace, reference]) each.dispose();
}

export async function rejectsWrongArguments(device) {
  const cache = makeCache(device);
  const [sequence, k] = [cache.sequence(), keys(3)];
  await sequence.append(0, k, k);
  const nan = { ...k, data: k.data.map(() => NaN) };
  const calls = [
    [() => sequence.append(0, random(3, 2, 64), k), /append.*\[3, 2, 64\]/],
    [() => sequence.append(0, { ...k, shape: [4, 2, 128] }, k), /k has 768 elements, but the shape \[4, 2, 128\]/],
    [() => sequence.append(0, k, k.data), /v must be \{data, shape\}/],
    [() => sequence.append(0, k), /v is missing/],
    [() => sequence.append(0, { ...k, data: new Float64Array(768) }, k), /cannot be a Float64Array/],
    [() => sequence.append(0, { ...k, data: new Uint16Array(768) }, k), /needs the dtype/],
    [() => sequence.append(0, { ...k, strides: [1, 3, 6] }, k), /k is a typed array, so it must be row-major/],
    [() => sequence.append(0, k, { ...k, offset: 128 }), /v is a typed array, .* no offset/],
    [() => sequence.append(0, nan, k), /NaN/],
    [() => sequence.append(1, k, k), /layer/],
    [() => sequence.append(0.5, k, k), /layer must be a whole number/],
    [() => sequence.append(2 ** 32, k, k), /layer is .* out of range/],
    [() => sequence.append(0, k, k, { token_ids: [1, 2, 3] }), /unknown option 'token_ids'/],
    [() => sequence.attend(0, random(1, 7, 128)), /attend.*7/],
    [() => sequence.step(0, queries(2), k, k), /step/],
    [() => sequence.read(3), /layer/],
    [() => cache.attend(0, [sequence], queries(2), { counts: [1, 1] }), /counts has 2 entries/],
    [() => cache.attend(0, [cache], queries(1)), /sequences\[0\] is an object of the wrong class/],
    [() => lf.attention(k, k, k), /device/],
    [() => lf.gatedDeltaRule(k, k, k, k, k, { device }), /gated_delta_rule/],
    [() => lf.gatedDeltaRule(k, k, k, k, k, { device, ALog: random(2) }), /ALog needs useGateInKernel/],
    [() => lf.gatedDeltaRule(k, k, k, k, k, { device, useGateInKernel: true }), /ALog is missing/],
    [() => lf.load(new Uint8Array(), { device, maxTokens: 9 }), /load: unknown option 'maxTokens'/],
    [() => lf.openDevice("cuda"), /unknown device 'cuda'/],
  ];
  for (const [call, pattern] of calls) await expectRejection(call(), lf.InvalidArgument, pattern);
  expect(sequence.length() === 3, "a call that failed has changed the sequence");
  await expectThrow(() => makeCache(device, { keys: "int5" }), lf.InvalidArgument, /int5/);
  await expectThrow(() => makeCache(device, { keys: ["int4", "f16"] }), lf.InvalidArgument, /2 entries for 1 layers/);
  await expectThrow(() => new lf.Pool([16], { device, dtype: "f16" }), lf.InvalidArgument, /unknown option 'dtype'/);
  await expectThrow(() => new lf.Pool([2 ** 16, 2 ** 16, 16], { device }), lf.OutOfMemory, /bytes/);
  cache.dispose();
  cache.dispose();
  await expectRejection(sequence.append(0, k, k), lf.InvalidArgument, /disposed/);
}

export async function rejectsDamagedFiles(device) {
  const [cache, other] = [makeCache(device), makeCache(device, { seed: 1 })];
  const sequence = cache.sequence();
  await sequence.append(0, keys(300), keys(300));
  const file = await sequence.save();
  const before = cache.nbytes;
  const loads = [
    ["damaged", /checksum/, () => cache.load(file.with(file.length - 999, file.at(-999) ^ 1))],
    ["cut", /cut short/, () => cache.load(file.subarray(0, file.length - 1))],
    ["cut", /cut short/, () => lf.load(new Uint8Array(), { device })],
    ["foreign", /not a saved/, () => lf.load(new TextEncoder().encode("<!doctype html><p>Not found"), { device })],
    ["mismatched", /seed/, () => other.load(file)],
  ];
  for (const [cause, pattern, load] of loads) {
    const error = await expectRejection(load(), lf.FileError, pattern);
    expect(error.cause === cause, `${error} has the cause ${error.cause}`);
  }
  await expectRejection(cache.load("a.safetensors"), lf.InvalidArgument, /Uint8Array/);
  expect(cache.nbytes === before, "a load that failed has kept pages");
  for (const each of [cache, other]) each.dispose();
}

export async function survivesAFullHeap(device) {
  const cache = makeCache(device);
  const [sequence, k, q] = [cache.sequence(), keys(2000), queries(1)];
  await sequence.append(0, rows(k, 0, 300), rows(k, 0, 300));
  const before = await sequence.attend(0, q);
  const ballast = await lf.openDevice("cpu");
  const pools = [];
  for (let bytes = 2 ** 30; bytes >= 2 ** 12; ) {
    try {
      pools.push(new lf.Pool([bytes], { device: ballast }));
    } catch (error) {
      expect(error instanceof lf.OutOfMemory, `${error}`);
      bytes /= 2;
    }
  }
  expect(lf.heapBytes() > 2e9, `the heap holds ${lf.heapBytes()} bytes`);
  await expectRejection(sequence.append(0, k, k), lf.OutOfMemory, /out of memory/);
  await expectRejection(sequence.save(), lf.OutOfMemory, /out of memory/);
  ballast.dispose();
  expectClose("attention", await sequence.attend(0, q), before, 0);
  cache.dispose();
}

/** Counts the bytes of a device's buffers that are made from now on and not destroyed. */
export function countBuffers(gpu) {
  const live = new Set();
  if (gpu) {
    gpu.createBuffer = (descriptor) => {
      const buffer = GPUDevice.prototype.createBuffer.call(gpu, descriptor);
      live.add(buffer);
      buffer.destroy = () => live.delete(buffer) && GPUBuffer.prototype.destroy.call(buffer);
      return buffer;
    };
  }
  return () => [...live].reduce((bytes, buffer) => bytes + buffer.size, 0);
}

export async function leaksNothingInAThousandCaches(device) {
  const gpuBytes = countBuffers(device.gpu);
  const [k, few, q] = [keys(260), keys(2), queries(1)];
  const live = async (count) => {
    for (let index = 0; index < count; index++) {
      const cache = makeCache(device, { seed: index });
      const sequence = cache.sequence();
      const appended = sequence.fork().append(0, few, few);
      await expectRejection(sequence.append(0, few, k), lf.InvalidArgument, /append/);
      // A software GPU is too slow to encode in each of them.
      if (index % 100 === 0) {
        await sequence.append(0, k, k);
        await sequence.attend(0, q);
        (await lf.load(await sequence.save(), { device })).cache.dispose();
      }
      cache.dispose();
      if (index % 50 === 0) await appended;
    }
    await device.finish();
    return [lf.heapBytes(), gpuBytes()];
  };
  const [before, after] = [await live(101), await live(1001)];
  // The least that a block of the heap takes is 16 bytes.
  expect(after[0] - before[0] < 4000 && after[1] <= before[1], `heap and GPU went from ${before} to ${after} bytes`);
  return { before, after };
}
