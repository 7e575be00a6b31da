// What the cases share. They run in Node and in a browser's worker alike.
import * as lf from "longfold";

export function expect(holds, message) {
  if (!holds) throw new Error(message);
}

let state = 1;

export function random(...shape) {
  const data = new Float32Array(shape.reduce((product, extent) => product * extent, 1)).map(() => {
    state = (state * 48271) % 0x7fffffff;
    return (2 * state) / 0x7fffffff - 1;
  });
  return { data, shape };
}

export const table = (...numbers) => ({ data: Int32Array.from(numbers), shape: [numbers.length] });

export function rows({ data, shape }, first, count) {
  const size = data.length / shape[0];
  return { data: data.subarray(first * size, (first + count) * size), shape: [count, ...shape.slice(1)] };
}

/** The values of a result, whatever its type. */
export function floatsOf({ data, dtype }) {
  if (!(data instanceof Uint16Array)) return data;
  if (dtype === "bf16") return new Float32Array(Uint32Array.from(data, (bits) => bits << 16).buffer);
  return new Float16Array(data.buffer);
}

export function expectClose(name, got, want, bound) {
  expect(`${got.shape}` === `${want.shape}`, `${name} has the shape ${got.shape}, not ${want.shape}`);
  const [first, second] = [floatsOf(got), floatsOf(want)];
  let [errors, squares] = [0, 0];
  for (const [at, value] of second.entries()) {
    errors += (first[at] - value) ** 2;
    squares += value ** 2;
  }
  expect(first.length === second.length && squares > 0, `${name} has ${first.length} elements, or nothing to compare`);
  expect(Math.sqrt(errors / squares) <= bound, `${name} is off by ${Math.sqrt(errors / squares)}`);
}

async function expectError(settle, kind, pattern) {
  const error = await settle();
  expect(error instanceof kind && pattern.test(error.message), `expected ${kind.name} ${pattern}, and got ${error}`);
  return error;
}

/** It takes a promise, so a call that throws at once fails the case. */
export const expectRejection = (promise, kind, pattern) =>
  expectError(() => promise.then(() => "no error").catch((error) => error), kind, pattern);

export const expectThrow = (call, kind, pattern) => expectRejection((async () => void call())(), kind, pattern);

/** Most cases have this one geometry, since a software GPU takes seconds to compile a shader. */
export const makeCache = (device, options) => new lf.Cache({ device, layers: 1, kvHeads: 2, headDim: 128, ...options });
export const keys = (tokens) => random(tokens, 2, 128);
export const queries = (tokens) => random(tokens, 8, 128);

/** Float64 attention over what a sequence holds. */
export async function knownAttention(sequence, q, layer = 0) {
  const device = await lf.openDevice("reference");
  const { k, v } = await sequence.read(layer);
  return lf.attention(q, k, v, { device, layout: "shd", causal: true }).finally(() => device.dispose());
}

const CLASSES = { f32: Float32Array, f16: Uint16Array, bf16: Uint16Array, int8: Int8Array, bool: Uint8Array };
export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
export const toBase64 = (bytes) => btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));

/** Turns what `encode` in web_support.py made of arrays into tensors. */
export function decode(value) {
  if (Array.isArray(value)) return value.map(decode);
  if (!(value instanceof Object)) return value;
  if (!value.base64) return Object.fromEntries(Object.entries(value).map(([name, each]) => [name, decode(each)]));
  return { data: new CLASSES[value.dtype](fromBase64(value.base64).buffer), dtype: value.dtype, shape: value.shape };
}
