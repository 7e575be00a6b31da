// Times one step of decode attention, with 32 query heads on 8 KV heads of 128. It runs in Deno as it does in a page.
import {
  attention,
  Cache,
  type Device,
  type Format,
  type GpuTensor,
  type HostTensor,
  openDevice,
  type Sequence,
} from "longfold";
import { GpuTimer } from "./gpu-timer.js";

const [HEADS, KV_HEADS, DIM] = [32, 8, 128];
/** The cache grows by so many tokens at a time, as it does when a prompt is read. */
const CHUNK = 2048;
const ROUNDS = 9;
const BOUND = 2e-3;

type Floats = HostTensor<Float32Array>;

export interface Setting {
  format: Format;
  tokens: number;
  /** Calls take turns on enough layers to hold this much, so that none finds its pages in a GPU's own cache. */
  rotationBytes: number;
  warmUpSeconds: number;
}

export interface Timing {
  /** Of one layer. */
  bytes: number;
  /** By the wall clock, with many calls in each submit: the host's time or the device's, whichever is longer. */
  microseconds: number;
  /** By the GPU's own clock, where the device has timestamp queries. */
  gpuMicroseconds?: number;
}

/** The best GPU with timestamps, and with subgroups and large buffers unless it is to be `portable`. */
export async function openTimedGpu(portable = false): Promise<Device> {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) return openDevice("webgpu"); // For its error.
  const { maxBufferSize, maxStorageBufferBindingSize, maxComputeWorkgroupStorageSize } = adapter.limits;
  const gpu = await adapter.requestDevice({
    requiredFeatures: ["timestamp-query", "subgroups"].filter((feature) => adapter.features.has(feature)),
    requiredLimits: { maxBufferSize, maxStorageBufferBindingSize, maxComputeWorkgroupStorageSize },
  });
  return openDevice(gpu, { portable });
}

function random(...shape: number[]): Floats {
  const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  return { data: new Float32Array(shape.reduce((product, extent) => product * extent)).map(normal), shape };
}

function upload(gpu: GPUDevice, { data, shape }: Floats): GpuTensor {
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  const buffer = gpu.createBuffer({ size: data.byteLength, usage });
  gpu.queue.writeBuffer(buffer, 0, data);
  return { buffer, dtype: "f32", shape };
}

const median = (numbers: number[]) => numbers.sort((a, b) => a - b)[numbers.length >> 1];

/** The sequence repeats one chunk, so float64 attention over that chunk tells what its own must be. */
async function checkOutput(sequence: Sequence, format: Format, k: Floats, v: Floats, q: Floats): Promise<void> {
  const { device } = sequence.cache;
  const reference = await openDevice("reference");
  const small = new Cache({ device, layers: 1, kvHeads: KV_HEADS, headDim: DIM, keys: format, values: format });
  try {
    // The first chunk has the exact prefix and the last the hot tier. One between them stands for all the others.
    const copy = small.sequence();
    const chunks = sequence.length() / CHUNK;
    for (let chunk = 0; chunk < Math.min(chunks, 3); chunk++) await copy.append(0, k, v);
    const stored = await copy.read(0);
    const length = copy.length();
    const weight = (token: number) => (chunks > 3 && token >= CHUNK && token < 2 * CHUNK ? Math.log(chunks - 2) : 0);
    const mask = { data: Float32Array.from({ length }, (_, token) => weight(token)), shape: [length] };
    const want = (await attention(q, stored.k, stored.v, { device: reference, layout: "shd", mask })).data;
    const got = (await sequence.attend(0, q)).data;
    const error = Math.hypot(...got.map((value, at) => value - want[at])) / Math.hypot(...want);
    if (!(error <= BOUND)) throw new Error(`decode over ${format} has an error of ${error}, so it was not timed`);
  } finally {
    small.dispose();
    reference.dispose();
  }
}

/** `tokens` is a multiple of 2,048, and the format has no basis. */
export async function timeDecode(device: Device, setting: Setting): Promise<Timing> {
  const { format, tokens } = setting;
  const { gpu } = device;
  const [k, v, q] = [random(CHUNK, KV_HEADS, DIM), random(CHUNK, KV_HEADS, DIM), random(1, HEADS, DIM)];
  const onGpu = gpu ? [k, v, q].map((tensor) => upload(gpu, tensor)) : [];
  const cache = new Cache({ device, layers: 32, kvHeads: KV_HEADS, headDim: DIM, keys: format, values: format });
  try {
    const sequence = cache.sequence();
    let layers = 0;
    for (; layers === 0 || (layers < 32 && cache.nbytes < setting.rotationBytes); layers++) {
      while (sequence.length(layers) < tokens) await sequence.append(layers, onGpu[0] ?? k, onGpu[1] ?? v);
      await device.finish();
    }
    await checkOutput(sequence, format, k, v, q);

    const timer = gpu && (await GpuTimer.open(gpu));
    let onDevice: number[] = [];
    let [calls, submits, next] = [1, 1, 0];
    /** Microseconds a call. A GPU gets several submits at once, so that recording overlaps with its work. */
    const round = async (busyMicroseconds = 0) => {
      const start = performance.now();
      const attend = () => Array.from({ length: calls }, () => sequence.attend(next++ % layers, onGpu[2]).buffer);
      const submit = async () => {
        for (let call = 0; !timer && call < calls; call++) await sequence.attend(next++ % layers, q);
        const microseconds = await timer?.submit((encoder) => device.record(encoder, attend), busyMicroseconds);
        if (microseconds) onDevice.push(microseconds / calls);
      };
      await Promise.all(Array.from({ length: submits }, submit));
      return (1000 * (performance.now() - start)) / calls / submits;
    };
    const measure = async (each: () => Promise<number>) => {
      const warmUntil = performance.now() + 1000 * setting.warmUpSeconds;
      do await each();
      while (performance.now() < warmUntil);
      onDevice = [];
      const onWall: number[] = [];
      while (onWall.length < ROUNDS) onWall.push(await each());
      return median(onWall);
    };

    const microseconds = await measure(async () => {
      const took = await round();
      const fitting = Math.ceil(100_000 / took); // In a tenth of a second.
      calls = Math.min(fitting, 32);
      submits = Math.min(Math.ceil(fitting / calls), 32);
      return took;
    });
    // A GPU that waits for the host lowers its clock. Inside a model it would have other work, so it gets some here.
    if (median(onDevice) < 0.8 * microseconds) await measure(() => round(1.2 * microseconds * calls));
    await device.finish();
    return { bytes: cache.nbytes / layers, microseconds, gpuMicroseconds: median(onDevice) };
  } finally {
    cache.dispose();
    for (const { buffer } of onGpu) buffer.destroy();
  }
}

export { selfTest } from "longfold";
