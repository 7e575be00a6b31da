// Has Chromium compile every kind of shader, with its bindings, workgroup size and workgroup memory, and runs none.
import * as lf from "longfold";
import { expect, random, table } from "./support.js";

/**
 * Why a pipeline could not be made, or "". Making it would take seconds, nearly all in SwiftShader. So the shader is
 * given too much workgroup memory: Chromium refuses that last, having checked the layout and the workgroup's size and
 * translated the shader, and says how much the shader uses.
 */
async function faultOf(gpu, code, layout) {
  const limit = gpu.limits.maxComputeWorkgroupStorageSize;
  const ballast = `var<workgroup> ballast: array<vec4u, ${limit / 16 + 1}>;`;
  const weighted = code.replace(/\bfn main\([^{]*\{/, "$& ballast[0] = vec4u();") + ballast;
  const module = GPUDevice.prototype.createShaderModule.call(gpu, { code: weighted });
  const refusal = await gpu.createComputePipelineAsync({ layout, compute: { module } }).then(
    () => "the pipeline was accepted with too much workgroup memory",
    (error) => error.message,
  );
  const used = refusal.match(/total use of workgroup storage \((\d+) bytes\)/)?.[1] - limit - 16;
  if (Number.isNaN(used)) return refusal;
  return used > limit ? `the shader uses ${used} bytes of workgroup memory, and the limit is ${limit}` : "";
}

const inert = new Proxy({}, { get: () => () => {} });

function zeros(dtype, ...shape) {
  const Elements = { f32: Float32Array, int8: Int8Array, bool: Uint8Array }[dtype] ?? Uint16Array;
  return { data: new Elements(shape.reduce((product, extent) => product * extent)), dtype, shape };
}

/** Appends twice, so that pages are encoded both from the arguments and from the hot tier. */
async function throughCache(
  device,
  { keys = "int4", values = keys, dim = 128, valueDim = dim, queries = 1, given = "f32", dtype },
) {
  const cache = new lf.Cache({
    device,
    layers: 1,
    kvHeads: 2,
    headDim: dim,
    valueDim,
    keys,
    values,
    dtype,
    hotTokens: 16,
  });
  const sequence = cache.sequence();
  for (const tokens of [110, 110]) sequence.append(0, zeros(given, tokens, 2, dim), zeros(given, tokens, 2, valueDim));
  await sequence.attend(0, zeros(given, queries, 8, dim), { returnLse: true });
  cache.dispose();
}

/** Up to 64 keys are one split, which needs no merge. */
function dense(device, { queries = 1, keys = 150, dim = 64, dtype = "f32", stored = dtype, mask }) {
  const [side, scale] = [zeros(stored, keys, 2, dim), stored === "int8" ? random(1) : undefined];
  const options = { layout: "shd", causal: true, returnLse: true, kScale: scale, vScale: scale };
  return lf.attention(zeros(dtype, queries, 8, dim), side, side, {
    ...options,
    device,
    mask: mask && zeros(mask, queries, keys),
  });
}

async function paged(device) {
  const kernels = new lf.PagedKernels({ device, kvHeads: 2, headDim: 128, keys: "tq4", values: "tq4" });
  const pool = (...shape) => new lf.Pool(shape, { device });
  const batch = {
    pages: pool(4, 2, kernels.headBytes),
    blockTable: { ...table(2, 0, 3, 1, -1, -1), shape: [2, 3] },
    lengths: table(130, 9),
    queryStarts: table(0, 130, 139),
    exactPages: pool(3, 2, kernels.exactHeadBytes),
    exactSlots: table(1, 2, -1, 0),
  };
  const [k, q] = [random(139, 2, 128), random(139, 8, 128)];
  await kernels.store(batch, k, k);
  await kernels.encode(batch);
  const workspace = pool(kernels.workspaceBytes({ heads: 8, rows: 2, rowPages: 3, queries: 139 }));
  await kernels.attend(batch, q, q, workspace, { window: 100, sinkLogits: random(8) });
}

async function deltaRule(device, tokens, dim, options) {
  const [vectors, gates] = [zeros("f32", 1, tokens, 2, dim), zeros("f32", 1, tokens, 2)];
  const inputs = [vectors, vectors, vectors, gates, gates];
  await lf.gatedDeltaRule(...inputs, { ...options, device, outputFinalState: true });
  await lf.gatedDeltaRuleBackward(...inputs, vectors, { ...options, device });
}

const CACHES = [
  { queries: 2 },
  { queries: 4 },
  { keys: "f16", values: "int4" },
  { keys: "tq4-qjl", values: "bf16", queries: 40 },
  { keys: "int8", values: "tq2-qjl" },
  { given: "f16" },
  { given: "bf16" },
  { dtype: "f32" },
  { keys: "tq3", dim: 8 },
  { keys: "tq2", dim: 72, queries: 40 },
  { keys: "tq4-qjl", dim: 576 },
  { dim: 576, valueDim: 512, queries: 40 },
];
const DENSE = [
  {},
  { queries: 40, keys: 60, mask: "bool" },
  { queries: 40, dim: 21, mask: "f32" },
  { dtype: "f16", mask: "f16" },
  { queries: 40, dim: 21, dtype: "bf16", mask: "bf16" },
  { stored: "int8" },
  { stored: "int8", dim: 21 },
  { queries: 40, dim: 576 },
];

async function useEveryKind(device, formats) {
  const byFormat = formats.flatMap((keys) => [{ keys }, { keys, queries: 40 }]);
  for (const shape of [...CACHES, ...byFormat]) await throughCache(device, shape);
  for (const shape of DENSE) await dense(device, shape);
  for (const dtype of ["f32", "f16", "bf16"]) {
    await lf.merge(Array(3).fill(zeros(dtype, 5, 3, 21)), Array(3).fill(random(5, 3)), { device });
  }
  const [basis, residuals] = [zeros("f16", 9, 2, 64), zeros("int8", 9, 2, 64)];
  const options = { device, rope: { rotaryDim: 48 }, kScales: random(9, 2) };
  await lf.basisAttention(random(1, 8, 64), basis, residuals, random(9, 2, 64), residuals, [[1, 2, 3]], options);
  await paged(device);
  for (const tokens of [1, 70]) for (const dim of [64, 128, 256]) await deltaRule(device, tokens, dim);
  const gated = { useGateInKernel: true, ALog: random(2), useBetaSigmoidInKernel: true, stateVFirst: true };
  for (const tokens of [1, 70]) await deltaRule(device, tokens, 128, gated);
}

/** Returns the names of those `files` that are in no shader. `others` are shaders that the package never makes. */
export async function compilesEveryShader(_device, { formats, files, others }) {
  const shaders = [];
  for (const portable of [true, false]) {
    const device = await lf.openDevice("webgpu", { portable, discrete: true });
    const { gpu } = device;
    const faults = [];
    gpu.createShaderModule = ({ code }) => code;
    gpu.createComputePipeline = ({ layout, compute }) => {
      shaders.push(compute.module);
      faults.push(faultOf(gpu, compute.module, layout));
    };
    gpu.createCommandEncoder = () =>
      Object.assign(GPUDevice.prototype.createCommandEncoder.call(gpu), { beginComputePass: () => inert });
    await useEveryKind(device, formats);
    for (const module of others) gpu.createComputePipeline({ layout: "auto", compute: { module } });
    for (const fault of await Promise.all(faults)) expect(fault === "", fault);
    device.dispose();
  }
  const unused = Object.keys(files).filter((name) => !shaders.some((code) => code.includes(files[name])));
  return { count: shaders.length, unused };
}
