import { attended, type Device, deviceIn, nothing, onlyDeviceIn } from "./device.js";
import { call, fileFrom, withFile } from "./native.js";
import { Resource } from "./resource.js";
import {
  type Attended,
  type FloatType,
  type Format,
  type HostTensor,
  type NativeTensor,
  type Returned,
  type Rope,
  type ScoreOptions,
  type Tensor,
  toHost,
} from "./tensors.js";

/** One value for all layers, or one for each. */
export type ByLayer<Value> = Value | readonly (Value | undefined)[];

export interface CacheOptions {
  device: Device;
  layers: number;
  kvHeads: number;
  /** A multiple of 8, up to 576. */
  headDim: number;
  valueDim?: number;
  /** "int4" if unset, as are the values. */
  keys?: ByLayer<Format>;
  values?: ByLayer<Format>;
  /** The type of the tokens that stay exact. If unset, bf16 if the first tokens come in that, and otherwise f16. */
  dtype?: FloatType;
  /** At least this many of the newest tokens stay exact: 128 if unset. */
  hotTokens?: number;
  /** At least this many of the first tokens stay exact: 4 if unset. */
  exactPrefix?: number;
  /** A query sees only this many of the newest keys. Older pages are freed. */
  window?: ByLayer<number>;
  /** Only a basis format needs it. */
  rope?: ByLayer<Rope>;
  seed?: number;
  /** The cache never takes more than `maxSequences` of this length need. */
  maxTokens?: number;
  maxSequences?: number;
}

export interface AppendOptions {
  /** One for each token. A basis format gives frequent ids rows of their own. */
  tokenIds?: ArrayLike<number>;
}

export interface AttendOptions<Lse extends boolean = boolean> extends ScoreOptions<Lse> {
  /** True if unset. */
  causal?: boolean;
  /** The position of the first query. If unset, the queries are those of the newest tokens. */
  queryPosition?: number;
}

export interface BatchOptions {
  /** Sequence i takes the next counts[i] rows of the tensors; one each if unset. */
  counts?: ArrayLike<number>;
}

const idsOf = (sequences: readonly Sequence[]) => (Array.isArray(sequences) ? sequences.map((one) => one?.id) : null);

/** The formats and the memory that its sequences share. */
export class Cache extends Resource {
  readonly device: Device;

  constructor(options: CacheOptions);
  /** @internal */
  constructor(options: { device: Device }, id: number);
  constructor(options: { device: Device }, id?: number) {
    const device = deviceIn("Cache", options);
    super(id ?? call("Cache", { ...options, device: device.id }), device);
    this.device = device;
  }

  /** The bytes of everything in use: codes, scales, means, bases and exact tokens. */
  get nbytes(): number {
    return call("nbytes", { cache: this.id });
  }

  /** The bytes that the cache has taken from its device. */
  get reservedBytes(): number {
    return call("reservedBytes", { cache: this.id });
  }

  /** The most that one layer adds to `reservedBytes`, if the cache has `maxTokens`. */
  maxBytes(layer: number): number | undefined {
    return call("maxBytes", { cache: this.id, layer });
  }

  sequence(): Sequence {
    return new Sequence(call("sequence", { cache: this.id }), this);
  }

  /** Reads a sequence that a cache with the same options has saved, in any language and on any device. */
  async load(file: Uint8Array | ArrayBuffer): Promise<Sequence> {
    const id = this.device.run(() => withFile(file, (path) => call<number>("load", { cache: this.id, path })));
    return whenStored(new Sequence(id, this));
  }

  /** The calls of `Sequence` for many sequences at once, all of which succeed or none. */
  append<Keys extends Tensor>(
    layer: number,
    sequences: readonly Sequence[],
    k: Keys,
    v: Tensor,
    options?: AppendOptions & BatchOptions,
  ): Returned<Keys, void> {
    const args = { ...options, cache: this.id, sequences: idsOf(sequences), layer, k, v };
    return this.device.compute("append", k, args, nothing);
  }

  attend<Query extends Tensor, Lse extends boolean = false>(
    layer: number,
    sequences: readonly Sequence[],
    q: Query,
    options?: Omit<AttendOptions<Lse>, "queryPosition"> & BatchOptions,
  ): Attended<Query, Lse> {
    const args = { ...options, cache: this.id, sequences: idsOf(sequences), layer, q };
    return this.device.compute("attend", q, args, attended);
  }

  step<Query extends Tensor, Lse extends boolean = false>(
    layer: number,
    sequences: readonly Sequence[],
    q: Query,
    k: Tensor,
    v: Tensor,
    options?: ScoreOptions<Lse> & AppendOptions & BatchOptions,
  ): Attended<Query, Lse> {
    const args = { ...options, cache: this.id, sequences: idsOf(sequences), layer, q, k, v };
    return this.device.compute("step", q, args, attended);
  }

  /** Rejects if keys or values in GPU tensors were NaN, infinite or out of range. Typed arrays are refused at once. */
  check(): Promise<void> {
    return this.device.read("check", () => call("check", { cache: this.id }));
  }
}

/**
 * The keys and values of one stream of tokens. Keys are [tokens, kvHeads, headDim], after RoPE, values
 * [tokens, kvHeads, valueDim] and queries [queries, heads, headDim]. Each call takes effect before it returns, so
 * calls need not wait for each other's promises.
 */
export class Sequence extends Resource {
  readonly cache: Cache;

  /** @internal */
  constructor(id: number, cache: Cache) {
    super(id, cache);
    this.cache = cache;
  }

  append<Keys extends Tensor>(layer: number, k: Keys, v: Tensor, options?: AppendOptions): Returned<Keys, void> {
    return this.cache.device.compute("append", k, { ...options, ...this.#names(layer), k, v }, nothing);
  }

  attend<Query extends Tensor, Lse extends boolean = false>(
    layer: number,
    q: Query,
    options?: AttendOptions<Lse>,
  ): Attended<Query, Lse> {
    return this.cache.device.compute("attend", q, { ...options, ...this.#names(layer), q }, attended);
  }

  /** Attends causally over the cache and this chunk at its full precision, then appends the chunk. */
  step<Query extends Tensor, Lse extends boolean = false>(
    layer: number,
    q: Query,
    k: Tensor,
    v: Tensor,
    options?: ScoreOptions<Lse> & AppendOptions,
  ): Attended<Query, Lse> {
    return this.cache.device.compute("step", q, { ...options, ...this.#names(layer), q, k, v }, attended);
  }

  /** The keys and values that attention sees, decoded to f32. */
  async read(layer: number): Promise<Record<"k" | "v", HostTensor<Float32Array>>> {
    type Side = Extract<NativeTensor, { bytes: unknown }>;
    const { k, v } = await this.#frozen("read", (sequence) =>
      call<Record<"k" | "v", Side>>("read", { sequence, layer }),
    );
    const floats = (side: Side) => toHost(side, side.bytes) as HostTensor<Float32Array>;
    return { k: floats(k), v: floats(v) };
  }

  /** The number of tokens appended, those that a window has dropped included. */
  length(layer = 0): number {
    return call("length", { sequence: this.id, layer });
  }

  /** An independent sequence that shares this one's pages. */
  fork(): Sequence {
    return new Sequence(call("fork", { sequence: this.id }), this.cache);
  }

  /** Keeps the first `length` tokens of every layer. */
  truncate(length: number): void {
    call("truncate", { sequence: this.id, length });
  }

  /** The bytes of a safetensors file, which Python's `longfold.load` opens too. */
  save(): Promise<Uint8Array<ArrayBuffer>> {
    return this.#frozen("save", (sequence) => fileFrom((path) => call("save", { sequence, path })));
  }

  #names(layer: number): object {
    return { cache: this.cache.id, sequence: this.id, layer };
  }

  /** Reads the sequence as it is now, whatever happens to it before the GPU answers. */
  async #frozen<Result>(operation: string, work: (sequence: number) => Result): Promise<Result> {
    const id = call<number>("fork", { sequence: this.id });
    try {
      return await this.cache.device.read(operation, () => work(id));
    } finally {
      call("release", { id });
    }
  }
}

async function whenStored(sequence: Sequence): Promise<Sequence> {
  try {
    await sequence.cache.device.finish();
    return sequence;
  } catch (error) {
    sequence.dispose();
    throw error;
  }
}

/** Reads a saved sequence into a new cache with the file's options. `sequence.cache.dispose()` frees both. */
export async function load(file: Uint8Array | ArrayBuffer, options: { device: Device }): Promise<Sequence> {
  const device = onlyDeviceIn("load", options);
  const id = device.run(() => withFile(file, (path) => call<number>("load", { device: device.id, path })));
  return whenStored(new Sequence(id, new Cache({ device }, call("cacheOf", { sequence: id }))));
}
