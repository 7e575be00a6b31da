// Submits work, and times it by the GPU's own clock where the device has timestamp queries.
import { readBuffer } from "../src/read-buffer.js";

const SPIN = `
@group(0) @binding(0) var<storage, read_write> results: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32) {
    var x = f32(thread);
    for (var turn = 0; turn < 2048; turn++) {
        x = 0.999 * x + 1.0;
    }
    results[thread % 4u] = x;
}`;
const MOST_WORKGROUPS = 65535;

export class GpuTimer {
  /** Of `SPIN`, in a microsecond. Each timing of it corrects this. */
  #workgroupRate = 0.01;

  private constructor(
    readonly gpu: GPUDevice,
    readonly spin: GPUComputePipeline,
  ) {}

  static async open(gpu: GPUDevice): Promise<GpuTimer> {
    const module = gpu.createShaderModule({ code: SPIN });
    return new GpuTimer(gpu, await gpu.createComputePipelineAsync({ layout: "auto", compute: { module } }));
  }

  /**
   * The microseconds of what `record` records, or 0 if they cannot be told. The buffers that it returns are destroyed.
   * Before that work, the GPU is kept busy for about `busyMicroseconds`.
   */
  async submit(record: (encoder: GPUCommandEncoder) => GPUBuffer[], busyMicroseconds: number): Promise<number> {
    const { gpu } = this;
    const encoder = gpu.createCommandEncoder();
    const querySet = gpu.features.has("timestamp-query") ? gpu.createQuerySet({ type: "timestamp", count: 3 }) : null;
    const stamp = (endOfPassWriteIndex: number) =>
      querySet && encoder.beginComputePass({ timestampWrites: { querySet, endOfPassWriteIndex } }).end();
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.QUERY_RESOLVE | GPUBufferUsage.COPY_SRC;
    const ticks = gpu.createBuffer({ size: 24, usage });
    const workgroups = Math.ceil(busyMicroseconds * this.#workgroupRate);

    stamp(0);
    if (workgroups > 0) this.#recordSpin(encoder, workgroups, ticks);
    stamp(1);
    const results = record(encoder);
    stamp(2);
    if (querySet) encoder.resolveQuerySet(querySet, 0, 3, ticks, 0);
    gpu.queue.submit([encoder.finish()]);
    const reading = readBuffer(gpu, ticks, ticks.size);
    for (const buffer of [ticks, ...results]) buffer.destroy();

    const [start, spun, end] = new BigInt64Array((await reading).buffer);
    querySet?.destroy();
    if (workgroups > 0 && spun > start) this.#workgroupRate = (1000 * workgroups) / Number(spun - start);
    return Number(end - spun) / 1000;
  }

  #recordSpin(encoder: GPUCommandEncoder, workgroups: number, buffer: GPUBuffer): void {
    const layout = this.spin.getBindGroupLayout(0);
    const rows = Math.ceil(workgroups / MOST_WORKGROUPS);
    const pass = encoder.beginComputePass();
    pass.setPipeline(this.spin);
    pass.setBindGroup(0, this.gpu.createBindGroup({ layout, entries: [{ binding: 0, resource: { buffer } }] }));
    pass.dispatchWorkgroups(Math.ceil(workgroups / rows), rows);
    pass.end();
  }
}
