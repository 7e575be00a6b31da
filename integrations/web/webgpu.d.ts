// As much of WebGPU as the package, its page and its example use. TypeScript 5 has none of it.

interface Navigator {
  readonly gpu?: { requestAdapter(options?: { powerPreference: "high-performance" }): Promise<GPUAdapter | null> };
}

interface GPUAdapterInfo {
  readonly vendor: string;
  readonly architecture: string;
  readonly description: string;
  readonly isFallbackAdapter?: boolean;
}

interface GPUSupportedLimits {
  readonly maxBufferSize: number;
  readonly maxStorageBufferBindingSize: number;
  readonly maxComputeWorkgroupStorageSize: number;
}

interface GPUAdapter {
  readonly info: GPUAdapterInfo;
  readonly features: ReadonlySet<string>;
  readonly limits: GPUSupportedLimits;
  requestDevice(descriptor?: {
    requiredFeatures?: string[];
    requiredLimits?: Record<string, number>;
  }): Promise<GPUDevice>;
}

interface GPUDevice {
  readonly adapterInfo?: GPUAdapterInfo;
  readonly features: ReadonlySet<string>;
  readonly limits: GPUSupportedLimits;
  readonly lost: Promise<{ reason: string; message: string }>;
  readonly queue: GPUQueue;
  createBuffer(descriptor: { size: number; usage: number }): GPUBuffer;
  createCommandEncoder(): GPUCommandEncoder;
  createQuerySet(descriptor: { type: "timestamp"; count: number }): GPUQuerySet;
  createShaderModule(descriptor: { code: string }): GPUShaderModule;
  createComputePipelineAsync(descriptor: {
    layout: "auto";
    compute: { module: GPUShaderModule; entryPoint?: string };
  }): Promise<GPUComputePipeline>;
  createBindGroup(descriptor: {
    layout: GPUBindGroupLayout;
    entries: { binding: number; resource: { buffer: GPUBuffer; size?: number } }[];
  }): GPUBindGroup;
  pushErrorScope(filter: "validation" | "out-of-memory" | "internal"): void;
  popErrorScope(): Promise<GPUError | null>;
  destroy(): void;
}

interface GPUQueue {
  submit(commands: GPUCommandBuffer[]): void;
  writeBuffer(buffer: GPUBuffer, offset: number, data: ArrayBufferView): void;
  onSubmittedWorkDone(): Promise<void>;
}

interface GPUBuffer {
  readonly size: number;
  mapAsync(mode: number): Promise<void>;
  getMappedRange(): ArrayBuffer;
  destroy(): void;
}

interface GPUCommandEncoder {
  beginComputePass(descriptor?: {
    timestampWrites: { querySet: GPUQuerySet; endOfPassWriteIndex: number };
  }): GPUComputePassEncoder;
  copyBufferToBuffer(source: GPUBuffer, from: number, target: GPUBuffer, to: number, size: number): void;
  resolveQuerySet(set: GPUQuerySet, first: number, count: number, target: GPUBuffer, offset: number): void;
  finish(): GPUCommandBuffer;
}

interface GPUComputePassEncoder {
  setPipeline(pipeline: GPUComputePipeline): void;
  setBindGroup(index: number, group: GPUBindGroup): void;
  dispatchWorkgroups(x: number, y?: number): void;
  end(): void;
}

interface GPUComputePipeline {
  getBindGroupLayout(index: number): GPUBindGroupLayout;
}

interface GPUObjectBase {
  label: string;
}
interface GPUBindGroup extends GPUObjectBase {}
interface GPUBindGroupLayout extends GPUObjectBase {}
interface GPUCommandBuffer extends GPUObjectBase {}
interface GPUQuerySet {
  destroy(): void;
}
interface GPUShaderModule extends GPUObjectBase {}

declare const GPUDevice: { new (): GPUDevice };
declare const GPUCommandEncoder: { new (): GPUCommandEncoder };
declare const GPUMapMode: Record<"READ", number>;
declare const GPUBufferUsage: Record<
  "MAP_READ" | "COPY_SRC" | "COPY_DST" | "UNIFORM" | "STORAGE" | "QUERY_RESOLVE",
  number
>;
