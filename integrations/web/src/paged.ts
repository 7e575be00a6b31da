// Attention over pools of pages and block tables that an engine owns.
import { type Device, deviceIn, nothing, onlyDeviceIn, type Results } from "./device.js";
import { call } from "./native.js";
import { Resource } from "./resource.js";
import type { FloatType, Format, GpuTensor, HostTensor, Returned, Tensor } from "./tensors.js";

/** Bytes on a device, for pages or a workspace. The CPU's kernels reach no other memory. */
export class Pool extends Resource {
  readonly #device: Device;

  constructor(
    readonly shape: readonly number[],
    options: { device: Device },
  ) {
    const device = onlyDeviceIn("Pool", options);
    super(
      device.run(() => call("Pool", { shape, device: device.id })),
      device,
    );
    this.#device = device;
  }

  /** Copies one entry of the first axis to another, as the fork of a partly filled page needs. */
  copyPage(source: number, target: number): void {
    this.#device.run(() => call("copyPage", { device: this.#device.id, pool: this.id, source, target }));
  }
}

export interface PagedOptions {
  device: Device;
  kvHeads: number;
  headDim: number;
  valueDim?: number;
  /** Any format without a basis; "int4" if unset, as are the values. */
  keys?: Format;
  values?: Format;
  /** The type of the exact pages of a quantized format; "f16" if unset. */
  dtype?: FloatType;
  seed?: number;
}

/** One layer's pools, and the int32 tables of a ragged batch. */
export interface PagedBatch<Lengths extends Tensor = Tensor> {
  /** uint8 [pages, kvHeads, headBytes] */
  pages: Pool | GpuTensor;
  /** [rows, most pages of a row]. Token t of row r is in page blockTable[r][floor(t / 64)]. */
  blockTable: Tensor;
  /** [rows], with the new tokens. */
  lengths: Lengths;
  /** [rows + 1]: where each row's new tokens begin in q, k and v, and last where they end. */
  queryStarts: Tensor;
  /** uint8 [slots, kvHeads, exactHeadBytes] */
  exactPages?: Pool | GpuTensor;
  /** [pages]: each page's slot in `exactPages`, or -1. */
  exactSlots?: Tensor;
}

export interface PagedAttendOptions<Out extends Tensor = Tensor> {
  /** f32 [queries, heads], to be filled with the log-sum-exps. */
  lse?: Out extends GpuTensor ? GpuTensor : HostTensor;
  scale?: number;
  softcap?: number;
  window?: number;
  /** [heads] floats. */
  sinkLogits?: Tensor;
  /** The most new tokens that a row is expected to have. Results do not depend on its being true. */
  maxQueries?: number;
}

const bytesOf = ({ data }: HostTensor) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

/** The operations on pages of one format. They keep no state, and read GPU tables only when their commands run. */
export class PagedKernels extends Resource {
  readonly device: Device;
  /** The keys and values of one KV head of a page of 64 tokens. */
  readonly headBytes: number;
  /** The same for an exact page; zero if neither side is quantized. */
  readonly exactHeadBytes: number;

  constructor(options: PagedOptions) {
    const device = deviceIn("PagedKernels", options);
    super(call("PagedKernels", { ...options, device: device.id }), device);
    this.device = device;
    this.headBytes = call("headBytes", { kernels: this.id });
    this.exactHeadBytes = call("exactHeadBytes", { kernels: this.id });
  }

  /** For the largest call of `attend`: its query heads, the shape of its block table, and its queries in all. */
  workspaceBytes(capacity: { heads: number; rows: number; rowPages: number; queries: number }): number {
    return call("workspaceBytes", { ...capacity, kernels: this.id });
  }

  /** Writes the new tokens. */
  store<Keys extends Tensor>(batch: PagedBatch, k: Keys, v: Tensor): Returned<Keys, void> {
    return this.device.compute("store", k, { kernels: this.id, batch, k, v }, nothing);
  }

  /** Encodes, from its exact copy, each page whose last token is a new one. */
  encode<Lengths extends Tensor>(batch: PagedBatch<Lengths>): Returned<Lengths, void> {
    return this.device.compute("encode", batch?.lengths, { kernels: this.id, batch }, nothing);
  }

  /** Causal attention of the new tokens' queries over their rows. `out` has their type, and is row-major. */
  attend<Out extends Tensor>(
    batch: PagedBatch,
    q: Tensor,
    out: Out,
    workspace: Pool | GpuTensor,
    options?: PagedAttendOptions<Out>,
  ): Returned<Out, void> {
    const fill = (results: Results<unknown>) => {
      for (const [name, target] of Object.entries({ out, lse: options?.lse })) {
        if (name in results) bytesOf(target as HostTensor).set(bytesOf(results[name] as HostTensor));
      }
    };
    const args = { ...options, kernels: this.id, batch, q, out, workspace };
    return this.device.compute("PagedKernels.attend", out, args, fill);
  }
}
