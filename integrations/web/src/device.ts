import { DeviceError, InvalidArgument } from "./errors.js";
import { Gpu } from "./gpu.js";
import { call, loadModule } from "./native.js";
import { readBuffer } from "./read-buffer.js";
import { Resource } from "./resource.js";
import { type HostTensor, isOnGpu, type NativeTensor, type Tensor, toHost } from "./tensors.js";

export interface DeviceOptions {
  /** WebGPU: use the standard's default limits and no optional feature, as on the weakest device. */
  portable?: boolean;
  /** WebGPU: plan work for a large GPU. If unset, NVIDIA's count as such. */
  discrete?: boolean;
  /** The most bytes that pages and tensors may take before `OutOfMemory` is thrown: 3e9, or less. */
  memoryLimit?: number;
  /** The largest single allocation, if lower than the device's own limit. */
  maxBufferBytes?: number;
  /** WebGPU: the most multiply-adds in one of Longfold's own submits. */
  maxWorkPerSubmit?: number;
}

/** @internal What a function of the module returns. */
export type Results<Value> = Record<string, Value>;

/** Where caches live and kernels run. `openDevice` makes one. */
export class Device extends Resource {
  readonly backend: "cpu" | "webgpu" | "reference";
  readonly name: string;
  readonly #gpu: Gpu | undefined;
  readonly #ownsGpu: boolean;

  /** @internal */
  constructor(target: "cpu" | "reference" | Gpu, options: DeviceOptions, ownsGpu = false) {
    super(call("openDevice", { ...options, target }));
    this.#gpu = target instanceof Gpu ? target : undefined;
    this.#ownsGpu = ownsGpu;
    this.backend = target instanceof Gpu ? "webgpu" : target;
    this.name = this.#gpu?.name ?? (target === "cpu" ? "WebAssembly SIMD" : "float64 loops");
  }

  /** The WebGPU device, for buffers and encoders of your own. */
  get gpu(): GPUDevice | undefined {
    return this.#gpu?.device;
  }

  /** @internal */
  get isRecording(): boolean {
    return this.#gpu?.isRecording ?? false;
  }

  /**
   * Runs `calls`, whose work goes into `encoder`, with no submit and no wait. End your own pass first. Submit every such
   * encoder, in the order of recording, and before any later call outside `record`.
   */
  record<Result>(encoder: GPUCommandEncoder, calls: () => Result): Result {
    if (!this.#gpu) throw new InvalidArgument(`record: the device is ${this.backend}`);
    if (!(encoder instanceof GPUCommandEncoder)) throw new InvalidArgument("record: encoder is no GPUCommandEncoder");
    let finish!: () => Result;
    const guarded = () => {
      try {
        const result = calls();
        finish = () => result;
      } catch (error) {
        finish = () => {
          throw error; // Only once the library has closed its pass: the calls before have taken effect.
        };
      }
    };
    this.#gpu.record(encoder, () => call("record", { device: this.id, encoder, calls: guarded }));
    return finish();
  }

  /** Waits for the work submitted so far, and rejects if the GPU has refused any of Longfold's or is lost. */
  async finish(): Promise<void> {
    this.#gpu?.requireOwnEncoder("finish");
    this.#gpu?.run(() => {});
    await this.#gpu?.finish();
  }

  /** @internal */
  protected override freeing(release: () => void): void {
    if (this.#gpu) this.#gpu.freeing(release);
    else release();
  }

  /** Frees all that was made on it. It destroys the `GPUDevice` only if `openDevice` made that. */
  override dispose(): void {
    this.#gpu?.requireOwnEncoder("a device's dispose");
    super.dispose();
    this.#gpu?.close();
    if (this.#ownsGpu) this.#gpu?.device.destroy();
  }

  /** @internal A call that reads nothing back. */
  run<Result>(work: () => Result): Result {
    return this.#gpu ? this.#gpu.run(work) : work();
  }

  /** @internal A call that reads the device's memory. It may run twice, the second time later. */
  async read<Result>(operation: string, work: () => Result): Promise<Result> {
    this.#gpu?.requireOwnEncoder(operation);
    this.#gpu?.run(() => {});
    return this.#gpu ? this.#gpu.rehearsed(work) : work();
  }

  /**
   * @internal Calls a function of the module at once. If `first` is a GPU tensor it returns `pick` of the results, and
   * otherwise a promise of that, with the results in typed arrays. They have the type of `first`, but for those
   * that `likes` names.
   */
  compute<Returned>(
    name: string,
    first: unknown,
    args: object,
    pick: (results: Results<unknown>) => unknown,
    likes: Results<Tensor> = {},
  ): Returned {
    const start = () => this.run(() => call<Results<NativeTensor>>(name, args));
    if (isOnGpu(first)) return pick(start()) as Returned;
    if (!this.isRecording) return this.#fetch(start, (part) => likes[part] ?? (first as Tensor)).then(pick) as Returned;
    if (pick !== nothing) throw new InvalidArgument(`${name}: inside record, results must stay in GPU tensors`);
    start();
    return Promise.resolve() as Returned;
  }

  async #fetch(start: () => Results<NativeTensor>, like: (name: string) => Tensor): Promise<Results<HostTensor>> {
    const gpu = this.#gpu;
    const results = Object.entries(start());
    const read = () =>
      results.map(async ([, result]) => {
        if ("bytes" in result) return result.bytes;
        const bytes = readBuffer(this.gpu as GPUDevice, result.buffer, result.buffer.size);
        result.buffer.destroy();
        return bytes;
      });
    const bytes = await (gpu ? gpu.finish(gpu.run(read)) : Promise.all(read()));
    return Object.fromEntries(results.map(([name, result], at) => [name, toHost(result, bytes[at], like(name))]));
  }
}

/** @internal */
export function nothing(): void {}

/** @internal The output of attention, with its log-sum-exp if that was asked for. */
export function attended(results: Results<unknown>): unknown {
  return "lse" in results ? results : results.out;
}

/** @internal */
export function deviceIn(operation: string, options: { device: Device } | undefined): Device {
  if (options?.device instanceof Device) return options.device;
  throw new InvalidArgument(`${operation}: the option device must be what openDevice gave`);
}

/** @internal For a call that has no other option. */
export function onlyDeviceIn(operation: string, options: { device: Device }): Device {
  const device = deviceIn(operation, options);
  const other = Object.keys(options).find((name) => name !== "device");
  if (other !== undefined) throw new InvalidArgument(`${operation}: unknown option '${other}'`);
  return device;
}

/**
 * Opens a device. "auto" takes a GPU where WebGPU has one in hardware, and otherwise the CPU. "reference" is slow
 * float64 loops, to check the others against. A `GPUDevice` of yours is used with the limits and features that it has.
 */
export async function openDevice(
  target: "auto" | "cpu" | "webgpu" | "reference" | GPUDevice = "auto",
  options: DeviceOptions = {},
): Promise<Device> {
  const { discrete, ...others } = options;
  await loadModule();
  if (target === "cpu" || target === "reference") return new Device(target, others);
  if (globalThis.navigator?.gpu && target instanceof GPUDevice) {
    return new Device(new Gpu(target, target.adapterInfo, discrete), others);
  }
  if (target !== "auto" && target !== "webgpu") {
    throw new InvalidArgument(`unknown device '${target}'; use auto, cpu, webgpu or a GPUDevice`);
  }

  const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (target === "auto" && (!adapter || adapter.info.isFallbackAdapter)) return new Device("cpu", others);
  if (!adapter)
    throw new DeviceError("device 'webgpu': no GPU was found; a page needs HTTPS and a browser with WebGPU");
  const { maxBufferSize, maxStorageBufferBindingSize, maxComputeWorkgroupStorageSize } = adapter.limits;
  const best = {
    requiredFeatures: adapter.features.has("subgroups") ? ["subgroups"] : [],
    requiredLimits: { maxBufferSize, maxStorageBufferBindingSize, maxComputeWorkgroupStorageSize },
  };
  const device = await adapter.requestDevice(options.portable ? {} : best).catch((error) => {
    throw new DeviceError(`device 'webgpu' could not be opened: ${error}`);
  });
  try {
    return new Device(new Gpu(device, adapter.info, discrete), others, true);
  } catch (error) {
    device.destroy();
    throw error;
  }
}
