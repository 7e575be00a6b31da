// One GPUDevice, as native/webgpu.cc needs it. The library expects errors and the contents of buffers at once, and a
// browser gives both by promises.
import { DeviceError, InvalidArgument, type LongfoldError, OutOfMemory } from "./errors.js";
import { readBuffer } from "./read-buffer.js";
import { RetiredBuffers } from "./retired.js";

const FILTERS = ["validation", "internal", "out-of-memory"] as const;

/** A path through these is a layout and then its buffers. */
interface BindGroups {
  group?: GPUBindGroup;
  after: WeakMap<object, BindGroups>;
}

export class Gpu {
  readonly device: GPUDevice;
  readonly name: string;
  readonly isNvidia: boolean;
  readonly isDiscrete: boolean;
  isRecording = false;
  readonly #retired: RetiredBuffers;
  readonly #bindGroups: BindGroups = { after: new WeakMap() };
  /** It lasts: the caches have counted tokens that the GPU did not store. */
  #failure: LongfoldError | undefined;
  #errorsKnown: Promise<unknown> = Promise.resolve();
  #onMap: ((buffer: GPUBuffer, target: Uint8Array) => boolean) | undefined;

  constructor(device: GPUDevice, info: GPUAdapterInfo | undefined, isDiscrete: boolean | undefined) {
    this.device = device;
    this.name = info?.description || [info?.vendor, info?.architecture].join(" ").trim() || "an unnamed GPU";
    this.isNvidia = /nvidia/i.test(`${info?.vendor} ${this.name}`);
    // WebGPU does not tell. The other makers' GPUs may be integrated, and then need short submits.
    this.isDiscrete = isDiscrete ?? this.isNvidia;
    this.#retired = new RetiredBuffers(device);
    device.lost.then(({ reason, message }) => {
      this.#failure = new DeviceError(`${this.name} is lost, with all that it held: ${message || reason}`);
    });
  }

  // These four are for native/webgpu.cc.

  createBuffer(size: number, usage: number): GPUBuffer {
    // `map` reads a copy, since the library goes on to reuse the buffer.
    const own = usage & GPUBufferUsage.MAP_READ ? GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST : usage;
    return this.device.createBuffer({ size, usage: own });
  }

  /**
   * `parts` are each entry's binding, buffer and size. The layout settles all but the buffers. The library forgets a
   * caller's buffer after each call, so its groups are kept here for as long as the buffers live.
   */
  bindGroup(layout: GPUBindGroupLayout, parts: unknown[]): GPUBindGroup {
    const entries = Array.from({ length: parts.length / 3 }, (_, index) => {
      const [binding, buffer, size] = parts.slice(3 * index) as [number, GPUBuffer, number | undefined];
      return { binding, resource: { buffer, size } };
    });
    let known = this.#bindGroups;
    for (const key of [layout, ...entries.map((entry) => entry.resource.buffer)]) {
      const next = known.after.get(key) ?? { after: new WeakMap() };
      known.after.set(key, next);
      known = next;
    }
    known.group ??= this.device.createBindGroup({ layout, entries });
    return known.group;
  }

  retire(buffer: GPUBuffer): void {
    this.#retired.add(buffer);
  }

  map(buffer: GPUBuffer, target: Uint8Array): boolean {
    return this.#onMap?.(buffer, target) ?? false;
  }

  /** Runs a call that gives the GPU work. Its errors there are thrown by a later call, or by `finish`. */
  run<Result>(work: () => Result): Result {
    if (this.#failure) throw this.#failure;
    if (this.isRecording) return work();
    try {
      return this.#watching(work);
    } finally {
      this.#retired.destroyAll();
    }
  }

  record<Result>(encoder: GPUCommandEncoder, work: () => Result): Result {
    if (this.#failure) throw this.#failure;
    this.requireOwnEncoder("record");
    return this.#watching(() => {
      this.isRecording = true;
      try {
        return work();
      } finally {
        this.isRecording = false;
        this.#retired.follow(encoder);
      }
    });
  }

  freeing(release: () => void): void {
    if (this.isRecording) release();
    else this.#retired.destroyFrom(release);
  }

  close(): void {
    this.#retired.destroyAll();
  }

  requireOwnEncoder(operation: string): void {
    if (this.isRecording) throw new InvalidArgument(`${operation} cannot be called inside record`);
  }

  /** Waits for some promises of this device and for all work so far, and names the cause of any failure. */
  async finish<Value>(promises: Promise<Value>[] = []): Promise<Value[]> {
    const values = Promise.all(promises);
    const outcomes = await Promise.allSettled([values, this.device.queue.onSubmittedWorkDone(), this.#errorsKnown]);
    const rejected = outcomes.find((outcome) => outcome.status === "rejected");
    if (rejected) await new Promise((resolve) => setTimeout(resolve)); // The news of a loss may come just after.
    if (this.#failure) throw this.#failure;
    if (rejected) throw new DeviceError(`${this.name} did not answer, and may be lost: ${rejected.reason}`);
    return values;
  }

  /**
   * Runs a call that reads the GPU's memory, and that reads the same places whatever it finds there. A first run gets
   * zeros, and starts the reads. A second one gets their bytes.
   */
  async rehearsed<Result>(work: () => Result): Promise<Result> {
    const reads: Promise<Uint8Array>[] = [];
    this.#mapping(work, (buffer, target) => {
      const read = readBuffer(this.device, buffer, target.length);
      read.catch(() => {}); // It is awaited below, unless the first run throws.
      return reads.push(read) > 0;
    });
    const answers = await this.finish(reads);
    return this.#mapping(work, (_, target) => {
      // Only `check` can read more than before: a flag that was made meanwhile, and so was clear.
      target.set(answers.shift() ?? []);
      return true;
    });
  }

  #mapping<Result>(work: () => Result, onMap: (buffer: GPUBuffer, target: Uint8Array) => boolean): Result {
    if (this.#failure) throw this.#failure;
    this.#onMap = onMap;
    try {
      return this.#watching(work); // The second run comes at any time, so an encoder may still need retired buffers.
    } finally {
      this.#onMap = undefined;
    }
  }

  #watching<Result>(work: () => Result): Result {
    for (const filter of FILTERS) this.device.pushErrorScope(filter);
    try {
      return work();
    } finally {
      // Innermost first: a want of memory also brings errors of validation.
      const errors = Promise.all(FILTERS.map(() => this.device.popErrorScope().catch(() => null)));
      this.#errorsKnown = this.#errorsKnown.then(async () => {
        const [memory, ...others] = await errors;
        const other = others.find(Boolean);
        const after = "so its caches are lost";
        if (memory) this.#failure ??= new OutOfMemory(`${this.name} ran out of memory, ${after}: ${memory.message}`);
        if (other) this.#failure ??= new DeviceError(`${this.name} refused a call, ${after}: ${other.message}`);
      });
    }
  }
}
