// All of a Llama but its attention. Activations are f32 rows, one for each token, and weights are pairs of bf16.
// A dispatch's y counts tokens.

const WIDEN = `
fn widen(pair: u32) -> vec2f {
    return bitcast<vec2f>(vec2(pair << 16u, pair & 0xffff0000u));
}`;

export const embed = (width: number) => `${WIDEN}
@group(0) @binding(0) var<storage> ids: array<u32>;
@group(0) @binding(1) var<storage> table: array<u32>;
@group(0) @binding(2) var<storage, read_write> rows: array<vec2f>;
const PAIRS = ${width / 2}u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x < PAIRS {
        rows[at.y * PAIRS + at.x] = widen(table[ids[at.y] * PAIRS + at.x]);
    }
}`;

export const normalise = (width: number, epsilon: number) => `${WIDEN}
@group(0) @binding(0) var<storage> rows: array<vec2f>;
@group(0) @binding(1) var<storage> gains: array<u32>;
@group(0) @binding(2) var<storage, read_write> results: array<vec2f>;
const PAIRS = ${width / 2}u;

@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) at: vec3u) {
    var squares = 0.0;
    for (var j = at.y * PAIRS; j < (at.y + 1u) * PAIRS; j++) {
        squares += dot(rows[j], rows[j]);
    }
    let scale = inverseSqrt(squares / ${width} + ${epsilon});
    for (var j = at.x; j < PAIRS; j += 32u) {
        results[at.y * PAIRS + j] = rows[at.y * PAIRS + j] * scale * widen(gains[j]);
    }
}`;

/** A thread of `project` takes so many of a matrix's rows, for one token or for so many. */
export const TILE = 4;

/** results = rows x matrix^T, or += if it `adds`. */
export function project(outputs: number, inputs: number, tokens: number, adds: boolean): string {
  const each = (count: number, line: (index: number) => string) => Array.from({ length: count }, (_, i) => line(i));
  const columns = (half: string) => each(TILE, (i) => `vec4(widen(w${i}.${half[0]}), widen(w${i}.${half[1]}))`).join();
  return `${WIDEN}
@group(0) @binding(0) var<storage> rows: array<vec4f>;
@group(0) @binding(1) var<storage> matrix: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> results: array<vec4f>;
const STEPS = ${inputs / 8}u;
const COLUMNS = ${outputs / TILE}u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x >= COLUMNS {
        return;
    }
    let first = at.y * ${tokens}u;
    ${each(tokens, (t) => `var sum${t} = vec4f();`).join("\n")}
    for (var j = 0u; j < STEPS; j++) {
        ${each(TILE, (i) => `let w${i} = matrix[(${TILE}u * at.x + ${i}u) * STEPS + j];`).join("\n")}
        let low = mat4x4(${columns("xy")});
        let high = mat4x4(${columns("zw")});
        ${each(tokens, (t) => `let x${t} = 2u * ((first + ${t}u) * STEPS + j);`).join("\n")}
        ${each(tokens, (t) => `sum${t} += rows[x${t}] * low + rows[x${t} + 1u] * high;`).join("\n")}
    }
    ${each(tokens, (t) => `results[(first + ${t}u) * COLUMNS + at.x] ${adds ? "+=" : "="} sum${t};`).join("\n")}
}`;
}

/** Turns the first `heads` heads of each row. The host gives the angles, since a GPU's sine is coarse far from zero. */
export const rotate = (width: number, heads: number, dim: number) => `
@group(0) @binding(0) var<storage> turns: array<vec2f>;
@group(0) @binding(1) var<storage, read_write> rows: array<f32>;
const HALF = ${dim / 2}u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x < ${heads}u * HALF {
        let turn = turns[at.y * HALF + at.x % HALF];
        let j = at.y * ${width}u + at.x / HALF * 2u * HALF + at.x % HALF;
        let pair = vec2(rows[j], rows[j + HALF]);
        rows[j] = pair.x * turn.x - pair.y * turn.y;
        rows[j + HALF] = pair.x * turn.y + pair.y * turn.x;
    }
}`;

/** SiLU of a row's first half, times its second. */
export const gate = (width: number) => `
@group(0) @binding(0) var<storage> rows: array<f32>;
@group(0) @binding(1) var<storage, read_write> results: array<f32>;
const WIDTH = ${width}u;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x < WIDTH {
        let j = 2u * at.y * WIDTH + at.x;
        results[at.y * WIDTH + at.x] = rows[j] / (1.0 + exp(min(-rows[j], 80.0))) * rows[j + WIDTH];
    }
}`;
