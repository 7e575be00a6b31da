// These merge with WebGPU's own types where a project has them, and let one that has none compile.
declare global {
  interface GPUBuffer {}
  interface GPUCommandEncoder {}
  interface GPUDevice {}
}

export type FloatType = "f32" | "f16" | "bf16";
export type DType = FloatType | "int8" | "bool" | "uint8" | "int32";

export type Format =
  | "f16"
  | "bf16"
  | "int8"
  | "int4"
  | `tq${2 | 3 | 4}`
  | `tq${2 | 3 | 4}-qjl`
  | "basis-int8"
  | `basis-tq${1 | 2 | 3 | 4}`;

/** A row-major array in JavaScript's memory. */
export interface HostTensor<Data extends ArrayBufferView = ArrayBufferView> {
  /** A Float32Array, Float16Array, Int8Array, Int32Array, Uint8Array of booleans, or Uint16Array of bits. */
  data: Data;
  shape: readonly number[];
  /** Only a Uint16Array needs it: "f16" or "bf16". */
  dtype?: DType;
}

/** A view of a buffer with the usages STORAGE and COPY_SRC, whose size is a multiple of 16. */
export interface GpuTensor {
  buffer: GPUBuffer;
  dtype: DType;
  shape: readonly number[];
  /** In elements, as is the offset. Row-major if unset. */
  strides?: readonly number[];
  offset?: number;
}

export type Tensor = HostTensor | GpuTensor;

/** A call whose first tensor is on the GPU returns at once, and any other returns a promise. */
export type Returned<First extends Tensor, Value> = First extends GpuTensor ? Value : Promise<Value>;
/** A result of the first tensor's kind and type. A GPU result is a new buffer, which is yours to destroy. */
export type Like<First extends Tensor> = First extends HostTensor<infer Data> ? HostTensor<Data> : GpuTensor;
/** A result of the first tensor's kind, and of another tensor's type. */
export type TypedAs<First extends Tensor, Other extends Tensor> = First extends GpuTensor
  ? GpuTensor
  : Other extends HostTensor
    ? Like<Other>
    : HostTensor<Float32Array | Uint16Array>;
/** A result of the first tensor's kind, in f32. */
export type Floats<First extends Tensor> = First extends GpuTensor ? GpuTensor : HostTensor<Float32Array>;

export interface ScoreOptions<Lse extends boolean = boolean> {
  /** 1 / sqrt(headDim) if unset. */
  scale?: number;
  /** A score becomes softcap * tanh(score / softcap). */
  softcap?: number;
  /** One logit for each query head, which takes part in the softmax and has no value. */
  sinkLogits?: ArrayLike<number>;
  returnLse?: Lse;
}

export interface WithLse<Query extends Tensor> {
  out: Like<Query>;
  lse: Floats<Query>;
}

export type Attended<Query extends Tensor, Lse> = Returned<Query, Lse extends true ? WithLse<Query> : Like<Query>>;

/** What has turned the keys. Pair i of the dimensions turns by the position times frequency i. */
export interface Rope {
  /** Frequency i is theta ** (-2 * i / rotaryDim). 10,000 if unset. */
  theta?: number;
  rotaryDim?: number;
  /** Pair i is dimensions 2i and 2i + 1, rather than i and i + rotaryDim / 2. */
  interleaved?: boolean;
  frequencies?: ArrayLike<number>;
  attentionFactor?: number;
}

/** @internal A result as the module gives it. Rows on the GPU may end in padding. */
export type NativeTensor = Required<Omit<GpuTensor, "offset">> | { bytes: Uint8Array; dtype: DType; shape: number[] };

/** @internal */
export function isOnGpu(tensor: unknown): tensor is GpuTensor {
  return tensor instanceof Object && "buffer" in tensor && !ArrayBuffer.isView(tensor);
}

/** @internal The floats of a result. Those of 16 bits take the class of the array whose type they have. */
export function toHost(result: NativeTensor, bytes: Uint8Array, like?: Tensor): HostTensor {
  const { dtype, shape } = result;
  const size = dtype === "f32" ? 4 : 2;
  const rows = shape.slice(0, -1).reduce((product, extent) => product * extent, 1);
  const rowBytes = size * shape[shape.length - 1];
  const step = "strides" in result && shape.length > 1 ? size * result.strides[shape.length - 2] : rowBytes;
  for (let row = 1; step > rowBytes && row < rows; row++) {
    bytes.copyWithin(row * rowBytes, row * step, row * step + rowBytes);
  }
  const Halves = like && "data" in like ? like.data.constructor : Uint16Array;
  const Elements = (dtype === "f32" ? Float32Array : Halves) as Float32ArrayConstructor;
  const length = rows * rowBytes;
  return { data: new Elements(length === bytes.length ? bytes.buffer : bytes.buffer.slice(0, length)), dtype, shape };
}
