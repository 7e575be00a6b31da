// Destroys the library's buffers as soon as no command needs them. To destroy one before its commands are submitted
// would void them, and the garbage collector does not feel a GPU's memory fill.
import { readBuffer } from "./read-buffer.js";

/** So many bytes are worth asking the GPU how far it is. */
const BATCH_BYTES = 1 << 20;

export class RetiredBuffers {
  readonly #device: GPUDevice;
  #latest: GPUBuffer[] = [];
  #latestBytes = 0;
  /** Each is free once the GPU has copied its number to `#progress`. */
  #batches: { number: number; buffers: GPUBuffer[] }[] = [];
  #batchesMade = 0;
  #progress: GPUBuffer | undefined;
  #isSweeping = false;

  constructor(device: GPUDevice) {
    this.#device = device;
  }

  add(buffer: GPUBuffer): void {
    this.#latest.push(buffer);
    this.#latestBytes += buffer.size;
  }

  /** Destroys just those that `release` adds. */
  destroyFrom(release: () => void): void {
    const earlier = this.#latest.length;
    release();
    for (const buffer of this.#latest.splice(earlier)) {
      this.#latestBytes -= buffer.size;
      buffer.destroy();
    }
  }

  /** For when every encoder is known to have been submitted. */
  destroyAll(): void {
    for (const buffer of [...this.#latest, ...this.#batches.flatMap((batch) => batch.buffers)]) buffer.destroy();
    this.#progress?.destroy();
    [this.#latest, this.#latestBytes, this.#batches, this.#progress] = [[], 0, [], undefined];
  }

  /** Nothing tells when a caller submits an encoder, so a last command in it says so. */
  follow(encoder: GPUCommandEncoder): void {
    if (this.#latestBytes >= BATCH_BYTES) {
      const word = () =>
        this.#device.createBuffer({ size: 4, usage: GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST });
      const [source, number] = [word(), ++this.#batchesMade];
      this.#progress ??= word();
      this.#device.queue.writeBuffer(source, 0, Uint32Array.of(number));
      encoder.copyBufferToBuffer(source, 0, this.#progress, 0, 4);
      this.#batches.push({ number, buffers: [...this.#latest, source] });
      [this.#latest, this.#latestBytes] = [[], 0];
    }
    if (this.#batches.length === 0 || this.#isSweeping) return;
    this.#isSweeping = true;
    setTimeout(() => this.#sweep());
  }

  async #sweep(): Promise<void> {
    const asked = this.#batchesMade;
    // A read fails only on a lost device, which has freed its buffers itself.
    const bytes = this.#progress && (await readBuffer(this.#device, this.#progress, 4).catch(() => undefined));
    const done = bytes ? new Uint32Array(bytes.buffer)[0] : 0;
    while (this.#batches.length > 0 && this.#batches[0].number <= done) {
      for (const buffer of this.#batches.shift()?.buffers ?? []) buffer.destroy();
    }
    if (this.#batchesMade > asked) return this.#sweep();
    this.#isSweeping = false;
  }
}
