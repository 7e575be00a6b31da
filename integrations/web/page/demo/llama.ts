// A small Llama on WebGPU. It shows how an engine embeds Longfold: its own passes, and `step` between them, all in one
// encoder and on its own buffers.
import { Cache, type CacheOptions, type Device, type GpuTensor, type Sequence } from "longfold";
import { readBuffer } from "../../src/read-buffer.js";
import { type Progress, readJson, readWeights, type Source } from "./model-files.js";
import * as shaders from "./shaders.js";

/** The most tokens of one call of `read`. A multiple of `shaders.TILE`. */
export const CHUNK = 128;

interface Config {
  model_type: string;
  hidden_size: number;
  intermediate_size: number;
  num_hidden_layers: number;
  num_attention_heads: number;
  num_key_value_heads: number;
  max_position_embeddings: number;
  vocab_size: number;
  rms_norm_eps: number;
  rope_theta: number;
  rope_scaling?: object | null;
  tie_word_embeddings: boolean;
}

type Layer = Record<"attentionNorm" | "qkv" | "out" | "mlpNorm" | "gateAndUp" | "down", GPUBuffer>;
/** Records a shader over some tokens. */
type Kernel = (pass: GPUComputePassEncoder, tokens: number, ...buffers: GPUBuffer[]) => void;

function storage(gpu: GPUDevice, size: number): GPUBuffer {
  return gpu.createBuffer({ size, usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST });
}

async function compile(gpu: GPUDevice, code: string, threads: number, tokensEach = 1): Promise<Kernel> {
  const module = gpu.createShaderModule({ code });
  const pipeline = await gpu.createComputePipelineAsync({ layout: "auto", compute: { module } });
  const layout = pipeline.getBindGroupLayout(0);
  return (pass, tokens, ...buffers) => {
    const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, gpu.createBindGroup({ layout, entries }));
    pass.dispatchWorkgroups(Math.ceil(threads / 64), Math.ceil(tokens / tokensEach));
  };
}

async function compileProjection(gpu: GPUDevice, outputs: number, inputs: number, adds = false): Promise<Kernel> {
  const forTokens = (tokens: number) =>
    compile(gpu, shaders.project(outputs, inputs, tokens, adds), outputs / shaders.TILE, tokens);
  const [one, many] = await Promise.all([forTokens(1), forTokens(shaders.TILE)]);
  return (pass, tokens, ...buffers) => (tokens === 1 ? one : many)(pass, tokens, ...buffers);
}

export type Llama = Awaited<ReturnType<typeof loadLlama>>;

/** The model's memory goes with the device's. */
export async function loadLlama(device: Device, source: Source, progress: Progress) {
  const gpu = device.gpu as GPUDevice;
  const config = await readJson<Config>(source, "config.json");
  if (config.model_type !== "llama" || !config.tie_word_embeddings || config.rope_scaling || !config.rope_theta) {
    throw new Error("this demo runs models like SmolLM2: a Llama with tied embeddings and plain RoPE");
  }
  const { hidden_size: width, intermediate_size: mlpWidth, vocab_size: vocabulary } = config;
  const { num_attention_heads: heads, num_key_value_heads: kvHeads } = config;
  const headDim = width / heads;
  const qkvWidth = (heads + 2 * kvHeads) * headDim;

  const weight = await readWeights(source, progress);
  /** The weights one after the other, so that one product serves them all. */
  const upload = async (elements: number, ...names: string[]) => {
    const bytes = new Uint8Array(
      await new Blob(names.map((name) => weight(`model.${name}.weight`).bytes)).arrayBuffer(),
    );
    if (bytes.length !== 2 * elements) throw new Error(`${names[0]} does not have the size that config.json implies`);
    if (bytes.length > gpu.limits.maxStorageBufferBindingSize) throw new Error(`${names[0]} is too large for this GPU`);
    const buffer = storage(gpu, bytes.length);
    gpu.queue.writeBuffer(buffer, 0, bytes);
    return buffer;
  };
  const embeddings = await upload(vocabulary * width, "embed_tokens");
  const lastNorm = await upload(width, "norm");
  const layers: Layer[] = [];
  for (let index = 0; index < config.num_hidden_layers; index++) {
    const of = (elements: number, ...names: string[]) =>
      upload(elements, ...names.map((it) => `layers.${index}.${it}`));
    layers.push({
      attentionNorm: await of(width, "input_layernorm"),
      qkv: await of(qkvWidth * width, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
      out: await of(width * width, "self_attn.o_proj"),
      mlpNorm: await of(width, "post_attention_layernorm"),
      gateAndUp: await of(2 * mlpWidth * width, "mlp.gate_proj", "mlp.up_proj"),
      down: await of(width * mlpWidth, "mlp.down_proj"),
    });
  }

  const [embed, normalise, rotate, gate, toQkv, addAttention, toMlp, addMlp, toLogits] = await Promise.all([
    compile(gpu, shaders.embed(width), width / 2),
    compile(gpu, shaders.normalise(width, config.rms_norm_eps), 1),
    compile(gpu, shaders.rotate(qkvWidth, heads + kvHeads, headDim), ((heads + kvHeads) * headDim) / 2),
    compile(gpu, shaders.gate(mlpWidth), mlpWidth),
    compileProjection(gpu, qkvWidth, width),
    compileProjection(gpu, width, width, true),
    compileProjection(gpu, 2 * mlpWidth, width),
    compileProjection(gpu, width, mlpWidth, true),
    compile(gpu, shaders.project(vocabulary, width, 1, false), vocabulary / shaders.TILE),
  ]);
  const [ids, turns, hidden, normed, qkv, wide, gated] = [
    1,
    headDim,
    width,
    width,
    qkvWidth,
    2 * mlpWidth,
    mlpWidth,
  ].map((floats) => storage(gpu, 4 * floats * CHUNK));
  const [last, logits] = [storage(gpu, 4 * width), storage(gpu, 4 * vocabulary)];

  function turnsAt(position: number, count: number): Float32Array {
    return Float32Array.from({ length: count * headDim }, (_, at) => {
      const angle = (position + Math.floor(at / headDim)) * config.rope_theta ** (-((at % headDim) & ~1) / headDim);
      return at % 2 === 0 ? Math.cos(angle) : Math.sin(angle);
    });
  }

  /** Appends up to `CHUNK` tokens to the sequence, and gives the logits of the next. */
  async function read(sequence: Sequence, tokens: number[]): Promise<Float32Array> {
    const count = tokens.length;
    const part = (first: number, partHeads: number): GpuTensor => ({
      buffer: qkv,
      dtype: "f32",
      shape: [count, partHeads, headDim],
      strides: [qkvWidth, headDim, 1],
      offset: first * headDim,
    });
    const [q, k, v] = [part(0, heads), part(heads, kvHeads), part(heads + kvHeads, kvHeads)];
    gpu.queue.writeBuffer(ids, 0, Uint32Array.from(tokens));
    gpu.queue.writeBuffer(turns, 0, turnsAt(sequence.length(), count));

    const encoder = gpu.createCommandEncoder();
    const results: GPUBuffer[] = [];
    let pass = encoder.beginComputePass();
    embed(pass, count, ids, embeddings, hidden);
    for (const [index, layer] of layers.entries()) {
      normalise(pass, count, hidden, layer.attentionNorm, normed);
      toQkv(pass, count, normed, layer.qkv, qkv);
      rotate(pass, count, turns, qkv);
      pass.end();
      const attended = device.record(encoder, () => sequence.step(index, q, k, v)).buffer;
      results.push(attended);
      pass = encoder.beginComputePass();
      addAttention(pass, count, attended, layer.out, hidden);
      normalise(pass, count, hidden, layer.mlpNorm, normed);
      toMlp(pass, count, normed, layer.gateAndUp, wide);
      gate(pass, count, wide, gated);
      addMlp(pass, count, gated, layer.down, hidden);
    }
    pass.end();
    encoder.copyBufferToBuffer(hidden, 4 * width * (count - 1), last, 0, 4 * width);
    pass = encoder.beginComputePass();
    normalise(pass, 1, last, lastNorm, normed);
    toLogits(pass, 1, normed, embeddings, logits);
    pass.end();
    gpu.queue.submit([encoder.finish()]);
    for (const buffer of results) buffer.destroy();

    const [bytes] = await Promise.all([readBuffer(gpu, logits, logits.size), device.finish()]);
    return new Float32Array(bytes.buffer);
  }

  return {
    read,
    contextTokens: config.max_position_embeddings,
    f16BytesPerToken: layers.length * kvHeads * headDim * 2 * 2,
    makeCache: (options: Partial<CacheOptions> = {}) =>
      new Cache({ device, layers: layers.length, kvHeads, headDim, keys: "int4", values: "int4", ...options }),
  };
}
