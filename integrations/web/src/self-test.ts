// Tries each kind of kernel on a device, against the float64 reference.
import { Cache, load } from "./cache.js";
import { type Device, openDevice } from "./device.js";
import { DeviceError } from "./errors.js";
import { attention, gatedDeltaRule, gatedDeltaRuleBackward } from "./operations.js";
import { PagedKernels, Pool } from "./paged.js";
import type { Format, HostTensor } from "./tensors.js";

type Floats = HostTensor<Float32Array>;

const DIM = 128;
const KERNEL_BOUND = 2e-3;
/** What four bits lose. */
const FORMAT_BOUND = 0.12;

/** One comparison of a self-test: the relative error of a result, and the most that it may be. */
export interface Check {
  name: string;
  error: number;
  bound: number;
}

class SelfTest {
  readonly checks: Check[] = [];
  #state = 1;

  constructor(
    readonly device: Device,
    readonly reference: Device,
    readonly report: (check: Check) => void,
    /** It disposes of what it has made. */
    readonly made: { dispose(): void }[] = [],
  ) {}

  async tryCache(format: Format, loss: number): Promise<void> {
    const [k, v] = [this.uniform([400, 2, DIM]), this.uniform([400, 2, DIM])];
    for (let at = 3; at < k.data.length; at += 2 * DIM) k.data[at] *= 6; // One head gets gains.
    const sequence = this.cache({ keys: format, values: format, rope: {} }).sequence();
    await sequence.append(0, k, v);
    const stored = await sequence.read(0);
    this.compare(`storing ${format} keys`, stored.k, k, loss);
    this.compare(`storing ${format} values`, stored.v, v, loss);
    const saved = await load(await sequence.save(), { device: this.reference });
    this.compare(`saving ${format}`, (await saved.read(0)).k, stored.k, 0);
    for (const count of [1, 20]) {
      const q = this.uniform([count, 8, DIM], -4, 4);
      const name = `${count === 1 ? "decode" : "prefill"} over ${format}`;
      this.compare(name, await sequence.attend(0, q), await this.known(q, stored), KERNEL_BOUND);
    }
  }

  /** One page is encoded at once, one from its exact copy, and one stays exact. */
  async tryPaged(): Promise<void> {
    const { device } = this;
    const [k, v, q] = [this.uniform([150, 2, DIM]), this.uniform([150, 2, DIM]), this.uniform([1, 8, DIM], -4, 4)];
    const kernels = this.own(new PagedKernels({ device, kvHeads: 2, headDim: DIM }));
    const pool = (...shape: number[]) => this.own(new Pool(shape, { device }));
    const table = (...numbers: number[]) => ({ data: Int32Array.from(numbers), shape: [numbers.length] });
    const batch = {
      pages: pool(3, 2, kernels.headBytes),
      blockTable: { ...table(2, 0, 1), shape: [1, 3] },
      lengths: table(150),
      queryStarts: table(0, 150),
      exactPages: pool(2, 2, kernels.exactHeadBytes),
      exactSlots: table(1, 0, -1),
    };
    await kernels.store(batch, k, v);
    await kernels.encode(batch);
    const out = this.uniform([1, 8, DIM]);
    const workspace = pool(kernels.workspaceBytes({ heads: 8, rows: 1, rowPages: 3, queries: 1 }));
    await kernels.attend({ ...batch, queryStarts: table(0, 1), exactSlots: table(-1, 0, -1) }, q, out, workspace);

    const sequence = this.cache({ hotTokens: 0, exactPrefix: 0 }).sequence();
    await sequence.append(0, k, v);
    this.compare("paged decode", out, await this.known(q, await sequence.read(0)), KERNEL_BOUND);
  }

  async tryDeltaRule(tokens: number): Promise<void> {
    const vectors = () => this.uniform([1, tokens, 2, DIM]);
    const gates = (low: number, high: number) => this.uniform([1, tokens, 2], low, high);
    const inputs = [vectors(), vectors(), vectors(), gates(-0.2, 0), gates(0, 1)] as const;
    const options = [this.device, this.reference].map((device) => ({ device, useQkL2normInKernel: true }));
    const name = `the gated delta rule over ${tokens === 1 ? "one token" : `${tokens} tokens`}`;
    const outputs = await Promise.all(options.map((each) => gatedDeltaRule(...inputs, each)));
    this.compare(name, outputs[0].out, outputs[1].out, KERNEL_BOUND);
    if (tokens === 1) return;
    const upstream = vectors();
    const [got, want] = await Promise.all(options.map((each) => gatedDeltaRuleBackward(...inputs, upstream, each)));
    for (const input of ["q", "k", "v", "g", "beta"] as const) {
      this.compare(`the delta rule's gradient of ${input}`, got[input], want[input], KERNEL_BOUND);
    }
  }

  private own<Made extends { dispose(): void }>(made: Made): Made {
    this.made.push(made);
    return made;
  }

  private cache(options: object): Cache {
    return this.own(new Cache({ device: this.device, layers: 1, kvHeads: 2, headDim: DIM, ...options }));
  }

  /** The same numbers each time, so that a failure repeats. */
  private uniform(shape: number[], low = -1, high = 1): Floats {
    const data = new Float32Array(shape.reduce((product, extent) => product * extent)).map(() => {
      this.#state = (this.#state * 48271) % 0x7fffffff;
      return low + ((high - low) * this.#state) / 0x7fffffff;
    });
    return { data, shape };
  }

  private known(q: Floats, { k, v }: Record<"k" | "v", Floats>): Promise<Floats> {
    return attention(q, k, v, { device: this.reference, layout: "shd", causal: true });
  }

  private compare(name: string, got: Floats, want: Floats, bound: number): void {
    const squares = (term: (at: number) => number) => want.data.reduce((sum, _, at) => sum + term(at) ** 2, 0);
    const error = Math.sqrt(squares((at) => got.data[at] - want.data[at]) / squares((at) => want.data[at]));
    this.checks.push({ name, error, bound });
    this.report({ name, error, bound });
  }
}

/** Runs each kind of kernel on a small case, and rejects with a `DeviceError` if any strays from float64. */
export async function selfTest(device: Device, report: (check: Check) => void = () => {}): Promise<void> {
  const test = new SelfTest(device, await openDevice("reference"), report);
  try {
    await test.tryCache("f16", 1e-3);
    await test.tryCache("int4", FORMAT_BOUND);
    await test.tryCache("basis-tq4", FORMAT_BOUND);
    await test.tryPaged();
    await test.tryDeltaRule(1);
    await test.tryDeltaRule(70);
  } finally {
    for (const made of [...test.made, test.reference]) made.dispose();
  }
  const failed = test.checks.find(({ error, bound }) => !(error <= bound));
  if (failed) {
    const { name, error, bound } = failed;
    throw new DeviceError(`self-test of ${device.name}: ${name} has an error of ${error}, where ${bound} is the most`);
  }
}
