// One step of decode from typed arrays, and then the same on a GPU's own buffers and encoder.
import { Cache, type GpuTensor, load, openDevice, type Sequence } from "longfold";

function random(...shape: number[]) {
  const data = new Float32Array(shape.reduce((product, extent) => product * extent)).map(() => Math.random() - 0.5);
  return { data, shape };
}

const device = await openDevice();
const cache = new Cache({ device, layers: 1, kvHeads: 8, headDim: 128, keys: "int4", values: "int4" });
const sequence = cache.sequence();
await sequence.append(0, random(999, 8, 128), random(999, 8, 128));
const out = await sequence.step(0, random(1, 32, 128), random(1, 8, 128), random(1, 8, 128));
const floats: Float32Array = out.data;

const copy = await load(await sequence.save(), { device });
console.log(`${floats.length} outputs from ${copy.length()} tokens in ${cache.nbytes} bytes, on ${device.name}`);
device.dispose();

/** `qkv` holds one token's 32 query heads, 8 keys and 8 values. Nothing is submitted or awaited. */
export function decode(sequence: Sequence, encoder: GPUCommandEncoder, qkv: GPUBuffer): GPUBuffer {
  const heads = (first: number, count: number): GpuTensor => ({
    buffer: qkv,
    dtype: "f16",
    shape: [1, count, 128],
    offset: first * 128,
  });
  return sequence.cache.device.record(encoder, () => sequence.step(0, heads(0, 32), heads(32, 8), heads(40, 8))).buffer;
}
