export type { AppendOptions, AttendOptions, BatchOptions, ByLayer, CacheOptions, Sequence } from "./cache.js";
export { Cache, load } from "./cache.js";
export { type Device, type DeviceOptions, openDevice } from "./device.js";
export * from "./errors.js";
export { heapBytes } from "./native.js";
export * from "./operations.js";
export * from "./paged.js";
export { type Check, selfTest } from "./self-test.js";
export type * from "./tensors.js";
