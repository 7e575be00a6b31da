// The operations on your own tensors, which keep no state.
import { attended, type Device, deviceIn, type Results } from "./device.js";
import {
  type Attended,
  type Floats,
  type HostTensor,
  isOnGpu,
  type Like,
  type Returned,
  type Rope,
  type ScoreOptions,
  type Tensor,
  type TypedAs,
  type WithLse,
} from "./tensors.js";

export interface AttentionOptions<Lse extends boolean = boolean> extends ScoreOptions<Lse> {
  device: Device;
  /** The axes: batch (which may be left out), heads and sequence in any order, then d. "bhsd" if unset. */
  layout?: string;
  /** The last query lines up with the last live key. */
  causal?: boolean;
  window?: number;
  /** Broadcasts to [batch, heads, queries, keys]: booleans, where true means visible, or floats to add to the scores. */
  mask?: Tensor;
  /** For each batch row, how many of its keys are live. */
  kvLengths?: ArrayLike<number>;
  /** Attention sees q + qBias, k * kScale + kBias and v * vScale + vBias. Each broadcasts to [heads, dim]. */
  qBias?: HostTensor;
  kBias?: HostTensor;
  vBias?: HostTensor;
  kScale?: HostTensor;
  vScale?: HostTensor;
}

export interface BasisAttentionOptions<Lse extends boolean = boolean> extends ScoreOptions<Lse> {
  device: Device;
  /** [residual rows, kvHeads]; 1 / 127 if unset. */
  kScales?: Tensor;
  vScales?: Tensor;
  rope?: Rope;
  queryPosition?: number;
  /** True if unset. */
  causal?: boolean;
  window?: number;
}

export interface DeltaOptions {
  device: Device;
  /** 1 / sqrt(keyDim) if unset. */
  scale?: number;
  /** f32 [sequences, heads, keyDim, valueDim]; zeros if unset. */
  initialState?: Tensor;
  /** Each row of q and k is first normalised. */
  useQkL2normInKernel?: boolean;
  /** beta first becomes sigmoid(beta), or twice that with `allowNegEigval`. */
  useBetaSigmoidInKernel?: boolean;
  allowNegEigval?: boolean;
  /** States are [sequences, heads, valueDim, keyDim]. */
  stateVFirst?: boolean;
  /** g first becomes -exp(ALog) * softplus(g + dtBias). Both are [heads], and dtBias is zeros if unset. */
  useGateInKernel?: boolean;
  ALog?: Tensor;
  dtBias?: Tensor;
  /** For a batch of one that packs several sequences: where each begins, and last the number of tokens. */
  cuSeqlens?: ArrayLike<number>;
}

export interface DeltaOutputs<Query extends Tensor, Value extends Tensor = Query> {
  out: TypedAs<Query, Value>;
  finalState?: Floats<Query>;
}

export interface DeltaGradients<Query extends Tensor, Key extends Tensor = Query, Value extends Tensor = Query> {
  q: Like<Query>;
  k: TypedAs<Query, Key>;
  v: TypedAs<Query, Value>;
  g: Floats<Query>;
  beta: Floats<Query>;
  /** These three are there if the call had them. */
  initialState?: Floats<Query>;
  ALog?: Floats<Query>;
  dtBias?: Floats<Query>;
}

const all = (results: Results<unknown>) => results;

function compute<Result>(
  name: string,
  first: unknown,
  tensors: object,
  options: { device: Device },
  pick: (results: Results<unknown>) => unknown,
  likes?: Results<Tensor>,
): Result {
  try {
    const device = deviceIn(name, options);
    return device.compute(name, first, { ...options, ...tensors, device: device.id }, pick, likes);
  } catch (error) {
    if (isOnGpu(first) || options?.device?.isRecording) throw error;
    return Promise.reject(error) as Result;
  }
}

/** softmax(q k^T * scale) v, with head sizes up to 576. Query head h reads KV head floor(h / (heads / kvHeads)). */
export function attention<Query extends Tensor, Lse extends boolean = false>(
  q: Query,
  k: Tensor,
  v: Tensor,
  options: AttentionOptions<Lse>,
): Attended<Query, Lse> {
  return compute("attention", q, { q, k, v }, options, attended);
}

/** Attention over the union of some disjoint sets of keys, from its results over each. */
export function merge<Part extends Tensor>(
  outs: readonly Part[],
  lses: readonly Tensor[],
  options: { device: Device },
): Returned<Part, WithLse<Part>> {
  return compute("merge", outs?.[0], { outs, lses }, options, all);
}

/** Attention over keys and values that are each a row of a basis plus a scaled int8 residual. */
export function basisAttention<Query extends Tensor, Lse extends boolean = false>(
  q: Query,
  kBasis: Tensor,
  kResiduals: Tensor,
  vBasis: Tensor,
  vResiduals: Tensor,
  index: readonly (readonly [basisRow: number, residualRow: number, position: number])[],
  options: BasisAttentionOptions<Lse>,
): Attended<Query, Lse> {
  return compute("basisAttention", q, { q, kBasis, kResiduals, vBasis, vResiduals, index }, options, attended);
}

/**
 * For each head and token in turn: S = exp(g) S; S += beta k (v - S^T k)^T; out = scale S^T q.
 * q and k are [batch, tokens, keyHeads, keyDim], v is [batch, tokens, heads, valueDim], g and beta [batch, tokens, heads].
 */
export function gatedDeltaRule<Query extends Tensor, Value extends Tensor>(
  q: Query,
  k: Tensor,
  v: Value,
  g: Tensor,
  beta: Tensor,
  options: DeltaOptions & { outputFinalState?: boolean },
): Returned<Query, DeltaOutputs<Query, Value>> {
  return compute("gatedDeltaRule", q, { q, k, v, g, beta }, options, all, { out: v });
}

/** The gradient of each input, from those of the outputs. Nothing need be kept from the forward call. */
export function gatedDeltaRuleBackward<Query extends Tensor, Key extends Tensor, Value extends Tensor>(
  q: Query,
  k: Key,
  v: Value,
  g: Tensor,
  beta: Tensor,
  gradOut: Tensor,
  options: DeltaOptions & { gradFinalState?: Tensor },
): Returned<Query, DeltaGradients<Query, Key, Value>> {
  return compute("gatedDeltaRuleBackward", q, { q, k, v, g, beta, gradOut }, options, all, { k, v });
}
